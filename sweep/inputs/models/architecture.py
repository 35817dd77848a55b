"""A model as a list of layers, and its parameter counts."""

import math
from collections import Counter, defaultdict
from dataclasses import dataclass
from typing import Any

from sweep.inputs.models.layers import UNLIMITED, AttentionLayer, Layer, RoutedExperts, StateLayer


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

    @property
    def attention(self) -> list[list[AttentionLayer]]:
        """The layers of each kind of attention, windowed ones last."""
        kinds = defaultdict(list)
        for layer in self.layers:
            for a in (layer.mixer, layer.beside):
                if isinstance(a, AttentionLayer):
                    sizes = a.span, a.compression, a.heads, a.kv_heads, a.cache
                    scored = a.indexer.span if a.indexer else UNLIMITED
                    kinds[a.is_windowed, a.kind, *sizes, scored].append(a)
        return [kinds[key] for key in sorted(kinds)]

    @property
    def kv_heads(self) -> float:
        """The fewest of any kind of attention; infinite without any."""
        return min((kind[0].kv_heads for kind in self.attention), default=math.inf)

    @property
    def states(self) -> list[StateLayer]:
        """The layers with a fixed state."""
        return [layer.mixer for layer in self.layers if isinstance(layer.mixer, StateLayer)]

    @property
    def experts(self) -> list[RoutedExperts]:
        """The routed experts of each layer that has them."""
        return [layer.experts for layer in self.layers if layer.experts]

    def describe(self) -> dict[str, Any]:
        """Parameter counts, the layer mix and the cache's size."""
        total = self.table_weights + self.small_weights + self.logit_weights * (not self.tied)
        total += self.host_weights
        for layer in self.layers:
            blocks = (layer.mixer, layer.beside, *layer.mlps, layer.experts)
            total += sum(sum(block.matrices.values()) for block in blocks if block)
        total += sum(self.hidden * experts.count for experts in self.experts)
        idle = sum(sum(e.matrices.values()) // e.count * (e.count - e.top_k) for e in self.experts)

        attention = [layer for kind in self.attention for layer in kind]
        full, local = ([a for a in attention if a.is_windowed == w] for w in (False, True))
        indexers: list[Any] = [a.indexer for a in full if a.indexer]
        mix = Counter(_label(layer) for layer in full + local)
        mix["linear_attention"] = len(self.states)
        mix["experts"] = len(self.experts)
        mix["dense_mlp"] = sum(bool(layer.mlps) and not layer.experts for layer in self.layers)
        return {
            "total_params": total,
            "active_params": total - idle - self.host_weights - self.ngram_weights,
            "layers": len(self.layers),
            "layer_mix": {name: count for name, count in mix.items() if count},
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
