"""A flag for every parameter, made from the parameter table."""

import functools
import inspect
import os
import re
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Annotated, Any

import typer

from sweep.grids.grid import DEFINING, Grid, checked_grid, merged_grid
from sweep.inputs.errors import Faults, InputError, fold, place, quote
from sweep.inputs.files import parse_toml
from sweep.inputs.parameters import DIFFERENTIABLE, PARAMETERS, REQUIRED
from sweep.inputs.units import split_numbers
from sweep.inputs.values import RANGE_KEYS

VALUES_HELP = (
    "A flag takes a value, a list (1,2,4) or a range (1:64, 1:64:4, or "
    "start=256,stop=32k,num=8,scale=log). A list or range becomes a dimension."
)
ASSUMED_SLOS = {"ttft_limit": "2 s, or more for long prompts", "tpot_limit": "50 ms"}
"""Those of `planning.defaults`, in words."""
_OTHERS = {
    "workload": "Pick among the grid's workloads",
    "gpus": "A [gpus] table inline, as in 'mine = { base = \"b200\", price = 5 }'",
    "models": "A [models] table inline",
    "trace_columns": "A trace's own titles, as in input_tokens=len,arrival=ts,time_unit=ms",
    "architecture": "Config keys that amend the model, as in num_hidden_layers=24:48:8; repeat "
    "the flag for each",
    "workloads": "A [workloads] table inline",
    "title": "The result's title",
    "outputs": "The variables to keep; status always comes",
    "sensitivities": f"true for the hardware figures, or some of {', '.join(DIFFERENTIABLE)}",
}
_CONFIG_KEY = re.compile(rf"(?:^|[,;\s]+)(?!(?:{'|'.join(RANGE_KEYS)})\s*=)([A-Za-z_][\w.-]*)\s*=")
GridArgument = Annotated[
    Path | None, typer.Argument(help="A grid file, or a saved result.", show_default=False)
]


Measurements = Annotated[
    list[Path], typer.Argument(help="CSV or Excel tables, or result files of benchmark tools.")
]


TraceColumns = Annotated[
    list[str] | None, typer.Option(help=_OTHERS["trace_columns"], metavar="VALUE")
]


Result = Annotated[Path, typer.Argument(help="A saved result.")]


SWITCHES = (*(p.flag for p in PARAMETERS.values() if p.kind == "switch"), "--sensitivities")


def with_parameters(
    *others: str, defaults: Mapping[str, str] = {}
) -> Callable[[Callable[..., None]], Callable[..., None]]:
    """Give a command the parameters' flags and `others`. It gets them as `parameters`, in order.

    `defaults` says in words what it does without some of them, where that is not as usual.
    """
    helps = {name: _help(name, defaults.get(name, "")) for name in PARAMETERS} | {
        name: _OTHERS[name] for name in (*DEFINING, "architecture", *others)
    }

    def decorate(command: Callable[..., None]) -> Callable[..., None]:
        @functools.wraps(command)
        def wrapper(context: typer.Context, **arguments: Any) -> None:
            texts = {name: arguments.pop(name) for name in helps}
            given, faults = {}, Faults()
            for name in filter(texts.get, context.params):
                with faults.noting():
                    given[name] = read_flag(name, texts[name])
            faults.raise_any()
            command(parameters=given, **arguments)

        keyword = inspect.Parameter.KEYWORD_ONLY
        own = [
            p.replace(kind=keyword)
            for p in inspect.signature(command).parameters.values()
            if p.name != "parameters"
        ]
        added = [
            inspect.Parameter(name, keyword, default=None, annotation=_flag_type(text))
            for name, text in helps.items()
        ]
        everything = [inspect.Parameter("context", keyword, annotation=typer.Context), *own, *added]
        wrapper.__signature__ = inspect.Signature(everything)  # type: ignore[attr-defined]
        wrapper.__annotations__ = {p.name: p.annotation for p in everything}
        return wrapper

    return decorate


def _flag_type(text: str) -> Any:
    return Annotated[list[str] | None, typer.Option(help=text, metavar="VALUE", show_default=False)]


def _help(name: str, default: str) -> str:
    parameter = PARAMETERS[name]
    return f"{parameter.meaning} [{default or parameter.default_text}]"


def read_flag(name: str, texts: list[str]) -> Any:
    """A flag's text as a grid file would have it. A repeated flag makes a list."""
    if name == "title":
        return texts[-1]
    with place(f"--{name.replace('_', '-')}"):
        if name in ("gpus", "models", "workloads"):
            braced = (text if text.strip().startswith("{") else f"{{{text}}}" for text in texts)
            return {
                key: table
                for text in braced
                for key, table in parse_toml(f"x = {text}")["x"].items()
            }
        if name == "architecture":
            return _read_architecture(texts)
        text = ",".join(texts).strip()
        if name == "trace_columns":
            return _pairs(text)
        numeric = name in PARAMETERS and PARAMETERS[name].kind in ("count", "number")
        return text if not numeric and os.path.exists(text) else _values(text, numeric)


def _pairs(text: str) -> dict[str, str]:
    pairs = [part.partition("=") for part in split_list(text.strip("{}"))]
    return {key.strip(): value.strip(" \"'") for key, _, value in pairs}


def _values(text: str, numeric: bool) -> Any:
    """A value, a list, or of numbers also a range."""
    if numeric and "=" in text:
        return _pairs(text)
    if numeric and text.count(":") in (1, 2):
        return dict(zip(("start", "stop", "step"), text.split(":"), strict=False))
    bracketed = text.startswith("[") and text.endswith("]")
    items = split_list(text[1:-1] if bracketed else text, numeric)
    return items if bracketed or "," in text or not items else items[0]


def _read_architecture(texts: list[str]) -> dict[str, Any]:
    """`KEY=VALUES`, once or more in each text. A key that comes again makes a list."""
    by_key: dict[str, list[str]] = {}
    for text in map(str.strip, texts):
        before, *parts = _CONFIG_KEY.split(text[1:-1] if text[:1] + text[-1:] == "{}" else text)
        if before.strip() or not parts:
            raise InputError(f"expected KEY=VALUES, such as hidden_size=2k,4k, not {quote(text)}.")
        for key, values in zip(parts[::2], parts[1::2], strict=True):
            by_key.setdefault(key, []).append(values.strip())
    joined = {key: ",".join(values) for key, values in by_key.items()}
    return {key: None if fold(v) == "none" else _values(v, True) for key, v in joined.items()}


def split_list(text: str, numeric: bool = False) -> list[str]:
    """The items between commas."""
    return (
        split_numbers(text) if numeric else [i.strip(" \"'") for i in text.split(",") if i.strip()]
    )


def names(texts: list[str] | None) -> list[str] | None:
    """The names in a flag that may be repeated. `none` gives an empty list."""
    if texts is None:
        return None
    return [name for text in texts for name in split_list(text) if fold(name) != "none"]


def selection(texts: list[str] | None) -> dict[str, Any]:
    """`--select NAME=VALUE` flags as a dict."""
    grouped: dict[str, list[str]] = {}
    for text in texts or ():
        name, equals, value = text.partition("=")
        if not equals or "=" in value:
            raise InputError(
                f"--select: expected NAME=VALUE, not {quote(text)}. Repeat the flag for each name."
            )
        grouped.setdefault(name.strip().replace("-", "_"), []).append(value)
    return {name: read_flag(name, values) for name, values in grouped.items()}


def with_bare_switches(arguments: Iterable[str]) -> list[str]:
    """Let `--expert-parallel` alone mean true, although it also takes values."""
    words, result = list(arguments), []
    for word, following in zip(words, [*words[1:], "-"], strict=False):
        bare = following.startswith("-") or os.path.isfile(following)
        result.append(f"{word}=true" if word in SWITCHES and bare else word)
    return result


def _stored_grid(path: Path) -> Grid:
    from sweep.results.reader import stored_grid

    return stored_grid(path)


def load_grid(source: Path | None, parameters: dict[str, Any]) -> Grid:
    """Check a command's grid before JAX and xarray are imported, so that a refusal is quick."""
    return checked_grid(source, parameters, _stored_grid)


def merged(
    source: Path | None, parameters: dict[str, Any], required: Iterable[str] = REQUIRED
) -> Grid:
    """The same for a command that fills in more before it checks the whole."""
    return merged_grid(source, parameters, _stored_grid, required)[0]
