"""Predict LLM serving latency, throughput and cost over grids of hardware and load.

The names here are the whole public interface. They load on first use, so that the command line
starts without importing JAX.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from sweep.inputs.errors import InputError
from sweep.version import __version__

if TYPE_CHECKING:
    from sweep import plot
    from sweep.analysis.pareto import pareto
    from sweep.calibration.profiles import calibrate
    from sweep.calibration.validation import validate
    from sweep.execution.reader import open
    from sweep.execution.run import evaluate, run
    from sweep.inputs.definitions import describe
    from sweep.planning.explanation import explain
    from sweep.planning.optimization import optimize
    from sweep.planning.plan import plan
    from sweep.planning.prediction import predictor
    from sweep.planning.projection import project
    from sweep.planning.replay.simulation import simulate
    from sweep.planning.requirement import require

_HOMES = {
    "calibrate": "calibration.profiles",
    "describe": "inputs.definitions",
    "evaluate": "execution.run",
    "explain": "planning.explanation",
    "open": "execution.reader",
    "pareto": "analysis.pareto",
    "project": "planning.projection",
    "optimize": "planning.optimization",
    "plan": "planning.plan",
    "predictor": "planning.prediction",
    "simulate": "planning.replay.simulation",
    "require": "planning.requirement",
    "run": "execution.run",
    "validate": "calibration.validation",
}

__all__ = [
    "InputError",
    "__version__",
    "calibrate",
    "describe",
    "evaluate",
    "explain",
    "open",
    "optimize",
    "pareto",
    "plan",
    "plot",
    "predictor",
    "project",
    "require",
    "run",
    "simulate",
    "validate",
]


def __getattr__(name: str) -> Any:
    if name == "plot":
        return import_module("sweep.plot")
    if name in _HOMES:
        return getattr(import_module(f"sweep.{_HOMES[name]}"), name)
    raise AttributeError(f"module 'sweep' has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
