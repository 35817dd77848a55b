"""A model as a list of layers, and its parameter counts."""

from collections import Counter
from dataclasses import dataclass
from typing import Any

from sweep.inputs.models.layers import AttentionLayer, Layer, RoutedExperts, StateLayer


@dataclass(frozen=True)
class Architecture:
    """The text model: no vision tower and no multi-token-prediction head."""

    layers: tuple[Layer, ...]
    hidden: int
    vocabulary: int
    context: int
    tied: bool
    gated: bool
    logit_weights: int
    table_weights: int
    small_weights: int

    def attention(self, local: bool) -> list[AttentionLayer]:
        """The windowed layers, or those that keep every token."""
        mixers = (layer.mixer for layer in self.layers)
        return [m for m in mixers if isinstance(m, AttentionLayer) and (m.kind != "full") == local]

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
        for layer in self.layers:
            blocks = (layer.mixer, *layer.mlps, layer.experts)
            total += sum(sum(block.matrices.values()) for block in blocks if block)
        total += sum(self.hidden * experts.count for experts in self.experts)
        idle = sum(sum(e.matrices.values()) // e.count * (e.count - e.top_k) for e in self.experts)

        full, local = self.attention(local=False), self.attention(local=True)
        mix = Counter(_label(layer) for layer in full + local)
        mix["linear_attention"] = len(self.states)
        mix["experts"] = len(self.experts)
        mix["dense_mlp"] = sum(bool(layer.mlps) and not layer.experts for layer in self.layers)
        return {
            "total_params": total,
            "active_params": total - idle,
            "layers": len(self.layers),
            "layer_mix": {name: count for name, count in mix.items() if count},
            "hidden_size": self.hidden,
            "max_context": self.context,
            "experts": self.experts[0].count if self.experts else 0,
            "experts_per_token": self.experts[0].top_k if self.experts else 0,
            "kv_elements_per_token": sum(
                a.cache + a.index_cache for a in full if not a.reuses_cache
            ),
            "windowed_kv_elements_per_token": sum(a.cache for a in local if not a.reuses_cache),
            "window": local[0].span if local else 0,
            "state_elements": sum(state.elements + state.convolution for state in self.states),
        }


def _label(layer: AttentionLayer) -> str:
    kind = "sparse" if layer.index_ops else "latent" if layer.latent else layer.kind
    return f"{kind}_attention"
