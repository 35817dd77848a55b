"""The GPUs of one replica: their effective rates, and how the model is laid over them."""

from collections.abc import Callable, Mapping
from typing import NamedTuple, TypeVar

import jax.numpy as jnp
from jax import Array

from sweep.formulas.arithmetic import given, is_set, pick, smaller
from sweep.formulas.records import (
    DISAGGREGATED,
    Attention,
    Engine,
    Gpu,
    Machine,
    Model,
    Point,
    Settings,
)

Value = TypeVar("Value")


class Layout(NamedTuple):
    """How a replica divides the model and its requests."""

    tp: Array
    pp: Array
    expert_parallel: Array
    attention_dp: Array
    context_parallel: Array
    expert_balancing: Array
    batch_overlap: Array

    @property
    def head_split(self) -> Array:
        """The GPUs that share one sequence's heads."""
        return jnp.where(self.attention_dp > 0, 1.0, self.tp)

    @property
    def ranks(self) -> Array:
        """The groups that the sequences are dealt out to."""
        return jnp.where(self.attention_dp > 0, self.tp, 1.0)

    @property
    def expert_groups(self) -> Array:
        """The groups that the experts are dealt out to."""
        return jnp.where(self.expert_parallel > 0, self.tp, 1.0)

    @property
    def exchanges(self) -> Array:
        """1 if tokens travel from their rank to their experts and back."""
        return self.expert_parallel * self.attention_dp

    @property
    def dense_split(self) -> Array:
        """The GPUs that share the dense layers, the shared experts and the embeddings."""
        return jnp.where(self.exchanges > 0, 1.0, self.tp)

    def kv_split(self, attention: Attention) -> Array:
        """A KV head's projection is never split: past one head per GPU, the GPUs hold copies."""
        return smaller(self.head_split, attention.kv_heads)

    def cache_split(self, attention: Attention) -> Array:
        """The GPUs that share one sequence's cache."""
        return jnp.where(self.context_parallel > 0, self.head_split, self.kv_split(attention))

    def context_split(self, attention: Attention) -> Array:
        """Those of them that hold the same KV head, and each a part of its tokens."""
        return self.cache_split(attention) / self.kv_split(attention)


class Scales(NamedTuple):
    """Factors on the hardware. They are kept apart from it, so that slopes stay within float32."""

    compute_scale: Array
    bandwidth_scale: Array
    capacity_scale: Array
    link_scale: Array
    overhead_scale: Array


class Pool(NamedTuple):
    """One replica's hardware, engine and layout, with the user's settings applied."""

    gpu: Gpu
    engine: Engine
    layout: Layout
    scales: Scales

    @property
    def memory_capacity(self) -> Array:
        """The bytes of one GPU."""
        return self.gpu.memory_capacity * self.scales.capacity_scale

    def op_time(self, flops: Array, relative: Array | float = 1.0) -> Array:
        """Seconds per operation, for a kernel `relative` times as efficient as a GEMM."""
        efficiency = self.engine.compute_efficiency * relative
        return 1 / flops / (self.scales.compute_scale * efficiency)

    def byte_time(self, relative: Array | float = 1.0) -> Array:
        """Seconds per byte of memory traffic."""
        efficiency = self.engine.memory_efficiency * relative
        return 1 / self.gpu.memory_bandwidth / (self.scales.bandwidth_scale * efficiency)


def decode_pool(point: Point) -> Pool:
    """The replica that decodes, and in all but disaggregated serving also prefills."""
    pool = _pool(point.decode, point.settings)
    if point.prefill is None:
        return pool
    only_decodes = point.settings.serving == DISAGGREGATED
    leaner = jnp.where(only_decodes, pool.engine.decode_pool_overhead, 1.0)
    scales = pool.scales._replace(overhead_scale=pool.scales.overhead_scale * leaner)
    slots = jnp.where(only_decodes, 1.0, pool.engine.state_slots)  # It keeps no prefixes.
    return pool._replace(scales=scales, engine=pool.engine._replace(state_slots=slots))


def prefill_pool(point: Point) -> Pool:
    """A prefill replica of disaggregated serving."""
    assert point.prefill is not None
    own = prefill_values(point.settings._asdict(), given)
    return _pool(point.prefill, point.settings._replace(**own))


def prefill_values(
    values: Mapping[str, Value], or_else: Callable[[Value, Value], Value]
) -> dict[str, Value]:
    """The prefill pool's `tp` and so on: `prefill_tp` where it is set, `or_else` the `tp`."""
    return {
        name: or_else(values[f"prefill_{name}"], values[name])
        for name in values
        if f"prefill_{name}" in values
    }


def _pool(machine: Machine, settings: Settings) -> Pool:
    layout = Layout(*(getattr(settings, name) for name in Layout._fields))
    scales = Scales(*(getattr(settings, name) for name in Scales._fields))
    gpu = pick(machine.amended > 0, _amend(machine.gpu, settings), machine.gpu)
    overridden = [name for name in Engine._fields if name in Settings._fields]
    engine = machine.engine._replace(
        **{n: given(getattr(settings, n), getattr(machine.engine, n)) for n in overridden}
    )
    sharing = jnp.where(engine.shares_budget > 0, layout.ranks, 1.0)
    own_fraction = is_set(settings.memory_utilization)
    engine = engine._replace(
        dequantize_time=engine.dequantize_time * (machine.gpu.half_flops / gpu.half_flops),
        max_batched_tokens=jnp.ceil(engine.max_batched_tokens / sharing),
        margin=jnp.where(own_fraction, 0.0, engine.margin),
        token_margin=jnp.where(own_fraction, 0.0, engine.token_margin),
        free_share=jnp.where(own_fraction, 1.0, engine.free_share),
    )
    stretch = 1 + engine.pipeline_bubble * jnp.log2(layout.pp)
    scales = scales._replace(
        compute_scale=scales.compute_scale / stretch,
        bandwidth_scale=scales.bandwidth_scale / stretch,
        overhead_scale=scales.overhead_scale * stretch,
    )
    return Pool(gpu, engine, layout, scales)


def _amend(gpu: Gpu, settings: Settings) -> Gpu:
    overridden = [name for name in Gpu._fields if name in Settings._fields]
    figures = {name: given(getattr(settings, name), getattr(gpu, name)) for name in overridden}
    flops = given(settings.peak_flops, gpu.weight_flops)
    half_flops = jnp.where(
        is_set(settings.peak_flops), flops * (gpu.half_flops / gpu.weight_flops), gpu.half_flops
    )
    return gpu._replace(weight_flops=flops, half_flops=half_flops, **figures)


def is_valid(model: Model, pool: Pool) -> Array:
    """Whether an engine would accept this layout."""
    layout, split = pool.layout, pool.layout.head_split
    valid = layout.pp <= model.layers
    for attention in model.attention:
        whole_kv_heads = (attention.kv_heads % split == 0) | (split % attention.kv_heads == 0)
        valid &= (attention.layers == 0) | ((attention.heads % split == 0) & whole_kv_heads)
    if model.state:
        valid &= model.state.heads % split == 0
    experts = model.experts.number if model.experts else jnp.zeros(())
    valid &= (layout.expert_parallel == 0) | (layout.tp <= experts)
    valid &= (layout.attention_dp == 0) | (experts > 0) | (pool.engine.splits_dense > 0)
    for weights in [block.weights for block in (model.mlp, model.experts) if block]:
        # A block of scales cannot be cut.
        whole = (weights.blocks % layout.tp == 0) | (pool.engine.padded_weights > 0)
        valid &= (layout.expert_parallel > 0) | whole
    return valid
