"""How each matrix of a checkpoint is stored."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from sweep.inputs.errors import InputError, quote
from sweep.inputs.models.config import Config


@dataclass(frozen=True)
class Format:
    """A number format for weights."""

    dtype: str
    width: float  # bytes per weight, scales included
    activations: str = ""  # their precision in the product, where it is not that of the weights

    @property
    def compute(self) -> str:
        """The precision that the product runs in, on a GPU that has units for it."""
        return self.activations or self.dtype


def _integers(bits: int, group: int, zero_points: bool) -> Format:
    """A 16-bit scale for each group of weights, and perhaps a zero point."""
    per_group = (2 + zero_points * bits / 8) / group if group > 0 else 0
    return Format("int4" if bits <= 4 else "int8", bits / 8 + per_group, activations="bf16")


HALF = Format("bf16", 2, activations="bf16")
FORMATS = {
    "bf16": HALF,
    "fp16": HALF,
    "fp8": Format("fp8", 1),
    "int8": Format("int8", 1),
    "int4": _integers(4, 128, zero_points=True),
    "nvfp4": Format("nvfp4", 0.5 + 1 / 16),
    "mxfp4": Format("mxfp4", 0.5 + 1 / 32),
}


@dataclass(frozen=True)
class Quantization:
    """Rules that give modules a format; the first that matches applies, and None matches all."""

    rules: tuple[tuple[re.Pattern[str] | None, Format], ...] = ()
    kv_dtype: str = "bf16"
    covers_logits: bool = False

    def format_of(self, layer: int, module: str) -> Format:
        """The format of one matrix."""
        names = _spellings(layer, module) if len(self.rules) > 1 else ""
        return next((f for rule, f in self.rules if rule is None or rule.search(names)), HALF)


def uniform(dtype: str) -> Quantization:
    """Every matrix of the layers in one format."""
    return Quantization(((None, FORMATS[dtype]),))


def read_quantization(table: dict[str, Any]) -> Quantization:
    """Read a `quantization_config`, or the `quantization` table of an `hf_quant_config.json`."""
    if not table:
        return Quantization()
    config = Config(table)
    keys = ("modules_to_not_convert", "ignore", "exclude_modules", "ignored_layers", "exclude")
    left_out = [
        name for key in (*keys, "llm_int8_skip_modules") for name in config.items(key) or []
    ]
    # GPTQ's `dynamic` leaves out what a key that starts with "-:" matches.
    left_out += [f"re:{key[2:]}" for key in config.table("dynamic") if key.startswith("-:")]
    cache = config.get("kv_cache_quant_algo", "kv_cache_scheme")
    small_cache = (
        cache.get("num_bits") == 8 if isinstance(cache, dict) else str(cache).upper() == "FP8"
    )
    cache_alone = (
        small_cache
        and not config.get("quant_algo", "config_groups", "quantized_layers")
        and config.get("quant_method") in (None, "modelopt", "compressed-tensors")
    )
    rules = [] if cache_alone else [(_pattern(left_out), HALF), *_rules(config)]
    return Quantization(tuple(rules), "fp8" if small_cache else "bf16", config.flag("lm_head"))


def _rules(config: Config) -> list[tuple[re.Pattern[str] | None, Format]]:
    method = str(config.get("quant_algo", "quant_method", default="")).lower()
    if layers := config.table("quantized_layers"):
        by_format: dict[Format, list[str]] = {}
        for name in layers:
            format_ = _rules(Config(Config(layers).table(name)))[0][1]
            by_format.setdefault(format_, []).append(name)
        return [(_pattern(names), format_) for format_, names in by_format.items()]
    if groups := config.table("config_groups"):
        return [_group_rule(Config(Config(groups).table(name))) for name in groups]
    if method == "quark":
        weight = Config(config.table("global_quant_config")).table("weight")
        method = {"fp4": "mxfp4"}.get(str(weight.get("dtype")), str(weight.get("dtype")))
    return [(None, _format(method, config))]


def _format(method: str, config: Config) -> Format:
    if "fp8" in method and "w4" not in method:
        return Format("fp8", 1 + _scale_bytes(config.items("weight_block_size") or []))
    if config.get("quant_method") == "mxfp4":  # It has no scales for 4-bit activations.
        return replace(FORMATS["mxfp4"], activations="mxfp8")
    if method in FORMATS:
        return FORMATS[method]
    if "nvfp4" in method or "mxfp4" in method:
        return replace(
            FORMATS["nvfp4" if "nvfp4" in method else "mxfp4"],
            activations="bf16" * ("a16" in method),
        )
    unnamed = not method and config.get("bits")  # as MLX writes it
    if "awq" in method or method in ("gptq", "auto-round") or unnamed:
        group = -1 if config.get("group_size") == -1 else config.size("group_size", default=128)
        bits = config.size("bits", "w_bit", default=4 if "awq" in method else None)
        return _integers(bits, group, zero_points=True)
    if method == "bitsandbytes":
        return _integers(4, 64, False) if config.flag("load_in_4bit") else _integers(8, -1, False)
    if "sq" in method:
        return FORMATS["int8"]
    raise InputError(
        f"the quantisation method {quote(method)} is not known. "
        "Set weight_dtype to the nearest type."
    )


def _scale_bytes(block: list[Any]) -> float:
    """Per weight, of one 32-bit scale for each block. One scale per matrix is next to nothing."""
    sides = [Config({"weight_block_size": side}).size("weight_block_size") for side in block]
    return 4 / (sides[0] * sides[-1]) if sides else 0.0


def _group_rule(group: Config) -> tuple[re.Pattern[str] | None, Format]:
    weights = Config(group.table("weights"))
    bits = weights.size("num_bits")
    size = -1 if weights.get("group_size") == -1 else weights.count("group_size")
    if weights.get("type") == "float":
        format_ = FORMATS["fp8" if bits == 8 else "mxfp4" if size == 32 else "nvfp4"]
    else:
        format_ = _integers(bits, size, not weights.flag("symmetric", True))
    weight_only = not group.table("input_activations") or format_.dtype == "int4"
    targets = group.items("targets") or ["Linear"]
    modules = None if "Linear" in targets else _pattern(targets)
    return modules, replace(format_, activations="bf16" if weight_only else "")


def _pattern(names: Sequence[object]) -> re.Pattern[str]:
    """Match modules by names, globs and `re:` expressions. A name covers what lies under it."""
    plain, expressions = [], []
    for name in map(str, names):
        if name.startswith("re:"):
            expressions.append(f"^(?:{name[3:]})")
        else:
            name = re.sub(r"^.*?\b(?=layers\.)", "", name)
            plain.append(
                re.escape(name.strip("*")).replace(r"\*", ".*")
                + ("" if name.endswith(("*", ".")) else r"(?=\.|$)")
            )
    if plain:
        expressions.append(rf"(?:^|\.)(?:{'|'.join(plain)})")
    try:
        return re.compile("|".join(expressions) or "(?!)", re.MULTILINE)
    except re.error as error:
        raise InputError(f"a module pattern is not a valid expression ({error}).") from None


def _spellings(layer: int, module: str) -> str:
    """The names that a module has in the checkpoints of different families, one on each line."""
    names = {module, module.replace("shared_experts", "shared_expert")}
    names |= {module.replace("in_proj", name) for name in ("in_proj_qkvz", "in_proj_qkv")}
    for name in list(names):
        names |= {
            name.replace("mlp.", f"{block}.") for block in ("feed_forward", "block_sparse_moe")
        }
        names.add(re.sub(r"^(mlp|self_attn)\.", "mixer.", name))
    roots = ("model", "model.language_model", "language_model.model", "backbone")
    return "\n".join(f"{root}.layers.{layer}.{name}" for root in roots for name in names)
