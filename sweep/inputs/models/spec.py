"""A model as the user named it: its config, and the numbers that the formulas take."""

import difflib
import math
from collections import Counter
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from sweep.inputs.errors import InputError, as_table, listing, place, warn
from sweep.inputs.models.architecture import Architecture
from sweep.inputs.models.config import Config
from sweep.inputs.models.families import read_architecture
from sweep.inputs.models.layers import UNLIMITED, AttentionLayer
from sweep.inputs.models.quantization import (
    FORMATS,
    Format,
    Quantization,
    read_quantization,
    uniform,
)

_SIZE_WORDS = ("expert", "size", "dim", "rank", "heads", "layers", "window")


@dataclass(frozen=True)
class Precision:
    """A model's weights at one `weight_dtype`."""

    main: Format  # that of most quantised weights
    kv_dtype: str
    weights: dict[str, dict[str, float]]  # by the fields of `formulas.records.Model`
    converted: bool = False  # the checkpoint is stored otherwise


class ModelSpec:
    """A checked config."""

    def __init__(self, keys: dict[str, Any], hub_id: str = "") -> None:
        config = Config(text_keys(keys))
        self.architecture: Architecture = read_architecture(config)
        self.quantization = config.table(
            "quantization_config", "compression_config", "quantization"
        )
        self.asked = config.asked
        self.keys = {key: value for key, value in config.keys.items() if key in config.asked}
        self.hub_id = hub_id
        self._precisions: dict[str, Precision] = {}

    def describe(self) -> dict[str, Any]:
        """What `sweep.describe` returns."""
        return {"family": self.keys["model_type"], **self.architecture.describe()}

    def precision(self, dtype: str) -> Precision:
        """The checkpoint as it is if `dtype` is auto or its own; else every layer in `dtype`."""
        if dtype not in self._precisions:
            try:
                with place("quantization_config"):
                    stored = read_quantization(self.quantization)
            except InputError:
                if dtype == "auto":
                    raise
                stored = Quantization()
            precision = _count(self.architecture, stored, stored.kv_dtype)
            if dtype != "auto" and FORMATS[dtype].dtype != precision.main.dtype:
                precision = _count(self.architecture, uniform(dtype), stored.kv_dtype)
                precision = replace(precision, converted=True)
            self._precisions[dtype] = precision
        return self._precisions[dtype]

    @cached_property
    def shape(self) -> dict[str, Any]:
        """The fields of `formulas.records.Model` that do not depend on the precision."""
        model = self.architecture
        full, states, experts = model.attention(local=False), model.states, model.experts
        state = dict.fromkeys(("heads", "elements", "input", "output"), 0)
        routed = {"number": 0, "top_k": 0, "width": 0}
        state_bytes = 0
        if states:
            state = {key: getattr(states[0], key) for key in state}
            state_bytes = states[0].elements * states[0].width + states[0].convolution * 2
        if experts:
            first = experts[0]
            routed = {"number": first.count, "top_k": first.top_k, "width": first.width}
        sizes = ("hidden", "vocabulary", "context", "tied", "gated")
        return {
            **{key: getattr(model, key) for key in sizes},
            "layers": len(model.layers),
            "full": _attention_record(full),
            "local": _attention_record(model.attention(local=True)),
            "state": {"layers": len(states), "bytes": state_bytes, **state},
            "index_ops": full[0].index_ops if full else 0,
            "index_cache": full[0].index_cache if full else 0,
            "mlp_layers": sum(bool(layer.mlps) for layer in model.layers),
            "mlp_width": sum(block.width for layer in model.layers for block in layer.mlps),
            "experts": {"layers": len(experts), **routed},
            "feed_forward_layers": sum(bool(layer.mlps or layer.experts) for layer in model.layers),
            "table_weights": model.table_weights,
            "small_weights": model.small_weights,
        }

    def check_own_keys(self, own: dict[str, Any], inherited: dict[str, Any]) -> None:
        """Refuse a size in a `[models]` table that its family never reads."""
        unread = [key for key in own if key not in self.asked and key not in inherited]
        for key in unread:
            nearest = difflib.get_close_matches(key, self.asked, 1, 0.8)
            if nearest or any(word in key for word in _SIZE_WORDS):
                hint = (
                    f'Did you mean "{nearest[0]}"?' if nearest else "Remove it, or set model_type."
                )
                raise InputError(
                    f'the {self.keys["model_type"]} family has no key named "{key}". {hint}'
                )
        if unread:
            warn(f"These keys of a model do not affect its size or speed: {listing(unread)}.")


def text_keys(keys: object) -> dict[str, Any]:
    """The keys of the language model, which a multimodal config nests under `text_config`."""

    def spelled(table: object) -> dict[str, Any]:
        table = as_table(table, 'a config such as {"model_type": "llama", ...}')
        return {
            "_".join(key.split()).replace("-", "_").lower(): value for key, value in table.items()
        }

    outer = spelled(keys)
    return outer | spelled(outer.pop("text_config", None) or {})


def _attention_record(layers: list[AttentionLayer]) -> dict[str, float]:
    names = ["heads", "cache", "query", "output", "rotated", "kv_weights", "whole_weights"]
    names += ["prefill_ops", "decode_ops"]
    record = {name: getattr(layers[0], name) if layers else 0 for name in names}
    return record | {
        "layers": len(layers),
        "cached_layers": sum(not layer.reuses_cache for layer in layers),
        "kv_heads": layers[0].kv_heads if layers else 1,
        "span": min(layers[0].span, UNLIMITED) if layers else UNLIMITED,
        "chunked": bool(layers) and layers[0].kind == "chunked",
    }


def _count(model: Architecture, quantization: Quantization, kv_dtype: str) -> Precision:
    classes: dict[str, Counter[Format]] = {
        name: Counter() for name in ("mixer_in", "mixer_out", "mlp", "routed")
    }
    for index, layer in enumerate(model.layers):
        blocks = [("mixer_in", layer.mixer), ("routed", layer.experts)]
        for name, block in [*blocks, *(("mlp", block) for block in layer.mlps)]:
            for module, size in block.matrices.items() if block else ():
                kind = "mixer_out" if module.endswith((".o_proj", ".out_proj")) else name
                classes[kind][quantization.format_of(index, module)] += size

    everything = sum(classes.values(), Counter[Format]())
    main = max(everything, key=lambda f: everything[f] * (f.width < 2), default=FORMATS["bf16"])
    weights = {}
    for name, formats in classes.items():
        count = sum(formats.values())
        stored = math.fsum(f.width * n for f, n in formats.items())
        narrow = sum(n for f, n in formats.items() if f.compute == main.compute != "bf16")
        weights[name] = {
            "total": count,
            "width": stored / count if count else 2,
            "narrow": narrow / max(count, 1),
        }
    width = main.width if quantization.covers_logits else 2
    weights["logits"] = {"total": model.logit_weights, "width": width, "narrow": 0}
    return Precision(main, kv_dtype, weights)
