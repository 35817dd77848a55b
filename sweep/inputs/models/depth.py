"""Cut or continue what a config lists by layer, for a model with fewer layers or more."""

import re
from collections import Counter
from functools import lru_cache
from statistics import median_high
from typing import Any

from sweep.inputs.models.config import MAX_LAYERS
from sweep.inputs.models.families.common import built_once
from sweep.inputs.models.spec import ModelSpec

_ENTRIES = (
    *("layer_types", "mlp_layer_types", "indexer_types", "layers_block_type", "block_configs"),
    *("moe_layer_freq", "no_rope_layers", "compress_ratios", "sparse_attention_freq"),
    *("hybrid_layer_pattern", "hybrid_override_pattern", "index_topk_pattern"),
)
"""The keys that have an entry or a letter for each layer."""
_NUMBERS = dict.fromkeys(("moe_layers", "moe_layers_enum", "mlp_only_layers"), 0)
_NUMBERS |= {"kv_source_layer_ids": 0, "index_source_layer_ids": 0, "kda_layers": 1}
"""The keys that list some layers, each with the number of the first layer."""


@lru_cache(maxsize=1024)
def copied_layers(model: ModelSpec, depth: int) -> list[int]:
    """For each of so many layers, the one of the model's own that it copies."""
    return continued(built_once(repr, model.architecture.layers), min(depth, MAX_LAYERS))


def at_depth(model: ModelSpec, depth: int) -> dict[str, Any]:
    """Its keys, with the lists for so many layers."""
    sources = copied_layers(model, depth)

    def changed(key: str, value: Any) -> Any:
        if key == "per_layer_config" and isinstance(value, dict):
            own = {int(name): table for name, table in value.items() if str(name).isdigit()}
            return {str(i): own[source] for i, source in enumerate(sources) if source in own}
        if isinstance(value, dict):
            return {name: changed(name, inner) for name, inner in value.items()}
        if key in _NUMBERS and isinstance(value, list | str):
            first, listed = _NUMBERS[key], set(map(int, re.findall(r"\d+", str(value))))
            return [i + first for i, source in enumerate(sources) if source + first in listed]
        if key in _ENTRIES and isinstance(value, list | str) and len(value) > max(sources or [0]):
            entries = [value[source] for source in sources]
            return "".join(entries) if isinstance(value, str) else entries
        return value

    return {key: changed(key, value) for key, value in model.keys.items()}


def continued(kinds: list[str], depth: int) -> list[int]:
    """For each of `depth` layers, the one of `kinds` that it copies.

    The first stay as they are, and further ones go on in the period that fits them best:
    `DLLFLLF` to ten layers is `DLLFLLFLLF`.
    """

    def repeats(period: int) -> int:
        return sum(one == other for one, other in zip(kinds, kinds[period:], strict=False))

    period = max(range(1, len(kinds) + 1), key=lambda period: (repeats(period), -period))
    period = period if repeats(period) else len(kinds)

    def typical(phase: int) -> int:
        """The middle layer of the most common kind at one place in the period."""
        indices = range(phase, len(kinds), period)
        usual = Counter(kinds[index] for index in indices).most_common(1)[0][0]
        return median_high(index for index in indices if kinds[index] == usual)

    cycle = [typical(phase) for phase in range(period)]
    return [index if index < len(kinds) else cycle[index % period] for index in range(depth)]
