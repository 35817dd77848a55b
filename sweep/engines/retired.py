"""Constants that stored profiles name, and that the formulas no longer have."""

RETIRED = ("expert_half_width", "widened_memory", "widened_padding", "draft_experts")

PASSES_PER_WIDTH = 0.011
"""A unit of `expert_half_width` cost a routed token 6 OPs for each element, and a pass of
`routing_traffic` costs it 2 bytes. GPUs do about 270 OPs in the time of a byte."""
DEQUANTIZE_TIME = 2e-13
"""About what the `widened_memory` of released profiles came to on an H100."""


def migrated(constants: dict[str, float]) -> dict[str, float]:
    """Today's constants, with the time that the retired ones stood for.

    The formulas now do without a constant what `widened_padding` and `draft_experts` were for.
    """
    current = {name: value for name, value in constants.items() if name not in RETIRED}
    current["routing_traffic"] += PASSES_PER_WIDTH * constants.get("expert_half_width", 0)
    if constants.get("widened_memory", 1) < 1:
        current["dequantize_time"] = current["dequantize_time"] or DEQUANTIZE_TIME
    return current
