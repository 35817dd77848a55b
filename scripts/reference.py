"""Rewrite the tables between `<!-- NAME -->` and `<!-- end -->` in the docs from the code."""

import inspect
import re
from collections.abc import Callable, Iterable
from pathlib import Path

import sweep
from sweep.engines.constants import GROUPS
from sweep.engines.registry import REAL_ENGINES
from sweep.inputs.models.families import FAMILIES
from sweep.inputs.parameters import PARAMETERS
from sweep.inputs.variables import NEEDS, VARIABLES, Variable, unit_of

DOCS = Path(__file__).parent.parent / "docs"


def table(header: str, rows: Iterable[tuple[str, ...]]) -> str:
    """A Markdown table whose first column is code."""
    lines = [header, "|".join("---" for _ in header.split("|"))]
    lines += [" | ".join((f"`{name}`", *cells)) for name, *cells in rows]
    return "\n".join(f"| {line} |" for line in lines)


def unit(name: str) -> str:
    """Nothing for a plain number."""
    return "" if unit_of(name) == "1" else unit_of(name)


def needs(variable: Variable) -> str:
    """What a run must have for the variable to be in its result."""
    wanted = [NEEDS[need] for need in variable.needs]
    if variable.on_request:
        wanted.append("its name in outputs")
    return ", and ".join(wanted)


def constants() -> str:
    """A table for each group."""
    parts = []
    for title, group in GROUPS.items():
        rows = (
            (c.name, c.meaning, f"{c.ideal:g}", f"{c.low:g} to {c.high:g}", ", ".join(c.varies_by))
            for c in group
        )
        parts += [f"### {title}", table("Constant | Meaning | `ideal` | Range | Varies by", rows)]
    return "\n\n".join(parts)


def engine_flags() -> str:
    """Each of our parameters that an engine has a flag for, with every engine's."""
    engines, rows = list(REAL_ENGINES.values()), []
    for name in PARAMETERS:
        flags = [[f"`{f.name}`" for f in e.flags if f.parameter == name] for e in engines]
        if any(flags):
            rows.append((name, *(", ".join(own) or "none" for own in flags)))
    return table(" | ".join(["Parameter", *(engine.title for engine in engines)]), rows)


def engine_rules() -> str:
    """A table for each engine."""
    parts = []
    for engine in REAL_ENGINES.values():
        rows = [f"| {rule.reason} | {rule.cure} | `{rule.source}` |" for rule in engine.rules]
        heading = f"### {engine.title} {engine.version}"
        parts += [heading, "\n".join(["| It | What follows | Source |", "|---|---|---|", *rows])]
    return "\n\n".join(parts)


def documented(name: str, function: Callable[..., object]) -> str:
    """A function's section, from its signature and its docstring."""
    arguments = inspect.signature(function).parameters.values()
    signature = inspect.Signature([a.replace(annotation=a.empty) for a in arguments])
    text, _, rest = (inspect.getdoc(function) or "").partition("\n\nArgs:\n")
    described, _, returned = rest.partition("\n\nReturns:\n")
    entries = re.findall(r"^    (\S+): (.*(?:\n {8}.*)*)", described, re.MULTILINE)
    rows = ((argument, " ".join(words.split())) for argument, words in entries)
    parts = [f"## {name}", f"`sweep.{name}{signature}`", text, table("Argument | Meaning", rows)]
    if returned:
        parts.append(f"**Returns:** {' '.join(returned.split())}")
    return "\n\n".join(parts)


def public_functions() -> dict[str, Callable[..., object]]:
    """By their names under `sweep`."""
    members = {name: getattr(sweep, name) for name in sweep.__all__}
    members |= {f"plot.{name}": getattr(sweep.plot, name) for name in sweep.plot.__all__}
    return {name: member for name, member in members.items() if inspect.isfunction(member)}


def sections() -> dict[str, str]:
    """The generated text by name."""
    parameters = (
        (
            name,
            parameter.meaning,
            unit(name),
            parameter.default_text,
            "condition" if parameter.condition else "choice",
        )
        for name, parameter in PARAMETERS.items()
    )
    variables = ((name, v.long_name, unit(name), needs(v)) for name, v in VARIABLES.items())
    return {
        "parameters": table("Parameter | Meaning | Unit | Default | Kind", parameters),
        "variables": table("Variable | Meaning | Unit | Only with", variables),
        "constants": constants(),
        "flags": engine_flags(),
        "rules": engine_rules(),
        "api": "\n\n".join(documented(*item) for item in public_functions().items()),
        "families": ", ".join(f"`{name}`" for name in sorted(FAMILIES)),
    }


def refreshed(page: str) -> str:
    """A page with its generated parts up to date."""
    return re.sub(
        r"<!-- (\w+) -->\n.*?<!-- end -->",
        lambda match: f"<!-- {match[1]} -->\n\n{sections()[match[1]]}\n\n<!-- end -->",
        page,
        flags=re.DOTALL,
    )


if __name__ == "__main__":
    for path in DOCS.glob("*.md"):
        path.write_text(refreshed(path.read_text(encoding="utf-8")), encoding="utf-8")
