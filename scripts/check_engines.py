"""Plan every catalog model on three GPUs, and have the engines' own parsers read the scripts.

Usage: scripts/check-engines [MODEL ...]. It fails if any command is refused.
"""

import json
import os
import subprocess
import sys
import tempfile
import warnings
from collections.abc import Iterator
from itertools import product
from pathlib import Path
from typing import Any

import sweep
from sweep.inputs.models.sources import model_catalog

SCRIPTS = Path(__file__).parent
GPUS, ENGINES = ("h100-sxm", "b200", "mi300x"), ("vllm", "sglang")
USERS_VARIABLES = {"MODEL": "a/b", "DRAFT_MODEL": "a/c", "HEAD_HOST": "127.0.0.1", "NODE_RANK": "1"}
RECORDER = f"""#!{sys.executable}
import json, os, sys
words = [os.path.basename(sys.argv[0]), *sys.argv[1:]]
print(json.dumps(dict(words=words, environment=list(os.environ))))
"""


def commands(models: list[str], folder: Path) -> Iterator[dict[str, Any]]:
    """What each first choice's scripts run, seen by a stand-in for the engine."""
    for program in ("vllm", "python3"):
        (folder / program).write_text(RECORDER)
        (folder / program).chmod(0o755)
    environment = USERS_VARIABLES | {"PATH": f"{folder}:{os.defpath}"}
    for number, (model, gpu, engine) in enumerate(product(models, GPUS, ENGINES)):
        launch, case = folder / str(number), f"{model} on {gpu} with {engine}"
        with warnings.catch_warnings(action="ignore"):
            table = sweep.plan(model=model, gpu=gpu, engine=engine, launch=launch)
        if table.empty:
            print(f"No plan for {case}. {table.attrs['notes'][-1]}")
        for script in sorted(set(launch.glob("*.sh")) - {launch / "router.sh"}):
            seen = json.loads(subprocess.check_output([script], env=environment))
            yield seen | {"case": f"{script.name} of {case}"}


def main() -> int:
    """The exit status."""
    with tempfile.TemporaryDirectory() as folder:
        found = list(commands(sys.argv[1:] or list(model_catalog()), Path(folder)))
    failures = 0
    for engine, program in zip(ENGINES, ("vllm", "python3"), strict=True):
        own = json.dumps([command for command in found if command["words"][0] == program])
        python = SCRIPTS.parent / f".venv-{engine}" / "bin" / "python"
        parser = [str(python), str(SCRIPTS / "engine_parsers.py"), engine]
        failures += subprocess.run(parser, input=own, text=True, check=False).returncode != 0
    return failures


if __name__ == "__main__":
    sys.exit(main())
