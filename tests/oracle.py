"""Two models' steps in plain float64 Python, without the product's code.

The first is Llama 3.1 70B in FP8 on an ideal GPU.
"""

LAYERS, HIDDEN, HEADS, KV_HEADS, HEAD, INNER, VOCABULARY = 80, 8192, 64, 8, 128, 28672, 128256
GPUS = {  # 16-bit FLOP/s, FP8 FLOP/s, bytes/s, bytes, link bytes/s
    "big": (1e15, 2e15, 4e12, 140e9, 450e9),
    "small": (3e14, 6e14, 1e12, 48e9, 30e9),
}
TABLES = {
    name: {
        "flops": {"bf16": half, "fp8": fp8},
        "memory_bandwidth": bandwidth,
        "memory_capacity": capacity,
        "link_bandwidth": link,
    }
    for name, (half, fp8, bandwidth, capacity, link) in GPUS.items()
}


def step(gpu, tp, sequences, new, context):
    """Seconds for `sequences` to process `new` tokens each, attending to `context` on average."""
    half, fp8, bandwidth, _, link = GPUS[gpu]
    tokens, query, key = sequences * new, HEADS * HEAD / tp, max(KV_HEADS / tp, 1) * HEAD

    def product(rows, inputs, outputs, rate=fp8, width=1):
        size = inputs * outputs * width + rows * (inputs + outputs) * 2
        return max(2 * rows * inputs * outputs / rate, size / bandwidth)

    keys_read = sequences * (new if new > 1 else context)
    attention_bytes = keys_read * 2 * key + tokens * 2 * query * 2
    elementwise = 2 * 2 * HIDDEN + 2 * (query + key) + 3 * INNER / tp + 2 * 3 * HIDDEN
    layer = (
        product(tokens, HIDDEN, query + 2 * key)
        + max(4 * tokens * context * query / half, attention_bytes / bandwidth)
        + product(tokens, query, HIDDEN)
        + product(tokens, HIDDEN, 2 * INNER / tp)
        + product(tokens, INNER / tp, HIDDEN)
        + tokens * elementwise * 2 / bandwidth
        + 2 * (2 * (tp - 1) / tp) * tokens * HIDDEN * 2 / link
    )
    return LAYERS * layer + product(sequences, HIDDEN, VOCABULARY / tp, half, 2)


def static(gpu, tp, batch, prompt, output):
    """TTFT, TPOT and throughput of one batch, or None if it does not fit."""
    key = max(KV_HEADS / tp, 1) * HEAD
    layer = HIDDEN * (2 * HEADS * HEAD / tp + 2 * key + 3 * INNER / tp) + 2 * HIDDEN * 2
    weights = LAYERS * layer + 2 * HIDDEN * VOCABULARY * 2 / tp + HIDDEN * 2
    if weights + batch * (prompt + output) * LAYERS * 2 * key > GPUS[gpu][3]:
        return None
    ttft = step(gpu, tp, batch, prompt, (prompt + 1) / 2)
    decode = [step(gpu, tp, batch, 1, prompt + n) for n in range(1, output)]
    return ttft, sum(decode) / len(decode), batch * output / (ttft + sum(decode))


def largest_batch(gpu, tp, prompt, output, ttft_limit, tpot_limit):
    """Count upward until a batch does not fit or misses a limit."""
    batch = 0
    while times := static(gpu, tp, batch + 1, prompt, output):
        if times[0] > ttft_limit or times[1] > tpot_limit:
            break
        batch += 1
    return batch


ENGINE = {"compute_efficiency": 0.6, "memory_efficiency": 0.8, "overlap_loss": 0.25}
ENGINE |= {"attention_compute": 0.7, "attention_memory": 0.9, "expert_compute": 0.85}
ENGINE |= {"expert_memory": 0.75, "expert_padding": 16}
ENGINE |= {"step_overhead": 1e-3, "sequence_overhead": 1e-5, "expert_layer_overhead": 2e-5}
ENGINE |= {"routing_traffic": 3}


def deepseek_decode(batch, context):
    """Seconds by operation for DeepSeek-V3 in 16 bits on one big GPU, under ENGINE."""
    half, _, bandwidth, *_ = GPUS["big"]

    def seconds(ops, size, compute=1, memory=1):
        times = ops / (half * 0.6 * compute), size / (bandwidth * 0.8 * memory)
        return max(times) + 0.25 * min(times)

    rows, read = 8 * batch, 256 * (1 - (1 - 8 / 256) ** batch)

    def experts(inputs, outputs):
        ops = 2 * (rows + min(8 * read + rows / 2, 16 * read)) * inputs * outputs
        size = 2 * (read * inputs * outputs + rows * (inputs + outputs))
        return 58 * seconds(ops, size, 0.85, 0.75)

    pairs = batch * context * 128
    attended = 2 * (batch * context * 576 + batch * 128 * (192 + 128))
    scores = 2 * (7168 * 256 + batch * (7168 + 256))
    return {
        "experts_up": experts(7168, 2 * 2048),
        "experts_down": experts(2048, 7168),
        "expert_sorting": 58 * seconds(0, 3 * rows * 7168 * 2),
        "router": 58 * seconds(2 * batch * 7168 * 256, scores),
        "decode_attention": 61 * seconds(2 * pairs * (576 + 512), attended, 0.7, 0.9),
        "engine_overhead": 1e-3 + batch * 1e-5 + 58 * 2e-5,
    }
