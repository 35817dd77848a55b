"""Measure the speed and memory targets, each as a ratio within this run.

Usage: scripts/benchmark [SECTION ...], from rival, experts, order, variables, bars, search,
poisson, cache, simulation, shapes, pareto, command, start, plan, tune and scale.
docs/performance.md has the method.
"""

import itertools
import json
import os
import shlex
import subprocess
import sys
import tempfile
import time
import warnings
from collections.abc import Callable, Sequence
from functools import partial
from importlib.metadata import version
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

import sweep
from sweep.evidence.error_bars import ERRORS
from sweep.execution.stream import stream
from sweep.results.reader import load_grid
from sweep.results.run import blocks_for

ROOT = Path(__file__).parent.parent
SYSTEM = {"model": "llama-3.1-70b", "gpu": "h100-sxm", "weight_dtype": "fp8", "kv_dtype": "fp8"}
AXES: dict[str, Any] = {
    "tp": [1, 2, 4, 8],
    "batch_size": {"start": 1, "stop": 256},
    "input_tokens": {"start": 128, "stop": 4088, "step": 40},
    "output_tokens": {"start": 16, "stop": 1996, "step": 20},
}
GRID, POINTS = SYSTEM | AXES, 4 * 256 * 100 * 100
THREE = {"outputs": ["ttft", "tpot", "throughput"]}


class Seconds(NamedTuple):
    """Of all threads' CPU time, and on the clock."""

    cpu: float
    wall: float


def best_of(*jobs: Callable[[], object], rounds: int = 7) -> list[Seconds]:
    """Each job's least times. Jobs take turns, so that a slow spell hits them alike."""
    times = np.zeros((rounds + 1, len(jobs), 2))
    for round_, (position, job) in itertools.product(range(rounds + 1), enumerate(jobs)):
        start = time.process_time(), time.perf_counter()
        result = job()
        times[round_, position] = time.process_time() - start[0], time.perf_counter() - start[1]
        del result
    return [Seconds(*least) for least in times[1:].min(axis=0)]


def report(name: str, ratio: float, target: float, detail: str, at_least: bool = False) -> None:
    """Print one figure beside its target."""
    met = ratio >= target if at_least else ratio <= target
    figure, bound = f"{ratio:,.0f}x" if at_least else f"{ratio:.2f}", ">=" if at_least else "<="
    print(
        f"{name:<46}{figure:>9}  {bound} {target:<7,} {'met' if met else 'MISSED':<7}{detail}",
        flush=True,
    )


def per_point(seconds: float) -> str:
    """Nanoseconds for each point."""
    return f"{seconds / POINTS * 1e9:.1f} ns"


def rival() -> None:
    """Points per CPU-second against aiconfigurator."""
    command = [sys.argv[1], str(ROOT / "scripts/benchmark_rival.py")]
    theirs = json.loads(
        subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout.splitlines()[-1]
    )
    for serving, target in (("static", 4500), ("continuous", 25000)):
        (ours,) = best_of(partial(sweep.run, GRID | THREE, serving=serving), rounds=15)
        rate = POINTS / ours.cpu
        detail = f"{rate / 1e6:.0f} million against {theirs[serving]:,.0f} points per CPU-second"
        report(
            f"Against aiconfigurator, {serving}",
            rate / theirs[serving],
            target,
            detail,
            at_least=True,
        )


def expert_ratio() -> str:
    """JAX's version, and the cost of an MoE model over Llama's."""
    other = GRID | THREE | {"model": "qwen3-30b-a3b"}
    dense, mixture = best_of(partial(sweep.run, GRID | THREE), partial(sweep.run, other))
    return f"{version('jax')} {mixture.cpu / dense.cpu} {mixture.cpu}"


def experts() -> None:
    """Under this Python, and under the newest."""
    code = f"import runpy; print(runpy.run_path({__file__!r})['expert_ratio']())"
    newest = subprocess.run(
        [sys.argv[2], "-c", code], check=True, stdout=subprocess.PIPE, text=True
    )
    for jax, ratio, seconds in (expert_ratio().split(), newest.stdout.split()):
        name = f"An MoE model against Llama, JAX {jax}"
        report(name, float(ratio), 1.7, f"{per_point(float(seconds))} a point")


def order() -> None:
    """All 24 orders of the axes."""
    grids = [
        SYSTEM | THREE | {name: AXES[name] for name in names}
        for names in itertools.permutations(AXES)
    ]
    walls = [
        seconds.wall for seconds in best_of(*(partial(sweep.run, grid) for grid in grids), rounds=3)
    ]
    report(
        "Worst order of the axes, against the best",
        max(walls) / min(walls),
        2,
        f"{per_point(max(walls))} a point",
    )


def variables() -> None:
    """Every default variable against filling memory, and sensitivities on top."""
    types = [variable.dtype for variable in sweep.run(GRID).data_vars.values()]
    fill, plain, slopes = best_of(
        lambda: [np.full(POINTS, 1, dtype) for dtype in types],
        partial(sweep.run, GRID),
        partial(sweep.run, GRID, sensitivities=True),
    )
    report(
        "All variables, against NumPy filling them",
        plain.wall / fill.wall,
        6,
        f"{per_point(plain.wall)} against {per_point(fill.wall)}",
    )
    report(
        "With sensitivities, against without",
        slopes.wall / plain.wall,
        4,
        f"{per_point(slopes.wall)} a point",
    )


def bars() -> None:
    """Error bars on top of a prediction, on a tenth of the grid and on a list."""
    grid = GRID | {"batch_size": {"start": 1, "stop": 26}}
    default = list(sweep.run(grid).data_vars)
    limits = {"ttft_limit": 2, "tpot_limit": 0.05, "arrivals": "poisson", "percentile": 99}
    listed = GRID | limits | {"batch_size": "max", "output_tokens": [100, 400]}
    cases: dict[str, Any] = {
        "the default variables": (grid, default, ERRORS),
        "TTFT, TPOT and throughput alone": (grid, THREE["outputs"], ERRORS),
        "TPOT alone": (grid, ["tpot"], ["tpot_error"]),
        '800 points at "max" and p99': (listed, THREE["outputs"], ERRORS),
    }
    for name, (points, outputs, errors) in cases.items():
        plain, with_bars = best_of(
            partial(sweep.run, points, outputs=outputs),
            partial(sweep.run, points, outputs=[*outputs, *errors]),
        )
        detail = f"{with_bars.wall:.3f} s against {plain.wall:.3f} s"
        report(f"With error bars, against {name}", with_bars.wall / plain.wall, 10, detail)


def search() -> None:
    """16 x 16 SLOs take the place of the 256 batches."""
    limits = {"ttft_limit": np.geomspace(0.2, 5, 16), "tpot_limit": np.geomspace(0.015, 0.2, 16)}
    fixed, most = best_of(
        partial(sweep.run, GRID | THREE),
        partial(sweep.run, GRID | THREE | limits, batch_size="max"),
    )
    detail = f"{per_point(most.wall)} against {per_point(fixed.wall)}"
    detail += f"; {most.cpu / fixed.cpu:.2f} in CPU time"
    report('"max" under both SLOs, against a fixed batch', most.wall / fixed.wall, 5, detail)


def poisson() -> None:
    """A percentile under random arrivals, with equal lengths and with varying ones."""
    lengths = {
        name: AXES[name] | {"step": AXES[name]["step"] * 4}
        for name in ("input_tokens", "output_tokens")
    }
    limits = {"ttft_limit": np.geomspace(0.2, 5, 8), "tpot_limit": np.geomspace(0.015, 0.2, 16)}
    grid = (
        GRID
        | THREE
        | lengths
        | limits
        | {"batch_size": "max", "arrivals": "poisson", "percentile": 99}
    )
    count = load_grid(grid, {}).points
    fixed, equal, varying = best_of(
        partial(sweep.run, GRID | THREE),
        partial(sweep.run, grid),
        partial(sweep.run, grid, input_cv=1, output_cv=1),
        rounds=3,
    )
    ratio, detail = (
        equal.cpu / count / (fixed.cpu / POINTS),
        f"{equal.cpu / count * 1e9:,.0f} ns a point",
    )
    report('Poisson "max" at p99, against a fixed batch', ratio, 200, detail)
    detail = f"{varying.cpu / count * 1e9:,.0f} ns a point"
    report("Varying lengths, against equal ones", varying.cpu / equal.cpu, 20, detail)
    ratio = varying.cpu / count / (fixed.cpu / POINTS)
    report("Varying lengths, against a fixed batch", ratio, 200, f"{per_point(fixed.cpu)} fixed")


def cache() -> None:
    """Hits that follow from the cache's size against given ones, and a long trace of sessions."""
    grid = GRID | THREE | {"think_time": 60}
    limits = {"ttft_limit": np.geomspace(0.2, 5, 4), "tpot_limit": np.geomspace(0.015, 0.2, 4)}
    most = limits | {"batch_size": "max"}
    loads: dict[str, dict[str, Any]] = {
        "a fixed batch": {},
        "given users": {"batch_size": "max", "users": list(range(50, 850, 50)), "replicas": 2},
        '"max"': most,
        'Poisson "max"': most | {"arrivals": "poisson", "output_tokens": [100, 200, 400, 800]},
    }
    for name, load in loads.items():
        given, modelled = best_of(
            partial(sweep.run, grid | load, prefix_hit_rate=0.9),
            partial(sweep.run, grid | load, prefix_reuse=0.9, host_cache="200 GB"),
            rounds=3,
        )
        detail = f"{modelled.cpu:.2f} s against {given.cpu:.2f} s"
        report(f"A cache model against none, {name}", modelled.cpu / given.cpu, 3, detail)

    with tempfile.TemporaryDirectory() as folder:
        write_sessions(path := Path(folder, "sessions.jsonl"))
        code = f"import sweep; sweep.run({SYSTEM!r}, tp=4, users=300, trace={str(path)!r})"
        seconds, peak = process([sys.executable, "-c", code], 1)
    report("Peak GB, a trace of a million requests", peak, 2, f"{seconds:.0f} s")


def write_sessions(path: Path) -> None:
    """50,000 sessions of 20 turns, a thousand at a time. Each turn adds 10 blocks of 512 tokens."""
    with path.open("w") as file:
        for number in range(1_000_000):
            session, turn = number // 20_000 * 1000 + number % 1000, number // 1000 % 20
            ids = list(range(session * 200, session * 200 + 10 * (turn + 1)))
            lengths = {"input_length": 512 * len(ids), "output_length": 300}
            row = {"timestamp": 100 * number, "session_id": session, "hash_ids": ids}
            print(json.dumps(row | lengths), file=file)


def simulation() -> None:
    """Chat with varying lengths, at two thirds of what one replica can carry."""
    point = SYSTEM | {
        "tp": 4,
        "input_tokens": 1000,
        "output_tokens": 300,
        "input_cv": 1,
        "output_cv": 1,
    }
    rate = sweep.run(point).request_throughput.item() * 2 / 3
    (seconds,) = best_of(partial(sweep.simulate, point, request_rate=rate), rounds=3)
    detail = f"{20000 / seconds.cpu:,.0f} requests per CPU-second"
    report("CPU-seconds to simulate 20,000 requests", seconds.cpu, 1, detail)
    many = partial(sweep.simulate, point, request_rate=rate, requests=2_000_000)
    report("The same for 2 million", best_of(many, rounds=1)[0].cpu, 25, "")


def shapes() -> None:
    """Ten thousand shapes of a model on two GPUs, from the grid to the dataset."""
    sizes = {
        "num_hidden_layers": {"start": 24, "stop": 96, "step": 3},
        "hidden_size": {"start": 1024, "stop": 20480, "step": 1024},
    }
    point = {"gpu": ["h200-sxm", "b200"], "tp": 8, "input_tokens": 1024, "output_tokens": 256}
    for model, key in (
        ("llama-3.1-70b", "intermediate_size"),
        ("qwen3-30b-a3b", "moe_intermediate_size"),
        ("deepseek-r1", "moe_intermediate_size"),
    ):
        architecture = sizes | {key: sizes["hidden_size"]}
        job = partial(sweep.run, point, model=model, architecture=architecture)
        report(f"CPU-seconds for 10,000 shapes, {model}", best_of(job, rounds=2)[0].cpu, 5, "")


class Command(NamedTuple):
    """A command line, and the most CPU time that it should take over that of the imports."""

    name: str
    line: str
    target: float
    empty_cache: bool = False  # before every run


def report_commands(*commands: Command, rounds: int) -> None:
    """Each against the imports."""
    imports, *least = cpu_seconds(commands, rounds)
    for each, seconds in zip(commands, least, strict=True):
        report(each.name, seconds / imports, each.target, "times the imports")


def cpu_seconds(commands: Sequence[Command], rounds: int) -> np.ndarray:
    """Of the imports and of each command. They take turns, and the least time of each counts."""
    lines = [
        (["-c", "import jax, xarray"], False),
        *((["-m", "sweep", *shlex.split(each.line)], each.empty_cache) for each in commands),
    ]
    times = np.zeros((rounds + 1, len(lines)))
    with tempfile.TemporaryDirectory() as folder:
        for round_, (position, (words, empty_cache)) in itertools.product(
            range(rounds + 1), enumerate(lines)
        ):
            cache = {
                "JAX_COMPILATION_CACHE_DIR": "",
                "XDG_CACHE_HOME": f"{folder}/{position}-{round_ if empty_cache else 0}",
            }
            before = os.times()
            done = subprocess.run(
                [sys.executable, *words], cwd=folder, env=os.environ | cache, capture_output=True
            )
            assert done.returncode == (2 if "h100-smx" in words else 0), done.stderr
            times[round_, position] = sum(os.times()[2:4]) - sum(before[2:4])
    return times[1:].min(axis=0)


def start() -> None:
    """Small commands, which are all start-up."""
    small = "run --model qwen3-32b --gpu h100-sxm,b200 --tp 1,2,4 --input-tokens 2k"
    small += " --output-tokens 256 --tpot-limit 30ms"
    more = " --request-rate 50 --percentile 99 --ttft-limit 1s --sensitivities true"
    report_commands(
        Command("A first small run", small, 2.5, empty_cache=True),
        Command("The same run again", small, 1.5),
        Command("A first run with a percentile and slopes", small + more, 6, empty_cache=True),
        Command("A mistyped GPU, refused", small.replace("sxm,b200", "smx"), 0.6, empty_cache=True),
        rounds=5,
    )


def plan() -> None:
    """Plans over all GPUs: the first on a machine, and repeated ones."""
    plain = "plan --model deepseek-r1"
    rated = f"{plain} --request-rate 40 --ttft-limit 4s --tpot-limit 25ms --percentile"
    report_commands(
        Command("A first plan, Qwen3-32B", "plan --model qwen3-32b", 3, empty_cache=True),
        Command("A first plan for a rate at p99, DeepSeek-R1", f"{rated} 99", 8, empty_cache=True),
        Command("A repeated plan", plain, 6),
        Command("A repeated plan for a rate", f"{rated} 90", 6),
        Command(
            "A repeated plan for a trace", f"{rated} 90 --trace {ROOT}/grids/chat-trace.csv", 6
        ),
        rounds=2,
    )


def tune() -> None:
    """A repeated `tune` with metrics, against a repeated `plan` of that model for that rate."""
    metrics = f"--metrics {ROOT}/grids/before.prom --metrics {ROOT}/grids/after.prom --interval 900"
    for model, layout in [
        ("meta-llama/Llama-3.3-70B-Instruct", "-tp 4 --max-num-seqs 64' --gpu h100-sxm"),
        ("deepseek-ai/DeepSeek-R1", "-tp 8' --gpu b200 --replicas 2"),
    ]:
        lines = (
            f"plan --model {model} --request-rate 3",
            f"tune 'vllm serve {model} {layout} {metrics}",
        )
        _, planned, tuned = cpu_seconds([Command("", line, 1) for line in lines], rounds=3)
        detail = f"{tuned:.2f} s against {planned:.2f} s"
        report(f"tune against plan, {model.partition('/')[2]}", tuned / planned, 1, detail)


def pareto() -> None:
    """A billion points with a front for each of 64 pairs of lengths."""
    lengths = {"start": 128, "stop": 4096, "num": 8, "scale": "log"}
    grid = GRID | {"gpu": "all", "batch_size": {"start": 1, "stop": 1024}, "input_tokens": lengths}
    grid |= {"output_tokens": lengths, "weight_dtype": ["bf16", "fp8", "int4"], "pp": [1, 2, 4]}
    grid |= {
        "kv_dtype": ["bf16", "fp8"],
        "engine": ["vllm", "trtllm"],
        "draft_tokens": [0, 1, 2, 3],
    }
    checked = load_grid(grid, {})
    plan = blocks_for(checked, ("cost_per_million_tokens", "tpot", "status"))

    sizes: list[int] = []

    def objectives() -> None:
        for _ in stream(plan, range(len(plan.boxes))):
            pass

    with warnings.catch_warnings(action="ignore", category=UserWarning):  # Some GPUs have no price.
        alone, front = best_of(objectives, lambda: sizes.append(len(sweep.pareto(grid))), rounds=2)
    detail = f"{checked.points:,} points in {front.wall:.1f} s against {alone.wall:.1f} s"
    detail += f"; {sizes[0]:,} on the fronts"
    report("Streaming Pareto, against its objectives alone", front.wall / alone.wall, 2, detail)


def process(arguments: list[str], rounds: int) -> tuple[float, float]:
    """A program's least wall time and median peak memory in GB, after a first run."""
    walls, peaks = [], []
    for _ in range(rounds + 1):
        start = time.perf_counter()
        # A fresh launcher, since a child's peak starts from the size of its parent.
        measured = subprocess.run(
            [sys.executable, "-S", "-c", _LAUNCHER, *arguments], check=True, stdout=subprocess.PIPE
        )
        walls.append(time.perf_counter() - start)
        peaks.append(float(measured.stdout) * (1 if sys.platform == "darwin" else 1024) / 1e9)
    return min(walls[1:]), float(np.median(peaks[1:]))


_LAUNCHER = """
import resource, subprocess, sys
subprocess.run(sys.argv[1:], check=True, stdout=subprocess.DEVNULL)
print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)
"""


def scale() -> None:
    """Whole processes that stream every default variable to a file."""
    small = {
        name: [0.5, 0.7, 0.9]
        for name in ("compute_scale", "bandwidth_scale", "capacity_scale", "link_scale", "price")
    }
    small |= {
        name: [0.8, 0.9]
        for name in (
            "compute_efficiency",
            "memory_efficiency",
            "memory_utilization",
            "prefix_hit_rate",
            "acceptance_rate",
        )
    }
    small |= {
        name: [2, 4]
        for name in ("tp", "pp", "draft_tokens", "batch_size", "ttft_limit", "tpot_limit")
    }
    small |= {
        name: [512, 1024, 2048, 4096]
        for name in ("input_tokens", "output_tokens", "max_batched_tokens", "power")
    }
    huge = {
        "batch_size": 8,
        "input_tokens": 1024,
        "output_tokens": 256,
        "compute_scale": {"start": 0.5, "stop": 2, "num": 10**7},
    }
    grids = [
        GRID,
        GRID | {"compute_scale": {"start": 0.5, "stop": 2, "num": 10}},
        GRID | huge,
        SYSTEM | small,
    ]
    with tempfile.TemporaryDirectory() as folder:
        code = "import os, sweep; sweep.run({!r}, out={path!r}); os.remove({path!r})"
        runs = [
            process(
                [sys.executable, "-c", code.format(grid, path=os.path.join(folder, "result.nc"))], 3
            )
            for grid in grids
        ]
    (time_1, memory_1), (time_10, memory_10) = runs[:2]
    report(
        "Ten times the points: time",
        time_10 / time_1,
        11,
        f"{time_10:.1f} s against {time_1:.1f} s",
    )
    report(
        "Ten times the points: memory",
        memory_10 / memory_1,
        1.15,
        f"{memory_10:.2f} GB against {memory_1:.2f} GB",
    )
    report("Peak GB, one axis of ten million values", runs[2][1], 1.5, f"{runs[2][0]:.1f} s")
    report("Peak GB, twenty small axes", runs[3][1], 1.5, f"{runs[3][0]:.1f} s")


def command() -> None:
    """The README's first command, repeated."""
    with tempfile.TemporaryDirectory() as folder:
        imports, _ = process([sys.executable, "-c", "import jax, xarray"], 5)
        run, _ = process(
            [
                sys.executable,
                "-m",
                "sweep",
                "run",
                str(ROOT / "grids/llama-70b.toml"),
                "-o",
                f"{folder}/result.nc",
            ],
            5,
        )
    report(
        "A million-point command, against the imports",
        run / imports,
        3,
        f"{run:.2f} s against {imports:.2f} s",
    )


if __name__ == "__main__":
    # `scale` comes last, since the disk stays busy with its gigabytes for a while.
    jobs = (
        rival,
        experts,
        order,
        variables,
        bars,
        search,
        poisson,
        cache,
        simulation,
        shapes,
        pareto,
        command,
        start,
        plan,
        tune,
        scale,
    )
    sections = {job.__name__: job for job in jobs}
    if set(sys.argv[3:]) - set(sections):
        sys.exit(__doc__)
    for name in sys.argv[3:] or sections:
        sections[name]()
