"""Llama 3.1 70B in FP8 on an ideal GPU, in plain float64 Python and without the product's code."""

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
