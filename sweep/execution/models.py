"""A model as the record that the formulas take."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

from sweep.formulas.records import Attention, Experts, Indexer, Mlp, Model, State, Weights
from sweep.inputs.models.layers import UNLIMITED, AttentionLayer
from sweep.inputs.models.quantization import CACHE_WIDTHS
from sweep.inputs.models.spec import ModelSpec

Numbers = Any
"""A record of plain numbers, where the formulas have arrays."""


def _fill(kind: Any, source: object, **fields: Any) -> Numbers:
    """A record from `fields`, and from the attributes of `source` that have the others' names."""
    return kind._make([fields[n] if n in fields else getattr(source, n) for n in kind._fields])


def model_record(spec: ModelSpec, weight_dtype: str, kv_dtype: str) -> Numbers:
    """With None for each block that the model lacks, and for its drafts."""
    model, precision = spec.architecture, spec.precision(weight_dtype)
    cache_width = CACHE_WIDTHS[precision.cache_dtype(kv_dtype)]
    weights: dict[str, Any] = {name: Weights._make(w) for name, w in precision.weights.items()}
    kinds = model.kinds.items()
    dense = [(layer, count) for layer, count in kinds if layer.mlps]
    state = mlp = experts = None
    if states := model.states:
        state = _fill(
            State, states[0], layers=len(states), convolution_bytes=2 * states[0].convolution
        )
    if dense:
        mlp = _fill(
            Mlp,
            None,
            weights=weights["mlp"],
            layers=sum(count for _, count in dense),
            shared_layers=sum(count for layer, count in dense if layer.experts),
            width=sum(count * block.width for layer, count in dense for block in layer.mlps),
        )
    if routed := model.experts:
        experts = _fill(
            Experts,
            routed[0],
            weights=weights["routed"],
            layers=len(routed),
            number=routed[0].count,
        )
    return _fill(
        Model,
        model,
        **{name: weights[name] for name in ("mixer_in", "mixer_out", "logits")},
        layers=len(model.layers),
        mixer_layers=sum(count for layer, count in kinds if layer.mixer),
        feed_forward_layers=sum(count for layer, count in kinds if layer.mlps or layer.experts),
        attention=tuple(_attention(layers, cache_width) for layers in model.attention),
        state=state,
        mlp=mlp,
        experts=experts,
        drafter=None,
        quantized_cache=cache_width < 2,
    )


def _attention(layers: list[AttentionLayer], cache_width: float) -> Numbers:
    first, kinds, indexer = layers[0], Counter(layers).items(), None
    if indexers := [(layer.indexer, count) for layer, count in kinds if layer.indexer]:
        keys = indexers[0][0]
        indexer = _fill(
            Indexer,
            keys,
            layers=sum(count for _, count in indexers),
            cached_layers=sum(count for each, count in indexers if not each.reuses_cache),
            key_bytes=keys.cache + 4 if keys.eight_bit else keys.cache * max(cache_width, 1),
        )
    return _fill(
        Attention,
        first,
        layers=len(layers),
        cached_layers=sum(count for layer, count in kinds if not layer.reuses_cache),
        entry_bytes=first.cache * cache_width + first.quantized_extra * (cache_width < 2),
        whole_weights=sum(count * layer.whole_weights for layer, count in kinds) / len(layers),
        span=min(first.span, UNLIMITED),
        kept=min(first.span, UNLIMITED) if first.is_windowed else UNLIMITED,
        chunked=first.kind == "chunked",
        indexer=indexer,
    )


def alike(records: Sequence[Numbers]) -> list[Numbers]:
    """Records of one structure: where one has a block, the others get it with no layers."""
    present = [record for record in records if record is not None]
    if not present or not isinstance(present[0], tuple):
        return list(records)
    kind, longest = type(present[0]), max(present, key=len)
    filled = [record or _empty(longest) for record in records]
    fields = [alike([r[i] if i < len(r) else None for r in filled]) for i in range(len(longest))]
    return [
        tuple(row) if kind is tuple else kind(*row) for row in zip(*fields, strict=True)
    ] or filled


def _empty(block: Numbers) -> Numbers:
    """Zeros, but for what the formulas divide by."""

    def emptied(name: str, value: Any) -> Any:
        if isinstance(value, tuple):
            return _empty(value)
        return None if value is None else int(name in ("kv_heads", "compression", "span", "width"))

    return type(block)(*map(emptied, block._fields, block))
