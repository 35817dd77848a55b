"""Launch files, and what they would run."""

import itertools
import json
import os
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

import sweep
from tests.inputs.test_models import TINY

LOOSE = {"ttft_limit": 60, "tpot_limit": 1, "pp": 1, "max_batched_tokens": 2048}
LOOSE |= dict.fromkeys(("context_parallel", "expert_balancing", "batch_overlap", "draft_tokens"), 0)
SMALL = LOOSE | {"model": "llama-3.1-8b", "gpu": "h100-sxm", "engine": "vllm", "tp": 1}
SMALL |= {"serving": "continuous"}
SPLIT = SMALL | {"serving": "disaggregated", "tp": 2, "prefill_tp": 2, "prefill_pp": 1}
SPLIT |= {"prefill_max_batched_tokens": 8192, "prefill_workers": 2, "decode_workers": 2}
WIDE = LOOSE | {"model": "deepseek-r1", "gpu": "h200-sxm", "tp": 16, "serving": "continuous"}
WIDE |= {"attention_dp": True, "expert_parallel": True}
AWKWARD = "it's $(touch owned) ${HOME} `id` \"#: x"

_RECORDER = f"""#!{sys.executable} -IS
import json, os, sys
print(json.dumps([[os.path.basename(sys.argv[0]), *sys.argv[1:]], dict(os.environ)]))
"""
_folders = itertools.count()


class Ran(NamedTuple):
    words: list
    environment: dict

    def __getitem__(self, flag):
        return self.words[self.words.index(flag) + 1] if flag in self.words else None


def launch(point, **changes):
    """The folder of a plan."""
    folder = Path(f"deploy-{next(_folders)}")
    assert len(sweep.plan(**point | changes, launch=folder))
    return folder


def run(*command, **environment):
    """Run it with stand-ins for the engines, which report how they were called."""
    stand_ins = Path("stand-ins").resolve()
    stand_ins.mkdir(exist_ok=True)
    for name in ("vllm", "python3", "trtllm-serve", "mpirun", "vllm-router"):
        (stand_ins / name).write_text(_RECORDER)
        (stand_ins / name).chmod(0o755)
    environment |= {"PATH": f"{stand_ins}:{os.defpath}", "TMPDIR": os.getcwd()}
    done = subprocess.run(command, env=environment, capture_output=True, text=True, check=True)
    return Ran(*json.loads(done.stdout))


def options(ran):
    """The file that TensorRT-LLM is given."""
    return json.loads(Path(ran["--extra_llm_api_options"]).read_text())


def awkward_model():
    """A checkpoint's folder whose name means something to a shell, to YAML and to Compose."""
    folder = Path(AWKWARD).resolve()
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(TINY))
    return folder
