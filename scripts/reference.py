"""Rewrite the tables between `<!-- NAME -->` and `<!-- end -->` in the docs from the code."""

import re
from collections.abc import Iterable
from pathlib import Path

from sweep.engines.constants import CONSTANTS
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
    named = ["its name in outputs"] * variable.on_request
    return ", and ".join([*(NEEDS[need] for need in variable.needs), *named])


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
    constants = (
        (name, c.meaning, f"{c.ideal:g}", f"{c.low:g} to {c.high:g}")
        for name, c in CONSTANTS.items()
    )
    return {
        "parameters": table("Parameter | Meaning | Unit | Default | Kind", parameters),
        "variables": table("Variable | Meaning | Unit | Only with", variables),
        "constants": table("Constant | Meaning | `ideal` | Range", constants),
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
