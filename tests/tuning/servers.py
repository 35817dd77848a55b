"""Commands as they are read, and metrics whose right values are known."""

import sweep
from sweep.deploy.reading.deployment import read_deployment
from sweep.grids.grid import Grid

LLAMA = "meta-llama/Llama-3.3-70B-Instruct"
SMALL = "meta-llama/Llama-3.1-8B-Instruct"
LOAD = {"gpu": "h100-sxm", "input_tokens": 1000, "output_tokens": 300, "request_rate": 2}


def read(source, **asked):
    grid = Grid()
    grid.update(asked)
    return read_deployment(source, grid)


def settings(source, *names, **asked):
    parameters = read(source, **asked).parameters
    return tuple(parameters.get(name) for name in names)


def tune(server, **parameters):
    return sweep.tune(server, **LOAD | parameters)


def dump(requests, *, ttft=0.1, tpot=0.02, labels='engine="0",model_name="m"', time="", more=()):
    """vLLM's page after so many requests of 1,000 tokens in and 300 out, of which a tenth hit."""
    values = {
        "request_success_total": requests,
        "prompt_tokens_total": 1000 * requests,
        "generation_tokens_total": 300 * requests,
        "prefix_cache_queries_total": 1000 * requests,
        "prefix_cache_hits_total": 100 * requests,
        "time_to_first_token_seconds_sum": ttft * requests,
        "time_to_first_token_seconds_count": requests,
        "request_time_per_output_token_seconds_sum": tpot * requests,
        "request_time_per_output_token_seconds_count": requests,
    } | dict(more)
    stamp = time and f" {time * 1000}"
    return "".join(f"vllm:{name}{{{labels}}} {value}{stamp}\n" for name, value in values.items())


def saved(folder, *texts):
    paths = [folder / f"{number}.prom" for number in range(len(texts))]
    for path, text in zip(paths, texts, strict=True):
        path.write_text(text)
    return paths
