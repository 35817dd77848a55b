"""Typed access to the keys of a config."""

from typing import Any

from sweep.inputs.errors import InputError, place, quote
from sweep.inputs.parameters import Parameter
from sweep.inputs.values import read_value

BY_HAND = (
    "To describe the model by hand, add a [models.NAME] table with the model_type of the nearest "
    "family (or a base from `sweep list models`) and its sizes under their Hugging Face keys."
)
MAX_LAYERS = 4096

DEPTH = ("num_hidden_layers", "n_layer")
HIDDEN = ("hidden_size", "n_embd", "n_embed")
HEADS = ("num_attention_heads", "n_head")
EXPERTS = ("num_local_experts", "num_experts", "n_routed_experts", "moe_num_experts")
TOP_K = (
    "num_experts_per_tok",
    "experts_per_token",
    "top_k_experts",
    "num_experts_per_token",
    "moe_top_k",
)
SYNONYMS = (DEPTH, HIDDEN, HEADS, EXPERTS, TOP_K)
"""The keys that families use for one size."""

SIZE = Parameter("size", "A size in the model's config", "count", "count", high=2**31)
SWITCH = Parameter("switch", "A switch in the model's config", "switch")


class Config:
    """The text model's keys. It notes those that were asked for, so that typos can be found."""

    def __init__(self, keys: dict[str, Any], exact: bool = False) -> None:
        """If it is `exact`, a width that the heads do not divide is refused, and not rounded."""
        self.keys, self.exact = keys, exact
        self.asked: set[str] = set()

    def get(self, *names: str, default: Any = None) -> Any:
        """The first of `names` that has a value."""
        self.asked.update(names)
        for name in names:
            if (value := self.keys.get(name)) is not None:
                return value
        return default

    def allow(self, *names: str) -> None:
        """Take these keys for no typos, though this model has no use for them."""
        self.asked.update(names)

    def count(self, *names: str, default: int | None = 0) -> int:
        """A whole number that may be zero."""
        value = self.get(*names, default=default)
        if value is None:
            raise InputError(f"{names[0]} is missing, and its family has no default. {BY_HAND}")
        if type(value) is int and 0 <= value <= SIZE.high:
            return value
        with place(names[0]):
            return int(read_value(SIZE, value))

    def count_or_null(self, name: str) -> int:
        """A whole number that must be stated, with null or 0 for none."""
        return self.count(name, default=0 if name in self.keys else None)

    def size(self, *names: str, default: int | None = None) -> int:
        """A whole number above zero, which must be there unless the family has a default."""
        value = self.count(*names, default=default)
        if value == 0:
            raise InputError(f"{names[0]}: 0 is out of range: it must be at least 1.")
        return value

    def flag(self, name: str, default: bool = False) -> bool:
        """A switch."""
        if isinstance(value := self.get(name, default=default), bool):
            return value
        with place(name):
            return bool(read_value(SWITCH, value))

    def items(self, name: str) -> list[Any] | None:
        """A list, if the key is there."""
        value = self.get(name)
        if value is not None and not isinstance(value, list):
            raise InputError(f"{name}: expected a list, not {quote(value)}.")
        return value

    def table(self, *names: str) -> dict[str, Any]:
        """A nested table, which is empty if the key is not there."""
        value = self.get(*names, default={})
        if not isinstance(value, dict):
            raise InputError(f"{names[0]}: expected a table, not {quote(value)}.")
        return value

    def set_apart(self) -> list[int | None]:
        """For each layer, its index if `per_layer_config` has an entry for it."""
        own = {int(name) for name in map(str, self.table("per_layer_config")) if name.isdigit()}
        return [index if index in own else None for index in range(self.depth)]

    def of_layer(self, index: int | None, usual: dict[str, Any]) -> "Config":
        """The keys with what `per_layer_config` sets for one layer, or else with `usual`."""
        layers = Config(self.table("per_layer_config"))
        names = [name for name in layers.keys if str(name).isdigit() and int(name) == index]
        changed = Config(self.keys | (layers.table(*names) if layers.keys else usual), self.exact)
        changed.asked = self.asked
        return changed

    @property
    def hidden(self) -> int:
        """The width of the residual stream."""
        return self.size(*HIDDEN)

    @property
    def heads(self) -> int:
        """Query heads."""
        return self.size(*HEADS)

    @property
    def width_per_head(self) -> int:
        """The size of a head where no other is stated."""
        width, rest = divmod(self.hidden, self.heads)
        if rest and self.exact:
            raise InputError(
                f"hidden_size: the {self.heads} attention heads do not divide {self.hidden}."
            )
        return width

    @property
    def depth(self) -> int:
        """Layers."""
        depth = self.size(*DEPTH)
        if depth > MAX_LAYERS:
            raise InputError(f"num_hidden_layers: {depth:,} is over the limit of {MAX_LAYERS:,}.")
        return depth
