"""`sweep list`: the catalogs, without importing JAX."""

import math
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Annotated, Any

import typer

from sweep.cli.flags import TraceColumns
from sweep.cli.open import summarise
from sweep.cli.output import Destination, Format, FormatFlag, say, show_table
from sweep.cli.trace import show_trace
from sweep.inputs.errors import InputError, choose
from sweep.inputs.files import is_netcdf
from sweep.inputs.units import show
from sweep.inputs.variables import unit_of

Entry = dict[str, Any]

_UNITS = {f"{dtype}_flops": "FLOP/s" for dtype in ("bf16", "fp8", "int8", "fp4")}
_BRIEF = {
    "models": ("name", "total_params", "active_params", "max_context", "weight_dtype", "layer_mix"),
    "gpus": (
        "name",
        "bf16_flops",
        "fp8_flops",
        "fp4_flops",
        "memory_bandwidth",
        "memory_capacity",
        "link_bandwidth",
        "power",
        "price",
        "price_date",
    ),
    "engines": ("name", "tpot_error", "throughput_error", "ttft_error", "calibrated_generations"),
    "slos": ("name", "ttft_limit", "tpot_limit", "arrivals", "percentile"),
}


def list_things(
    what: Annotated[
        str, typer.Argument(help="models, gpus, engines, slos, a saved result or a trace.")
    ],
    name: Annotated[str | None, typer.Argument(help="One entry, to see all of it.")] = None,
    form: FormatFlag = Format.table,
    trace_columns: TraceColumns = None,
) -> None:
    """List the built-in models, GPUs, engines or SLO presets, or summarise a result or a trace."""
    if what not in _BRIEF and (Path(what).exists() or Path(what).suffix):
        if name or form is not Format.table:
            raise InputError(
                f"{what}: its summary is text alone. For its data use `sweep pareto --format csv`."
            )
        return summarise(Path(what)) if is_netcdf(Path(what)) else show_trace(what, trace_columns)
    what = choose(
        what, _BRIEF, "list", "Choose from models, gpus, engines and slos, or give a saved result."
    )
    entries = _entries(what, name)
    if form is not Format.table:
        names = list(dict.fromkeys(key for entry in entries for key in entry))
        flatten: Callable[[Any], Any] = _joined if form is Format.csv else lambda value: value
        return Destination(form).send(
            names, [[flatten(e.get(key)) for key in names] for e in entries], _UNITS
        )
    if name:
        width = max(map(len, entries[0]))
        for key, value in entries[0].items():
            say(f"{key:<{width}}  {_text(key, value)}")
        return None
    headings = [key.replace("_", " ") for key in _BRIEF[what]]
    return show_table(
        headings, [[_text(key, entry.get(key)) for key in _BRIEF[what]] for entry in entries]
    )


def _entries(what: str, name: str | None) -> list[Entry]:
    from sweep.engines.registry import ENGINES
    from sweep.grids.definitions import Definitions
    from sweep.inputs.models.sources import model_catalog

    defined = Definitions()
    catalogs: dict[str, Iterable[str]] = {
        "models": model_catalog(),
        "gpus": defined.gpus,
        "engines": ENGINES,
        "slos": defined.slos,
    }
    entries = []
    for given in [name] if name else list(catalogs[what]):
        label = defined.name(what.removesuffix("s"), given)
        if what == "models":
            model = defined.models[label]
            facts = model.describe() | {
                "weight_dtype": model.precision("auto").main.dtype,
                "hub_id": model.hub_id,
            }
        elif what == "gpus":
            facts = defined.gpus[label].to_table()
            facts = {f"{dtype}_flops": rate for dtype, rate in facts.pop("flops").items()} | facts
        elif what == "engines":
            profile = defined.engines[label]
            facts = {f"{metric}_error": error for metric, error in profile.left_out_error.items()}
            facts |= {"calibrated_generations": profile.measured_generations, **profile.constants}
        else:
            facts = defined.slos[label]
        entries.append({"name": label} | facts)
    return entries


def _joined(value: Any) -> Any:
    if isinstance(value, dict):
        return ", ".join(f"{count} {kind}" for kind, count in value.items())
    return ", ".join(value) if isinstance(value, list) else value


def _text(key: str, value: Any) -> str:
    if value in (None, "", []) or (isinstance(value, float) and math.isnan(value)):
        return "-"
    if key.endswith("_params"):
        return f"{value / 1e9:,.2f} B"
    if key.endswith("_error"):
        return f"{value:.1%}"
    if key == "memory_capacity":
        return f"{value / 2**30:.1f} GiB"
    return show(_joined(value), _UNITS.get(key) or unit_of(key))
