"""A model's weights at one `weight_dtype`, by class of matrix."""

import math
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

from sweep.inputs.models.architecture import Architecture
from sweep.inputs.models.layers import Mlp, RoutedExperts
from sweep.inputs.models.quantization import HALF, Format, Quantization

_OUTPUTS = (".o_proj", ".out_proj", ".o_a_proj", ".o_b_proj")
_CLASSES: dict[type, str] = {Mlp: "mlp", RoutedExperts: "routed"}


class WeightClass(NamedTuple):
    """As `formulas.records.Weights`."""

    total: float = 0
    width: float = 2
    quantized: float = 0
    eight_bit: float = 0
    blockwise: float = 0
    blocks: float = 0


@dataclass(frozen=True)
class Precision:
    """How a checkpoint is stored."""

    main: Format  # that of most quantised weights
    kv_dtype: str
    weights: dict[str, WeightClass]  # mixer_in, mixer_out, mlp, routed and logits
    hub_id: str  # of a checkpoint that is stored so, if one is known
    converted: bool = False  # it is not how the model that the user named is stored

    def cache_dtype(self, asked: str) -> str:
        """The type of the KV cache, for a `kv_dtype` that may be "auto"."""
        return self.kv_dtype if asked == "auto" else asked


def count_weights(
    model: Architecture,
    quantization: Quantization,
    kv_dtype: str,
    hub_id: str,
    named_as: Sequence[int],
) -> Precision:
    """Sort every matrix into its class and format. `named_as` may give each layer the index by
    which the quantisation knows it."""
    classes: dict[str, dict[Format, int]] = {
        name: defaultdict(int) for name in ("mixer_in", "mixer_out", "mlp", "routed")
    }
    everything: dict[Format, int] = defaultdict(int)
    blocks: dict[str, int] = defaultdict(int)
    modules = frozenset().union(*(part.matrices for kind in model.kinds for part in kind.blocks))
    indices = quantization.first_alike(len(model.layers), modules)
    indices = [indices[index] for index in named_as] or indices
    for (layer, index), layers in Counter(zip(model.layers, indices, strict=True)).items():
        for part in layer.blocks:
            name = _CLASSES.get(type(part), "mixer_in")
            for module, size in part.matrices.items():
                format_, size = quantization.format_of(index, module), layers * size
                classes["mixer_out" if module.endswith(_OUTPUTS) else name][format_] += size
                everything[format_] += size
                if (whole := format_.block or format_.group) and name != "mixer_in":
                    blocks[name] = math.gcd(blocks[name], -(-getattr(part, "width", 0) // whole))

    main = max(everything, key=lambda f: everything[f] * (f.width < 2), default=HALF)
    weights = {"logits": WeightClass(model.logit_weights, quantization.logits.width)}
    for name, formats in classes.items():
        weights[name] = _weight_class(tuple(formats.items()), main.compute, blocks[name])
    return Precision(main, kv_dtype, weights, hub_id)


@lru_cache(maxsize=4096)
def _weight_class(counts: tuple[tuple[Format, int], ...], compute: str, blocks: int) -> WeightClass:
    """From the weights in each format, in a model that mostly computes in `compute`."""
    total = sum(count for _, count in counts)
    shares = {format_: count / total for format_, count in counts if count}
    others = {f: share for f, share in shares.items() if f.compute != compute}
    return WeightClass(
        total=total,
        width=math.fsum(f.width * share for f, share in shares.items()) or 2,
        quantized=sum(share for f, share in shares.items() if f.compute == compute != "bf16"),
        eight_bit=sum(share for f, share in others.items() if f.compute in ("fp8", "mxfp8")),
        blockwise=sum(share for f, share in shares.items() if f.block),
        blocks=blocks,
    )
