"""How each matrix of a checkpoint is stored."""

from dataclasses import dataclass, field
from functools import cache
from typing import Any, NamedTuple

from sweep.inputs.errors import InputError, quote
from sweep.inputs.models.config import Config
from sweep.inputs.models.modules import Modules, is_later_expert, spellings


class Format(NamedTuple):
    """A number format for weights."""

    dtype: str
    width: float  # bytes per weight, scales included
    activations: str = ""  # their precision in the GEMM, where it is not that of the weights
    block: int = 0  # the side of a square of weights that share a scale
    group: int = 0  # the weights in a row that share a scale, where a checkpoint has fixed them

    @property
    def compute(self) -> str:
        """The precision that the GEMM runs in, on a GPU that has units for it."""
        return self.activations or self.dtype


def _integers(bits: int, group: int, zero_points: bool) -> Format:
    """A 16-bit scale for each group of weights, and perhaps a zero point."""
    per_group = (2 + zero_points * bits / 8) / group if group > 0 else 0
    dtype = "int4" if bits <= 4 else "int8"
    return Format(dtype, bits / 8 + per_group, activations="bf16", group=max(group, 0))


HALF = Format("bf16", 2, activations="bf16")
FORMATS = {
    "bf16": HALF,
    "fp16": HALF,
    "fp8": Format("fp8", 1),
    "int8": Format("int8", 1),
    "int4": _integers(4, 128, zero_points=True)._replace(group=0),
    "nvfp4": Format("nvfp4", 0.5 + 1 / 16),
    "mxfp4": Format("mxfp4", 0.5 + 1 / 32),
}
MXFP8 = Format("fp8", 1 + 1 / 32, activations="mxfp8")
PACKED_EXPERTS = FORMATS["mxfp4"]._replace(activations="mxfp8")
"""Such a checkpoint has no scales for 4-bit activations."""

CACHE_WIDTHS = {"bf16": 2, "fp16": 2, "fp8": 1, "nvfp4": FORMATS["nvfp4"].width}
_ROUTED = Modules(["experts."])

Rule = tuple[Modules | None, Format]


@dataclass(frozen=True)
class Quantization:
    """Rules that give modules a format; the first that matches applies, and None matches all."""

    rules: tuple[Rule, ...] = ()
    kv_dtype: str = "bf16"
    logits: Format = HALF
    # All shapes of a model share these, and matching names is slow.
    _formats: dict[tuple[int, str], Format] = field(default_factory=dict)
    _alike: dict[tuple[int, frozenset[str]], list[int]] = field(default_factory=dict)

    def format_of(self, layer: int, module: str) -> Format:
        """The format of one matrix."""
        if (layer, module) not in self._formats:
            names = spellings(layer, module) if any(rule for rule, _ in self.rules) else ""
            matching = (f for rule, f in self.rules if rule is None or rule.include(names, layer))
            self._formats[layer, module] = next(matching, HALF)
        return self._formats[layer, module]

    def first_alike(self, depth: int, modules: frozenset[str]) -> list[int]:
        """For each layer, the first that stores all these modules as it does."""
        if (depth, modules) not in self._alike:
            firsts: dict[tuple[Format, ...], int] = {}
            self._alike[depth, modules] = [
                firsts.setdefault(tuple(self.format_of(layer, name) for name in modules), layer)
                for layer in range(depth)
            ]
        return self._alike[depth, modules]


@cache
def uniform(dtype: str) -> Quantization:
    """Every matrix of the layers in one format."""
    return Quantization(((None, FORMATS[dtype]),))


def abridged(table: dict[str, Any]) -> dict[str, Any]:
    """A config that lists every expert runs to megabytes."""
    layers = Config(table).table("quantized_layers")
    kept = {name: rule for name, rule in layers.items() if not is_later_expert(name)}
    return table | {"quantized_layers": kept} if layers else table


def read_quantization(table: dict[str, Any], expert_dtype: object = None) -> Quantization:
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
    kv_dtype = _cache_dtype(config)
    cache_alone = (
        kv_dtype != "bf16"
        and not config.get("quant_algo", "config_groups", "quantized_layers")
        and config.get("quant_method") in (None, "modelopt", "compressed-tensors")
    )
    if cache_alone:
        return Quantization((), kv_dtype)
    rules, exempt = _rules(config), (Modules(left_out), HALF)
    named = (f for rule, f in [exempt, *rules] if rule and rule.include("lm_head"))
    logits = rules[-1][1] if config.get("lm_head") is True else next(named, HALF)
    if not expert_dtype:
        expert_dtype = config.get("expert_dtype", "store_dtype")
    if expert_dtype in ("fp4", "mxfp4"):
        if config.get("quantized_layers"):  # Experts were converted, and the rest left as it was.
            return Quantization((*rules, (None, Format("fp8", 1, block=128))), kv_dtype)
        rules.insert(0, (_ROUTED, PACKED_EXPERTS))
    return Quantization((exempt, *rules), kv_dtype, logits)


def _cache_dtype(config: Config) -> str:
    cache = config.get("kv_cache_quant_algo", "kv_cache_scheme", "kv_cache_quant_config")
    if isinstance(cache, dict):  # Quark has a table for each projection.
        cache = {8: "fp8", 4: "nvfp4"}.get(cache.get("num_bits", 0), str(cache))
    widths = {"nvfp4": "nvfp4", "fp8": "fp8", "int8": "fp8"}
    return next((ours for name, ours in widths.items() if name in str(cache).lower()), "bf16")


def _rules(config: Config) -> list[Rule]:
    method = str(config.get("quant_algo", "quant_method", default="")).lower()
    if layers := config.table("quantized_layers"):
        by_format: dict[Format, list[str]] = {}
        for name in layers:
            format_ = _rules(Config(Config(layers).table(name)))[0][1]
            by_format.setdefault(format_, []).append(name)
        return [(Modules(names), format_) for format_, names in by_format.items()]
    if groups := config.table("config_groups"):
        rules = [_group_rule(Config(Config(groups).table(name))) for name in groups]
        return sorted(rules, key=lambda rule: rule[0] is None)  # Named modules come first.
    if method == "quark":
        if config.table("layer_type_quant_config"):
            raise InputError(
                "layer_type_quant_config: formats by type of layer cannot be read. Remove it, and "
                "set weight_dtype to the nearest type."
            )
        layers = config.table("layer_quant_config")
        own: list[Rule] = [(Modules([n]), _quark(Config(layers).table(n))) for n in layers]
        return [*own, (None, _quark(config.table("global_quant_config")))]
    listed = config.items("modules_in_block_to_quantize") or []
    only = [name for part in listed for name in (part if isinstance(part, list) else [part])]
    return [*_exceptions(config), (Modules(only) if only else None, _format(method, config))]


def _exceptions(config: Config) -> list[Rule]:
    """Modules with their own number of bits, as GPTQ, AutoRound and MLX write them."""
    patterns = {f"re:{key.removeprefix('+:')}": own for key, own in config.table("dynamic").items()}
    by_format: dict[Format, list[str]] = {}
    for name, own in (patterns | config.table("extra_config") | config.keys).items():
        if isinstance(own, dict) and "bits" in own:
            sizes = Config({"group_size": config.get("group_size")} | own)
            format_ = HALF if sizes.size("bits") >= 16 else _format("gptq", sizes)
            by_format.setdefault(format_, []).append(name)
    return [(Modules(names), format_) for format_, names in by_format.items()]


def _quark(table: dict[str, Any]) -> Format:
    """Weights that are quantised in stages end in the last one's type."""

    def last(key: str) -> Config:
        stages = table.get(key) or {}
        return Config(Config({key: stages[-1] if isinstance(stages, list) else stages}).table(key))

    weight, inputs = last("weight"), str(last("input_tensors").get("dtype", default="bf16"))
    dtype = str(weight.get("dtype", default="bfloat16"))
    if "float16" in dtype:
        return HALF
    if dtype in ("int4", "uint4"):
        group = -1 if weight.get("group_size") in (None, -1) else weight.size("group_size")
        format_ = _integers(4, group, zero_points=dtype == "uint4")
    else:
        small = "nvfp4" if weight.get("group_size") == 16 else "mxfp4"
        format_ = _format(small if dtype == "fp4" else dtype, weight)
    weight_only = "input_tensors" in table and inputs == "bf16"
    if weight_only or ("fp8" in inputs and format_.width < 1):
        return format_._replace(activations="bf16" if weight_only else "fp8")
    return format_


def _format(method: str, config: Config) -> Format:
    if "w4a8" in method or method == "w4afp8":
        weights = next((name for name in ("nvfp4", "mxfp4") if name in method), "int4")
        return FORMATS[weights]._replace(activations="fp8" if weights == "int4" else "mxfp8")
    if "mxfp8" in method:
        return MXFP8
    if "fp8" in method:
        key = "weight_block_size"
        sides = [Config({key: side}).size(key) for side in config.items(key) or []]
        if "pb" in method:  # per block
            sides = [128, 128]
        scale = 1 if config.get("scale_fmt") == "ue8m0" else 4
        return (
            Format("fp8", 1 + scale / (sides[0] * sides[-1]), block=sides[0])
            if sides
            else FORMATS["fp8"]
        )
    if config.get("quant_method") == "mxfp4":
        return PACKED_EXPERTS
    if method in FORMATS:
        return FORMATS[method]
    if "nvfp4" in method or "mxfp4" in method:
        return FORMATS["nvfp4" if "nvfp4" in method else "mxfp4"]._replace(
            activations="bf16" if "a16" in method else "",
        )
    unnamed = not method and config.get("bits")  # as MLX writes it
    if "awq" in method or method in ("gptq", "auto-round") or unnamed:
        group = -1 if config.get("group_size") == -1 else config.size("group_size", default=128)
        bits = config.size("bits", "w_bit", default=4 if "awq" in method else None)
        return _integers(bits, group, zero_points=True)
    if method == "bitsandbytes":
        small = _integers(4, 64, False)._replace(group=0)  # Its blocks ignore the rows.
        return small if config.flag("load_in_4bit") else _integers(8, -1, False)
    if "sq" in method:
        return FORMATS["int8"]
    raise InputError(
        f"the quantisation method {quote(method)} is not known. "
        "Set weight_dtype to the nearest type."
    )


def _group_rule(group: Config) -> Rule:
    weights = Config(group.table("weights"))
    bits = weights.size("num_bits")
    size = -1 if weights.get("group_size") == -1 else weights.count("group_size")
    if weights.get("type") == "float":
        format_ = FORMATS["fp8" if bits == 8 else "mxfp4" if size == 32 else "nvfp4"]
    else:
        format_ = _integers(bits, size, not weights.flag("symmetric", True))
    if format_.dtype == "fp8" and (block := weights.items("block_structure")):
        format_ = _format("fp8", Config({"weight_block_size": block}))
    inputs = Config(group.table("input_activations"))
    activations = "" if inputs.keys and format_.dtype != "int4" else "bf16"
    if bits == 4 and (inputs.get("num_bits"), inputs.get("type")) == (8, "float"):
        activations = "fp8" if format_.dtype == "int4" else "mxfp8"
    targets = group.items("targets") or ["Linear"]
    modules = None if "Linear" in targets else Modules(targets)
    return modules, format_._replace(activations=activations)
