"""A model's weights at one `weight_dtype`, by class of matrix."""

import math
from collections import Counter, defaultdict
from dataclasses import dataclass
from typing import NamedTuple

from sweep.inputs.models.architecture import Architecture
from sweep.inputs.models.quantization import HALF, Format, Quantization

_OUTPUTS = (".o_proj", ".out_proj", ".o_a_proj", ".o_b_proj")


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


def count_weights(
    model: Architecture, quantization: Quantization, kv_dtype: str, hub_id: str
) -> Precision:
    """Sort every matrix into its class and format."""
    classes: dict[str, Counter[Format]] = {
        name: Counter() for name in ("mixer_in", "mixer_out", "mlp", "routed")
    }
    blocks: dict[str, int] = defaultdict(int)
    for index, layer in enumerate(model.layers):
        parts = [("mixer_in", layer.mixer), ("mixer_in", layer.beside), ("routed", layer.experts)]
        for name, part in [*parts, *(("mlp", part) for part in layer.mlps)]:
            for module, size in part.matrices.items() if part else ():
                format_ = quantization.format_of(index, module)
                classes["mixer_out" if module.endswith(_OUTPUTS) else name][format_] += size
                if (whole := format_.block or format_.group) and name in ("mlp", "routed"):
                    width = getattr(part, "width", 0)
                    blocks[name] = math.gcd(blocks[name], -(-width // whole))

    everything = sum(classes.values(), Counter[Format]())
    main = max(everything, key=lambda f: everything[f] * (f.width < 2), default=HALF)
    weights = {"logits": WeightClass(model.logit_weights, quantization.logits.width)}
    for name, formats in classes.items():
        count = sum(formats.values())
        shares = {f: n / count for f, n in formats.items() if n}
        others = {f: share for f, share in shares.items() if f.compute != main.compute}
        weights[name] = WeightClass(
            total=count,
            width=math.fsum(f.width * share for f, share in shares.items()) or 2,
            quantized=sum(
                share for f, share in shares.items() if f.compute == main.compute != "bf16"
            ),
            eight_bit=sum(share for f, share in others.items() if f.compute in ("fp8", "mxfp8")),
            blockwise=sum(share for f, share in shares.items() if f.block),
            blocks=blocks[name],
        )
    return Precision(main, kv_dtype, weights, hub_id)
