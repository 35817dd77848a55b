"""The entry point: it registers the commands, and turns errors into messages."""

import atexit
import gc
import logging
import os
import sys
import warnings
from importlib import metadata
from typing import Annotated, Any

import typer

from sweep.cli.calibrate import calibrate
from sweep.cli.evaluate import evaluate
from sweep.cli.explain import explain
from sweep.cli.flags import VALUES_HELP, with_bare_switches
from sweep.cli.list import list_things
from sweep.cli.open import summarise
from sweep.cli.output import say, tell
from sweep.cli.pareto import pareto
from sweep.cli.plan import plan
from sweep.cli.plot import plot
from sweep.cli.project import project
from sweep.cli.report import report
from sweep.cli.require import require
from sweep.cli.run import run
from sweep.cli.simulate import simulate
from sweep.cli.tune import tune
from sweep.cli.validate import validate
from sweep.execution.collection import RARELY
from sweep.execution.interrupts import interruptible
from sweep.inputs.errors import InputError
from sweep.inputs.outputs import protecting_inputs
from sweep.version import __version__

XARRAY_WITHOUT_DASK = (2026, 12)
"""From this release xarray leaves Dask alone, and fails if Dask is hidden from it."""

app = typer.Typer(
    add_completion=False,
    no_args_is_help=True,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)


@app.callback(invoke_without_command=True)
def _options(
    version: Annotated[bool, typer.Option("--version", help="Print the version.")] = False,
) -> None:
    """\b
    sweep plan --model qwen3-32b
    sweep plan --model deepseek-r1 --request-rate 40 --tpot-limit 25ms --launch deploy/
    sweep tune 'vllm serve Qwen/Qwen3-32B' --gpu h200-sxm --metrics http://localhost:8000/metrics
    sweep run --model qwen3-32b --gpu h100-sxm,b200 --tp 1,2,4 --input-tokens 2k --output-tokens 256

    Predict LLM serving latency, throughput and cost over grids of hardware and load.
    """
    if version:
        say(f"sweep {__version__}")
        raise typer.Exit


app.command(epilog=VALUES_HELP)(plan)
app.command()(tune)
app.command(epilog=VALUES_HELP)(run)
app.command(epilog=VALUES_HELP)(pareto)
app.command()(evaluate)
app.command()(explain)
app.command()(simulate)
app.command(epilog=VALUES_HELP)(require)
app.command()(project)
app.command()(validate)
app.command()(calibrate)
app.command()(plot)
app.command()(report)
app.command("list")(list_things)
app.command("open")(summarise)


def _show_warning(message: Warning | str, *_: Any, **__: Any) -> None:
    tell(f"Warning: {message}")


def _start_quickly() -> None:
    """For a process that is ours alone. An older xarray imports Dask if it can find it, and the
    collector goes over all imported objects again and again; together they double a small command.
    """
    is_older = tuple(map(int, metadata.version("xarray").split(".")[:2])) < XARRAY_WITHOUT_DASK
    if is_older and not any(word.startswith("--scheduler") for word in sys.argv):
        sys.modules.setdefault("dask", None)  # type: ignore[arg-type]
    gc.set_threshold(RARELY)
    atexit.register(gc.freeze)


def main(arguments: list[str] | None = None) -> None:
    """Run a command. Bad input prints its message alone and exits with 2."""
    if arguments is None:
        _start_quickly()
    log, handler = logging.getLogger("sweep"), logging.StreamHandler()
    log.addHandler(handler)
    log.setLevel(logging.INFO)
    try:
        with warnings.catch_warnings(), protecting_inputs(), interruptible():
            warnings.simplefilter("default", UserWarning)
            warnings.showwarning = _show_warning
            app(
                with_bare_switches(sys.argv[1:] if arguments is None else arguments),
                prog_name="sweep",
            )
    except InputError as error:
        tell(str(error))
        sys.exit(2)
    except KeyboardInterrupt:
        sys.exit(130)
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        sys.exit(1)
    finally:
        log.removeHandler(handler)
