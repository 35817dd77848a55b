"""Checked records, for the tables that users write and results store."""

import math
from functools import partial
from typing import Any, Self

from pydantic import BaseModel, BeforeValidator, ConfigDict, ValidationError, model_validator

from sweep.inputs.errors import InputError, as_table, known_keys
from sweep.inputs.parameters import Parameter
from sweep.inputs.values import read_value


def like(parameter: Parameter) -> BeforeValidator:
    """Read a field as a parameter's value is read, units and all."""
    return BeforeValidator(partial(read_value, parameter))


class Record(BaseModel):
    """A table whose keys may be spelled loosely."""

    model_config = ConfigDict(frozen=True, coerce_numbers_to_str=True, defer_build=True)

    @model_validator(mode="before")
    @classmethod
    def _spell_keys(cls, table: object) -> dict[str, object]:
        return known_keys(as_table(table, "its keys and their values"), cls.model_fields)

    @classmethod
    def read(cls, table: object) -> Self:
        """Check a table. The error names the first faulty key."""
        try:
            return cls.model_validate(table)
        except ValidationError as error:
            first = error.errors()[0]
        where = "".join(f"{key}: " for key in first["loc"] if isinstance(key, str))
        if first["type"] == "missing":
            raise InputError(f"{where[:-2]} is missing. Give it.")
        cause = first.get("ctx", {}).get("error") or f"{first['msg'].lower()}. Correct it."
        raise InputError(f"{where}{cause}")

    def to_table(self) -> dict[str, Any]:
        """Every field that is known."""
        return _known(self.model_dump())


def _known(value: Any) -> Any:
    if isinstance(value, list):
        return [_known(item) for item in value]
    if not isinstance(value, dict):
        return value
    return {
        key: item if isinstance(item, float) else _known(item)
        for key, item in value.items()
        if not (math.isnan(item) if isinstance(item, float) else item in ("", None))
    }
