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
    from sweep.calibration.calibrate import calibrate
    from sweep.calibration.validate import validate
    from sweep.grids.definitions import describe
    from sweep.planning.plan import plan
    from sweep.planning.tuning.tune import tune
    from sweep.results.pareto import pareto
    from sweep.results.reader import open
    from sweep.results.run import evaluate, run
    from sweep.simulation.simulate import simulate
    from sweep.studies.explain import explain
    from sweep.studies.optimize import optimize
    from sweep.studies.predictor import predictor
    from sweep.studies.project import project
    from sweep.studies.require import require

_HOMES = {
    "calibrate": "calibration.calibrate",
    "describe": "grids.definitions",
    "evaluate": "results.run",
    "explain": "studies.explain",
    "open": "results.reader",
    "pareto": "results.pareto",
    "project": "studies.project",
    "optimize": "studies.optimize",
    "plan": "planning.plan",
    "predictor": "studies.predictor",
    "simulate": "simulation.simulate",
    "require": "studies.require",
    "run": "results.run",
    "tune": "planning.tuning.tune",
    "validate": "calibration.validate",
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
    "tune",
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
