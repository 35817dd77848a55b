"""A model as the user named it."""

import difflib
import math
from collections.abc import Collection, Sequence
from copy import copy
from dataclasses import replace
from typing import Any

from sweep.inputs.errors import InputError, as_table, listing, place, warn
from sweep.inputs.models.architecture import Architecture
from sweep.inputs.models.config import BY_HAND, DEPTH, SYNONYMS, Config
from sweep.inputs.models.families import read_architecture
from sweep.inputs.models.precision import Precision, count_weights
from sweep.inputs.models.quantization import (
    FORMATS,
    Quantization,
    abridged,
    read_quantization,
    uniform,
)

_SIZE_WORDS = ("expert", "size", "dim", "rank", "heads", "layers", "window")


class ModelSpec:
    """A checked config."""

    def __init__(self, keys: dict[str, Any], hub_id: str = "") -> None:
        config = Config(text_keys(keys))
        self.architecture: Architecture = read_architecture(config)
        table = config.table("quantization_config", "compression_config", "quantization")
        self.quantization = abridged(table)
        if table != self.quantization:
            config.keys["quantization_config"] = self.quantization
        self._expert_dtype = config.get("expert_dtype")
        self._published = Config(config.table("checkpoints"))
        self.asked = config.asked
        self.keys = {key: value for key, value in config.keys.items() if key in config.asked}
        self.hub_id = hub_id
        self.flaw = ""  # why a shape cannot exist; its sizes are then those of the model it amends
        self._copied_layers: Sequence[int] = ()
        self._precisions: dict[str, Precision] = {}
        self._quantizations: dict[str, Quantization] = {}

    def reshaped(self, keys: dict[str, Any], copied_layers: Sequence[int]) -> "ModelSpec":
        """The same family and checkpoint format with other sizes, which nobody has published. At
        another depth, each layer is quantised as the one that it copies."""
        other, config = copy(self), Config(keys, exact=True)
        other.keys, other.asked, other.hub_id, other._precisions = keys, config.asked, "", {}
        try:
            other.architecture, other._copied_layers = read_architecture(config), copied_layers
        except InputError as error:
            other.flaw = str(error).removesuffix(BY_HAND).strip()
        return other

    @property
    def family(self) -> str:
        """Its `model_type`, as the manual lists it."""
        return self.keys["model_type"]

    @property
    def label(self) -> str:
        """Such as `llama 70.6B`, which its other names, precisions and fine-tunes share."""
        return f"{self.family} {self.architecture.total_params / 1e9:.3g}B"

    @property
    def quantizer(self) -> str:
        """The method that its config names. ModelOpt's files name only an algorithm."""
        if "quant_algo" in self.quantization:
            return "modelopt"
        return str(self.quantization.get("quant_method", "")).lower()

    def describe(self) -> dict[str, Any]:
        """What `sweep.describe` returns."""
        return {"family": self.family, **self.architecture.describe()}

    def parameter_counts(self) -> dict[str, float]:
        """`total_params` and `active_params`, which a shape that cannot exist lacks."""
        shape = self.architecture
        counts = {"total_params": shape.total_params, "active_params": shape.active_params}
        return {name: math.nan if self.flaw else float(count) for name, count in counts.items()}

    def precision(self, dtype: str) -> Precision:
        """The checkpoint as it is, if `dtype` is auto or its own.

        Else it is the published checkpoint of that type if one is on record, or every layer in it.
        """
        if dtype not in self._precisions:
            self._precisions[dtype] = self._precision(dtype)
        return self._precisions[dtype]

    def _quantization(self, dtype: str) -> Quantization:
        """The checkpoint's for auto, and else that of another type."""
        if dtype not in self._quantizations:
            if dtype == "auto":
                with place("quantization_config"):
                    found = read_quantization(self.quantization, self._expert_dtype)
            else:
                published = Config(self._published.table(dtype))
                with place(f"checkpoints.{dtype}"):
                    table = published.table("quantization_config")
                    experts = published.get("expert_dtype")
                    found = read_quantization(table, experts) if table else uniform(dtype)
            self._quantizations[dtype] = found
        return self._quantizations[dtype]

    def _precision(self, dtype: str) -> Precision:
        try:
            stored = self._quantization("auto")
        except InputError:
            if dtype == "auto":
                raise
            stored = Quantization()
        compressed = any(layer.beside for layer in self.architecture.kinds)
        kv_dtype = "fp8" if compressed and stored.kv_dtype == "bf16" else stored.kv_dtype
        own = count_weights(self.architecture, stored, kv_dtype, self.hub_id, self._copied_layers)
        if dtype == "auto" and stored.rules and own.main.width >= 2:
            warn(
                f"The quantization_config of {self.hub_id or 'a model'} covers no weights, so all "
                "count as 16-bit. Check its module names, or set weight_dtype."
            )
        if dtype == "auto" or FORMATS[dtype].dtype == own.main.dtype:
            return own
        other = self._quantization(dtype)
        hub_id = self._published.table(dtype).get("hub_id") or ""
        counted = count_weights(self.architecture, other, kv_dtype, hub_id, self._copied_layers)
        return replace(counted, converted=True)

    def check_own_keys(self, own: dict[str, Any], inherited: dict[str, Any]) -> None:
        """Refuse a size in a `[models]` table that its family never reads."""
        depth = len(self.architecture.layers)
        if Config(own).count(*DEPTH, default=depth) != depth:
            raise InputError(
                f"num_hidden_layers: the model's pattern of layers has {depth}. Give a pattern of "
                "that length too, or set the depth with architecture, which continues it."
            )
        unread = [key for key in own if key not in self.asked and key not in inherited]
        for key in unread:
            nearest = difflib.get_close_matches(key, self.asked, 1, 0.8)
            if nearest or any(word in key for word in _SIZE_WORDS):
                hint = (
                    f'Did you mean "{nearest[0]}"?' if nearest else "Remove it, or set model_type."
                )
                raise InputError(f'the {self.family} family has no key named "{key}". {hint}')
        if unread:
            warn(f"These keys of a model do not affect its size or speed: {listing(unread)}.")


def without_synonyms(inherited: dict[str, Any], own: Collection[str]) -> dict[str, Any]:
    """Inherited keys, less those that the user gave under any of their names."""
    given = {name for names in SYNONYMS if any(name in own for name in names) for name in names}
    return {key: value for key, value in inherited.items() if key not in given}


def config_key(typed: str) -> str:
    """A key as a config spells it."""
    return "_".join(typed.split()).replace("-", "_").lower()


def text_keys(keys: object) -> dict[str, Any]:
    """The keys of the language model, which a multimodal config nests under `text_config`."""

    def spelled(table: object) -> dict[str, Any]:
        table = as_table(table, 'a config such as {"model_type": "llama", ...}')
        return {config_key(key): value for key, value in table.items()}

    outer = spelled(keys)
    return outer | spelled(outer.pop("text_config", None) or {})
