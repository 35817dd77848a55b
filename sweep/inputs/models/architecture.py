"""A model as a list of layers, and its parameter counts."""

import math
from collections import Counter, defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any, TypeVar

from sweep.inputs.models.layers import UNLIMITED, AttentionLayer, Layer, RoutedExperts, StateLayer

Block = TypeVar("Block")


@dataclass(frozen=True)
class Architecture:
    """The text model. Its counts leave out the vision tower and the MTP head."""

    layers: tuple[Layer, ...]
    hidden: int
    vocabulary: int
    context: int
    tied: bool
    gated: bool
    logit_weights: int
    table_weights: int
    small_weights: int
    host_weights: int  # tables that stay in the host's memory
    ngram_weights: int  # those of `table_weights` that do not count as active
    vision_weights: int
    streams: int  # parallel residual streams
    draft_layers: int  # of its own MTP head
    drafts_at_once: bool  # that head gives all its drafts in one pass, as DSpark's does

    @cached_property
    def kinds(self) -> Counter[Layer]:
        """How many layers there are of each kind."""
        return Counter(self.layers)

    def _each(self, block_of: Callable[[Layer], Any], kind: type[Block]) -> list[Block]:
        """Some block, once for each layer in which it is of this kind."""
        found: list[Block] = []
        for layer, count in self.kinds.items():
            if isinstance(block := block_of(layer), kind):
                found += [block] * count
        return found

    @cached_property
    def attention(self) -> list[list[AttentionLayer]]:
        """The layers of each kind of attention, windowed ones last."""
        kinds: dict[tuple[Any, ...], list[AttentionLayer]] = defaultdict(list)
        for layer, count in self.kinds.items():
            for a in (layer.mixer, layer.beside):
                if isinstance(a, AttentionLayer):
                    sizes = a.span, a.compression, a.heads, a.kv_heads, a.cache
                    scored = a.indexer.span if a.indexer else UNLIMITED
                    kinds[a.is_windowed, a.kind, *sizes, scored] += [a] * count
        return [kinds[key] for key in sorted(kinds)]

    @property
    def kv_heads(self) -> float:
        """The fewest of any kind of attention; infinite without any."""
        return min((kind[0].kv_heads for kind in self.attention), default=math.inf)

    @property
    def states(self) -> list[StateLayer]:
        """The layers with a fixed state."""
        return self._each(lambda layer: layer.mixer, StateLayer)

    @property
    def experts(self) -> list[RoutedExperts]:
        """The routed experts of each layer that has them."""
        return self._each(lambda layer: layer.experts, RoutedExperts)

    @cached_property
    def total_params(self) -> int:
        """All its weights."""
        total = self.table_weights + self.small_weights + self.host_weights
        total += self.logit_weights * (not self.tied)
        for layer, count in self.kinds.items():
            router = self.hidden * layer.experts.count if layer.experts else 0
            total += count * (router + sum(sum(block.matrices.values()) for block in layer.blocks))
        return total

    @property
    def active_params(self) -> int:
        """Those that one token uses."""
        idle = self.host_weights + self.ngram_weights
        for layer, count in self.kinds.items():
            if experts := layer.experts:
                of_one = sum(experts.matrices.values()) // experts.count
                idle += count * of_one * (experts.count - experts.top_k)
        return self.total_params - idle

    @property
    def layer_mix(self) -> dict[str, int]:
        """How many layers have each kind of block."""
        mix: Counter[str] = Counter()
        for layers in self.attention:
            mix[_label(layers[0])] += len(layers)
        mix["linear_attention"] = len(self.states)
        mix["experts"] = len(self.experts)
        mix["dense_mlp"] = sum(n for k, n in self.kinds.items() if k.mlps and not k.experts)
        return {name: count for name, count in mix.items() if count}

    def describe(self) -> dict[str, Any]:
        """Parameter counts, the layer mix and the cache's size."""
        attention = [layer for kind in self.attention for layer in kind]
        full, local = ([a for a in attention if a.is_windowed == w] for w in (False, True))
        indexers: list[Any] = [a.indexer for a in full if a.indexer]
        return {
            "total_params": self.total_params,
            "active_params": self.active_params,
            "layers": len(self.layers),
            "layer_mix": self.layer_mix,
            "hidden_size": self.hidden,
            "max_context": self.context,
            "experts": self.experts[0].count if self.experts else 0,
            "experts_per_token": self.experts[0].top_k if self.experts else 0,
            "kv_elements_per_token": round(
                sum(a.cache / a.compression for a in [*full, *indexers] if not a.reuses_cache)
            ),
            "windowed_kv_elements_per_token": sum(a.cache for a in local if not a.reuses_cache),
            "window": local[0].span if local else 0,
            "state_elements": sum(state.elements + state.convolution for state in self.states),
            "indexer_layers": len(indexers),
            "mtp_layers": self.draft_layers,
            "vision_params": self.vision_weights,
        }


def _label(layer: AttentionLayer) -> str:
    kind = "latent" if layer.latent and layer.kind == "full" else layer.kind
    return f"{kind}_attention"
