"""The GPUs of one replica: their effective rates, and how the model is laid over them."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from sweep.formulas.arithmetic import given, pick, smaller
from sweep.formulas.records import Attention, Engine, Gpu, Model, Point, Settings


class Pool(NamedTuple):
    """One replica's hardware, engine and layout, with the user's settings applied."""

    gpu: Gpu  # before the scales, which are kept apart so that slopes stay within float32
    engine: Engine
    settings: Settings

    @property
    def head_split(self) -> Array:
        """The GPUs that share one sequence's heads."""
        return jnp.where(self.settings.attention_dp > 0, 1.0, self.settings.tp)

    @property
    def ranks(self) -> Array:
        """The groups that the sequences are dealt out to."""
        return jnp.where(self.settings.attention_dp > 0, self.settings.tp, 1.0)

    @property
    def expert_groups(self) -> Array:
        """The groups that the experts are dealt out to."""
        return jnp.where(self.settings.expert_parallel > 0, self.settings.tp, 1.0)

    def kv_split(self, attention: Attention) -> Array:
        """A KV head is never split: past one head per GPU, the GPUs hold copies."""
        return smaller(self.head_split, attention.kv_heads)

    def op_time(self, flops: Array, relative: Array | float = 1.0) -> Array:
        """Seconds per operation, for a kernel `relative` times as efficient as a matrix product."""
        efficiency = self.engine.compute_efficiency * relative
        return 1 / flops / (self.settings.compute_scale * efficiency)

    def byte_time(self, relative: Array | float = 1.0) -> Array:
        """Seconds per byte of memory traffic."""
        efficiency = self.engine.memory_efficiency * relative
        return 1 / self.gpu.memory_bandwidth / (self.settings.bandwidth_scale * efficiency)


def decode_pool(point: Point) -> Pool:
    """The replica that decodes, and in all but disaggregated serving also prefills."""
    return _pool(_amend(point.gpu, point.settings), point.engine, point.settings)


def prefill_pool(point: Point) -> Pool:
    """A prefill replica of disaggregated serving."""
    settings = point.settings
    gpu = pick(point.same_gpu > 0, _amend(point.prefill_gpu, settings), point.prefill_gpu)
    tp = given(settings.prefill_tp, settings.tp)
    return _pool(gpu, point.prefill_engine, settings._replace(tp=tp))


def _amend(gpu: Gpu, settings: Settings) -> Gpu:
    names = ("memory_bandwidth", "memory_capacity", "link_bandwidth", "network_bandwidth")
    figures = {
        name: given(getattr(settings, name), getattr(gpu, name))
        for name in (*names, "price", "power")
    }
    flops = given(settings.peak_flops, gpu.weight_flops)
    half_flops = jnp.where(
        settings.peak_flops >= 0, flops * (gpu.half_flops / gpu.weight_flops), gpu.half_flops
    )
    return gpu._replace(weight_flops=flops, half_flops=half_flops, **figures)


def _pool(gpu: Gpu, engine: Engine, settings: Settings) -> Pool:
    shared = [name for name in Engine._fields if name in Settings._fields]
    constants = {name: given(getattr(settings, name), getattr(engine, name)) for name in shared}
    return Pool(gpu, engine._replace(**constants), settings)


def is_valid(model: Model, pool: Pool) -> Array:
    """Whether an engine would accept this layout."""
    split, settings = pool.head_split, pool.settings
    valid = (settings.pp <= model.layers) & (model.state.heads % split == 0)
    for attention in (model.full, model.local):
        whole_kv_heads = (attention.kv_heads % split == 0) | (split % attention.kv_heads == 0)
        valid &= (attention.layers == 0) | ((attention.heads % split == 0) & whole_kv_heads)
    whole_experts = (model.experts.layers > 0) & (model.experts.number % settings.tp == 0)
    return valid & ((settings.expert_parallel == 0) | whole_experts)
