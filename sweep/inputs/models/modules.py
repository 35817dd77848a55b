"""The modules that a quantisation config names."""

import re
from collections import defaultdict
from collections.abc import Sequence
from functools import lru_cache
from itertools import filterfalse

from sweep.inputs.errors import InputError


class Modules:
    """Names, globs and `re:` expressions. A name covers what lies under it."""

    def __init__(self, names: Sequence[object]) -> None:
        # Configs list thousands, so one that names its layer is tried on that layer alone.
        groups: dict[int | None, list[str]] = defaultdict(list)
        for name in filterfalse(is_later_expert, map(str, names)):
            number = None if name.startswith("re:") else re.search(r"\.([1-9]\d*)(\.|$)", name)
            groups[int(number[1]) if number else None].append(_expression(name))
        try:
            self._patterns = {n: re.compile("|".join(g), re.MULTILINE) for n, g in groups.items()}
        except re.error as error:
            raise InputError(f"a module pattern is not a valid expression ({error}).") from None

    def __bool__(self) -> bool:
        return bool(self._patterns)

    def include(self, names: str, layer: int | None = None) -> bool:
        """Whether a module with these names, one on each line, is among them."""
        return any(self._patterns[n].search(names) for n in {None, layer} & self._patterns.keys())


def is_later_expert(name: str) -> bool:
    """A layer's first expert stands for the rest."""
    return not name.startswith("re:") and bool(re.search(r"experts\.[1-9]", name))


def _expression(name: str) -> str:
    if name.startswith("re:"):
        return f"^(?:{name[3:]})"
    # Not the `layers` of a draft head or a vision tower.
    name = re.sub(
        r"^(?:(?:\w*model|backbone|transformer|thinker|decoder|\*)\.)+(?=layers\.)", "", name
    )
    return (
        ("" if name.startswith("*") else r"(?:^|(?<=\.))")
        + re.escape(name.strip("*")).replace(r"\*", ".*")
        + ("" if name.endswith(("*", ".")) else r"(?=\.|$)")
    )


@lru_cache(maxsize=4096)
def spellings(layer: int, module: str) -> str:
    """The names that a module has in the checkpoints of different families, one on each line."""
    names = {module, module.replace("shared_experts", "shared_expert")}
    names |= {module.replace("in_proj", name) for name in ("in_proj_qkvz", "in_proj_qkv")}
    for name in list(names):
        names |= {
            name.replace("mlp.", f"{block}.") for block in ("feed_forward", "block_sparse_moe")
        }
        names.add(re.sub(r"^(mlp|self_attn)\.", "mixer.", name))
        names.add(name.replace("mlp.", "ffn.").replace("self_attn.", "attn."))
        names.add(re.sub(r"^(mlp\.)?experts\.0", "moe", name))
    for new, old in (("gate_proj", "w1"), ("down_proj", "w2"), ("up_proj", "w3")):
        names |= {name.replace(new, old) for name in names}
    roots = ("model", "model.language_model", "language_model.model", "backbone")
    return "\n".join(f"{root}.layers.{layer}.{name}" for root in roots for name in names)
