"""Reading a server from commands, scripts and manifests."""

import re
import subprocess
from pathlib import Path

import pytest

import sweep
from sweep import InputError
from sweep.deploy.reading.command import command_in
from tests.deploy import launched
from tests.tuning.servers import LLAMA, LOAD, SMALL, read, settings, tune

KEY = "s3cr3t-Value"


@pytest.mark.parametrize(
    ("name", "asked", "expected", "unmodelled"),
    [
        (
            "commands/sglang-dsv4-gb300.txt",
            {"model": "deepseek-v4-pro"},
            {"engine": "sglang", "tp": 4, "max_batched_tokens": 8192, "max_batch_size": 128}
            | {"memory_utilization": 0.9},
            "--swa-full-tokens-ratio",
        ),
        (
            "commands/sglang-glm-5.txt",
            {},
            {"model": "glm-5", "weight_dtype": "fp8", "tp": 8, "draft_tokens": 3}
            | {"memory_utilization": 0.85, "max_batch_size": 48},
            "",
        ),
        (
            "commands/vllm-deepseek-v4-flash.txt",
            {},
            {"model": "deepseek-v4-flash", "tp": 1, "kv_dtype": "fp8", "draft_tokens": 3}
            | {"memory_utilization": 0.92},
            "--max-cudagraph-capture-size",
        ),
        (
            "commands/vllm-kimi-k2.5-gb300.txt",
            {"model": "kimi-k2.5"},
            {"tp": 4, "max_batch_size": 128, "kv_dtype": "fp8", "memory_utilization": 0.9},
            "--stream-interval",
        ),
        (
            "commands/vllm-qwen3.8-27b.txt",
            {"model": "qwen3-32b"},
            {"tp": 1, "max_context": 262144, "kv_dtype": "fp8"},
            "",
        ),
        (
            "manifests/inference-perf-vllm-deployment.yaml",
            {},
            {"model": SMALL, "max_context": 512, "max_batch_size": 128, "prefix_hit_rate": 0}
            | {"memory_utilization": 0.9, "replicas": 1},
            "not chunked",
        ),
        (
            "manifests/lws-vllm-multinode.yaml",
            {},
            {"model": "meta-llama/Llama-3.1-405B-Instruct", "tp": 8, "pp": 2, "replicas": 2},
            "",
        ),
    ],
)
def test_real_servers(reference, name, asked, expected, unmodelled):
    found = read(reference / "servers" / name, **asked)
    assert {key: found.parameters[key] for key in expected} == expected
    assert unmodelled in " ".join(found.notes) if unmodelled else not found.notes


@pytest.mark.parametrize(
    "command",
    [
        f"vllm serve {LLAMA} -tp 4 --max-num-seqs 64",
        f"vllm serve --max_num_seqs=64 --trust-remote-code {LLAMA} --tensor-parallel 4",
        f"vllm\u00a0serve {LLAMA} \\\r\n  -tp 2 -tp 4 \\\r\n  --max-num-seqs '64'",
        f"A=1 nohup /opt/bin/vllm serve {LLAMA} -tp 4 > log --max-num-seqs 64 2>&1 &",
        f"docker run --gpus all vllm/vllm-openai:v0.11.0 --model {LLAMA} -tp 4 --max-num-seqs 64",
        f"docker run x/y bash -lc 'cd /; vllm serve {LLAMA} -tp 4 --max-num-seqs 64 | tee log'",
        f"python -m sglang.launch_server --model {LLAMA} --tp 4 --max-running-requests 64",
        f"trtllm-serve serve {LLAMA} --tp_size 4 --max_batch_size 64",
        f"M={LLAMA}\nexport T=4\necho vllm serve\nvllm serve $M -tp $T --max-num-seqs ${{N:-64}}",
        f'A=(-tp 4 # GPUs\n)\nA+=(--max-num-seqs 64)\nf() {{ vllm serve {LLAMA} "${{A[@]}}"; }}',
        f'A="-tp 4"\nA="$A --max-num-seqs 64"\nvllm serve {LLAMA} $A',
        f"cat > c.yaml <<E\nmodel: {LLAMA}\nmax-num-seqs: 64\ntensor_parallel_size: 2\nE\n"
        "vllm serve --config c.yaml -tp 4",
        f"cat <<'E' > /etc/o.yml\nmax_batch_size: 64\nE\ntrtllm-serve {LLAMA} --tp_size 4 "
        "--max_batch_size 8 --extra_llm_api_options /etc/o.yml",
        "services:\n  llm:\n    image: vllm/vllm-openai\n    command: >\n"
        f"      --model {LLAMA} -tp ${{TP:-4}}\n      --max-num-seqs 64",
        "services:\n  llm:\n    environment: [N=64]\n    entrypoint: [sh, -c]\n"
        f"    command: ['vllm serve {LLAMA} -tp 4 --max-num-seqs $$N']",
        "kind: ConfigMap\nmetadata: {name: c}\ndata: {TP: '4'}\n---\nkind: Pod\nspec:\n"
        "  containers:\n  - envFrom: [configMapRef: {name: c}]\n    command: [vllm, serve]\n"
        f"    args: [{LLAMA}, -tp, $(TP), --max-num-seqs, 64]",
    ],
)
def test_every_spelling_gives_the_same_server(command):
    Path("server").write_bytes(command.encode())
    for source in command, "server":
        assert settings(source, "model", "tp", "max_batch_size", "replicas") == (LLAMA, 4, 64, 1)


@pytest.mark.parametrize(
    ("command", "expected"),
    [
        (f"vllm serve {SMALL} -tp 2 -dp 3 --max-num-seqs 64", (2, 3, False, 64)),
        ("vllm serve Qwen/Qwen3-30B-A3B -dp 4 -ep --max-num-seqs 64", (4, 1, True, 256)),
        (
            f"sglang serve --model {SMALL} --tp 2 --dp 3 --max-running-requests 64",
            (2, 3, False, 64),
        ),
        (
            "sglang serve --model Qwen/Qwen3-30B-A3B --tp 4 --dp 4 --enable-dp-attention "
            "--max-running-requests 64",
            (4, 1, True, 64),
        ),
    ],
)
def test_data_parallelism_is_copies_or_attention_ranks(command, expected):
    assert settings(command, "tp", "replicas", "attention_dp", "max_batch_size") == expected


def test_sizes_have_vllms_units():
    command = f"vllm serve {LLAMA} -tp 4 --max-model-len 32K --max-num-batched-tokens 8k"
    command += " --kv-offloading-size 100 -sc.method eagle3 -sc.num_speculative_tokens 2"
    found = settings(command, "max_context", "max_batched_tokens", "host_cache", "draft_tokens")
    assert found == (32768, 8000, 25 * 2**30, 2)


def test_compose_reads_the_file_of_variables_beside_it():
    Path(".env").write_text(f"TP=2  # GPUs\nMODEL='{LLAMA}'\n")
    Path("compose.yaml").write_text(
        "services:\n  a:\n    command: vllm serve $MODEL -tp ${TP:-8}\n    deploy: {replicas: 3}"
    )
    assert settings("compose.yaml", "model", "tp", "replicas") == (LLAMA, 2, 3)


def test_what_may_be_set_otherwise_is_named(monkeypatch):
    monkeypatch.setenv("TP", "8")
    script = (
        f'N=64\nif [ "$BIG" ]; then N=512; fi\nT=${{TP:-4}}\nP=${{PORT:-80}}\nvllm serve {LLAMA}'
    )
    found = read(f"{script} -tp $T --max-num-seqs $N $MORE")
    assert (found.parameters["tp"], found.parameters["max_batch_size"]) == (4, 64)
    assert found.notes[0].endswith(": N, TP.") and "$MORE" in found.notes[1]


@pytest.mark.parametrize(
    ("script", "replicas", "warning"),
    [
        ("{0} --port 1 &\n{0} --port 2", 2, ""),
        ("if [ -t 1 ]; then {0}; else {0} > log; fi", 1, ""),
        ("for n in 0 1 2; do {0} & done", 1, "a loop"),
        ("f() {{ {0}; }}; f; f", 1, "a function"),
        ("{0} -dp 2 --data-parallel-rank 0 &\n{0} -dp 2 --data-parallel-rank 1", 2, "each rank"),
    ],
)
def test_replicas_are_counted_or_asked_for(script, replicas, warning):
    found = read(script.format(f"vllm serve {SMALL}"))
    assert found.parameters["replicas"] == replicas
    assert warning in found.notes[0] if warning else not found.notes


def test_a_yaml_file_may_be_spelled_as_the_flags_are():
    speculation = """speculative-config: '{"num_speculative_tokens": 2}'"""
    Path("c.yaml").write_text(f"{speculation}\nno-enable-prefix-caching: true")
    command = f"vllm serve {SMALL} --config c.yaml"
    assert settings(command, "draft_tokens", "prefix_hit_rate") == (2, 0)


def test_a_file_of_options_may_be_written_empty():
    assert settings(f"cat > c.yaml <<E\nE\nvllm serve {SMALL} -tp 2 --config c.yaml", "tp") == (2,)


def test_a_quantisation_of_no_known_type_is_named():
    assert "modelopt, unless weight_dtype" in read(f"vllm serve {SMALL} -q modelopt").notes[0]


def test_a_stretched_context_is_taken_as_it_runs():
    assert tune("vllm serve Qwen/Qwen3-8B --max-model-len 131072")["max_context"][0] == 131072


@pytest.mark.parametrize(
    "script",
    [f'API_KEY={KEY}\nexec {{}} --api-key "$API_KEY"', f"export VLLM_API_KEY={KEY} A=1\n{{}}"],
)
def test_no_new_command_starts_without_the_key(script):
    command = tune(script.format(f"vllm serve {SMALL}"))["command"][0]
    assert "exec" not in command and ("which sets VLLM_API_KEY, A" in command) == ("A=1" in script)
    assert launched.run("bash", "-c", command, API_KEY="k", VLLM_API_KEY="k").words[0] == "vllm"
    with pytest.raises(subprocess.CalledProcessError):
        launched.run("bash", "-c", command)


def test_nothing_is_run():
    script = f"touch a\nX=$(touch b)\nvllm serve {LLAMA} -tp 4 --host `touch c` --port <(touch d)"
    assert tune(script)["command"][0].endswith("--host `touch c` --port <(touch d)")
    assert not list(Path().iterdir())


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("serve.sh", '"serve.sh" is no file'),
        ("ls -l", "no server is started"),
        (f"vllm serve {LLAMA} \\ \n -tp 4", "line 2: it starts with a flag"),
        (f"vllm serve '{LLAMA}", "line 1: Bash would not take this"),
        (f"vllm serve {LLAMA} -tp $(nproc)", r"parallel-size: only running .*\$\(nproc\).*give tp"),
        (f"vllm serve {LLAMA} -tp four", 'expected a number, not "four"'),
        (f"vllm serve {LLAMA} -tp 0", "a whole number from 1"),
        (f"vllm serve {LLAMA} --max-num-seqs", "expected a number, not nothing"),
        (f"vllm serve {LLAMA} --gpu-memory-utilization 90", "--gpu-memory-utilization: "),
        (f"vllm serve {LLAMA} -sc {{method:mtp}}", "a table in JSON"),
        (f"vllm serve {LLAMA} --config /etc/c.yaml", "is not here. Copy it to c.yaml"),
        ("vllm serve /models/x", "/models/x is not on this machine.*--model"),
        ("vllm serve $M", r"what \$M is.*--model"),
        (f"vllm serve {LLAMA}; vllm serve {SMALL}", "several models.*Pick one with model"),
        (f"vllm serve {LLAMA} -tp 2; vllm serve {LLAMA}", "differ in tp"),
        (f"sglang serve --model {LLAMA} --disaggregation-mode decode", "those that prefill"),
        ("services:\n  a: {{ .Values.x }}", "line 2: not plain YAML"),
    ],
)
def test_a_fault_is_named(command, message):
    with pytest.raises(InputError, match=message):
        read(command)


def test_what_the_user_gives_is_written_into_the_command():
    command = f"vllm serve {SMALL} -tp 4 --max-num-seqs 32"
    assert tune(command, tp=4, max_batch_size=32)["command"][0] == command
    changed = tune(command, tp=2, max_batch_size=512, kv_dtype="fp8")["command"][0]
    assert changed == f"vllm serve {SMALL} -tp 2 --max-num-seqs 512 --kv-cache-dtype fp8"


def test_what_the_user_gives_is_not_read():
    both = f"vllm serve {LLAMA} -tp $(nproc); vllm serve {SMALL}"
    assert tune(both, model=LLAMA, tp=4)["fleet_gpus"][0] == 4


@pytest.mark.parametrize(
    "server",
    [
        f"HF_TOKEN={KEY} vllm serve {SMALL} --api-key {KEY} {KEY}2 --hf_token={KEY} -tp 1",
        f"K={KEY}\nMY_SECRET={KEY}\nvllm serve {SMALL} --api-key $K --x $MY_SECRET",
        f"vllm serve {SMALL} --x ${{HF_TOKEN:-{KEY}}} --api-key $(echo {KEY}) --y hf_{KEY}{KEY}",
        f"REDIS_PASS={KEY} HF_TOKEN_READ={KEY} OTLP_HEADERS=team={KEY} vllm serve {SMALL}",
        f"vllm serve --hf-token {KEY} {SMALL} ${{USE_AUTH:+--api-key {KEY}}} $(f --token {KEY})",
        f"docker run -e HF_TOKEN={KEY} --env=AWS_ACCESS_KEY_ID={KEY} vllm/vllm-openai {SMALL}",
        f"""vllm serve {SMALL} --extra '{{"a": {{"secret_key": "{KEY}"}}}}' """
        f"--otlp http://me:{KEY}@host/ --tokenizer 'https://host/t?sig={KEY}'",
        f"cat > o.yml <<E\ns3: {{password: {KEY}}}\nE\n"
        f"trtllm-serve {SMALL} --max_batch_size 8 --config o.yml",
        f"services:\n  a:\n    command: vllm serve {SMALL} --api-key ${{K:-{KEY}}}",
        f"kind: Pod\nspec:\n  containers:\n  - env: [{{name: K, value: {KEY}}}]\n"
        f"    args: [sglang, serve, --model, {SMALL}, --admin-api-key=$(K)]",
    ],
)
def test_no_key_is_printed_or_stored(server, cli):
    Path("server").write_text(server)
    load = " ".join(f"--{name.replace('_', '-')} {value}" for name, value in LOAD.items())
    outcome = cli(f"tune server {load} -o table.json")
    stored = Path("table.json").read_text()
    assert outcome.code == 0 and SMALL in stored
    assert KEY not in outcome.out + outcome.err + stored


@pytest.mark.parametrize(
    "arguments",
    [
        f"HF_TOKEN={KEY} vllm serve {SMALL}",
        f"HF_TOKEN={KEY}",
        f'"vllm serve --api-key {KEY}"',
        f'"vllm serve {SMALL} --api-key \'{KEY}"',
        f'"services:\n  a: b: {KEY}"',
        f'"vllm serve {SMALL}" --metrics http://me:{KEY}@127.0.0.1/metrics?key={KEY}',
    ],
)
def test_no_error_repeats_a_key(arguments, cli):
    outcome = cli(f"tune {arguments} --gpu h100-sxm")
    assert outcome.code == 2 and KEY not in outcome.out + outcome.err


def test_the_new_command_keeps_all_else_and_demands_its_key():
    rest = ["--chat-template", launched.AWKWARD, "--max-num-batched-tokens", "4096"]
    Path("t").write_text(
        f"T='{launched.AWKWARD.replace(chr(39), chr(39) + chr(92) + chr(39) * 2)}'\n"
        f'A="x y" vllm serve {SMALL} --max_num_seqs=8 --api-key {KEY} --chat-template "$T" '
        "--max-num-batched-tokens 4096"
    )
    table = tune("t")
    row = table[table["change"].str.fullmatch(r"--max-num-seqs \d+")].iloc[0]
    ran = launched.run("bash", "-c", row["command"], API_KEY="mine")
    cap = f"--max_num_seqs={row['max_batch_size']}"
    assert ran.words == ["vllm", "serve", SMALL, cap, "--api-key", "mine", *rest]
    assert ran.environment["A"] == "x y" and not Path("owned").exists()
    with pytest.raises(subprocess.CalledProcessError):
        launched.run("bash", "-c", row["command"])


DRAFTS = launched.WIDE | {"draft_tokens": 2, "tp": 8, "gpu": "b200", "max_batched_tokens": 4096}
OFFLOAD = launched.SMALL | {"tp": 2, "prefix_reuse": 0.9, "think_time": 30, "host_cache": 5e10}
PLANS = {
    "replicas": launched.SMALL | {"request_rate": 90, "kv_dtype": "fp8", "memory_utilization": 0.8},
    "caps": launched.SMALL | {"max_context": 4096, "max_batch_size": 48, "routing": "cache-aware"}
    | {"request_rate": 40},
    "disaggregated": launched.SPLIT,
    "hosts": launched.WIDE | {"expert_balancing": True},
    "drafts": DRAFTS,
    "pipeline": launched.SMALL | {"tp": 2, "pp": 2, "weight_dtype": "fp8"},
    "checkpoint": launched.SMALL | {"weight_dtype": "int4", "draft_tokens": 3},
    "offload": OFFLOAD | {"disk_cache": 2e11},
    "both": launched.SPLIT | {"prefix_reuse": 0.9, "think_time": 30, "host_cache": 5e10},
}  # fmt: skip


@pytest.mark.parametrize(
    ("name", "engine"),
    [
        pytest.param(name, engine, marks=[pytest.mark.study] * ((row - column) % 9 > 0))
        for row, name in enumerate(PLANS)
        for column, engine in enumerate(("vllm", "sglang", "trtllm"))
    ],
)
def test_what_a_plan_writes_reads_back(name, engine):
    point = {"request_rate": 2} | PLANS[name] | {"engine": engine}
    traffic = {n: point[n] for n in point if re.search("limit|rate|reuse|think", n)}
    for target in ("shell", "compose", "kubernetes"):
        if (name, target) == ("hosts", "compose"):
            continue
        planned = sweep.plan(**point, launch=target, target=target).iloc[0]
        found = sweep.tune(target, input_tokens=1024, output_tokens=256, **traffic).iloc[0]
        for own in point.keys() - {"model", "weight_dtype", "memory_utilization", *traffic}:
            assert found[own] == planned[own] or abs(found[own] / planned[own] - 1) < 1e-4, own
        for own in ("fleet_gpus", "weight_memory", "kv_capacity", "tpot", "ttft"):
            assert found[own] == pytest.approx(planned[own], rel=0.02), (target, own)


def test_an_awkward_folder_reads_back_from_every_target():
    folder = str(launched.awkward_model())
    for target in ("shell", "compose", "kubernetes"):
        sweep.plan(**launched.SMALL | {"model": folder}, launch=target, target=target)
        assert settings(target, "model") == (folder,)


@pytest.mark.parametrize(
    "condition", ['[ "$BIG" = 1 ] &&', 'test -z "$BIG" ||', "[[ $A ]] && : &&"]
)
def test_an_assignment_after_a_test_is_a_branch(condition):
    found = read(f"cd /srv && TP=2\n{condition} TP=8\nvllm serve {LLAMA} -tp $TP")
    assert found.parameters["tp"] == 2 and found.notes[0].endswith(": TP.")


@pytest.mark.parametrize("order", [("own", "other"), ("other", "own")])
def test_a_pod_reads_the_file_of_the_config_map_that_it_mounts(order):
    widths = {"own": 8, "other": 2}
    maps = [
        f"kind: ConfigMap\nmetadata: {{name: {name}}}\n"
        f'data: {{config.yaml: "tensor-parallel-size: {widths[name]}"}}'
        for name in order
    ]
    pod = f"""kind: Pod
spec:
  volumes: [{{name: options, configMap: {{name: own}}}}]
  containers: [{{image: vllm/vllm-openai, args: [{LLAMA}, --config, /etc/config.yaml]}}]"""
    assert settings("\n---\n".join([*maps, pod]), "tp") == (8,)


def test_only_a_servers_own_replicas_must_be_known():
    server = f"{{image: vllm/vllm-openai, command: [{SMALL}]}}"
    services = f"services:\n  web: {{image: nginx}}\n  llm: {server}"
    assert settings(services.replace("nginx", "nginx, scale: $N"), "replicas") == (1,)
    with pytest.raises(InputError, match="llm: replicas: expected a whole number"):
        read(services.replace("command", "scale: $N, command"))


@pytest.mark.parametrize("option", ["-e X=1", "--env X=1", "--env=X=1"])
def test_a_variable_of_docker_is_changed_or_removed_with_its_option(option):
    command = command_in(f"docker run {option} vllm/vllm-openai {SMALL}".split())
    for value, left in (("0", option.replace("1", "0").split()), (None, [])):
        start = command.with_variable("X", value).start
        assert start == ("docker", "run", *left, "vllm/vllm-openai")


def test_aggregated_servers_cannot_be_tuned_as_disaggregated():
    with pytest.raises(InputError, match="starts aggregated servers"):
        tune(f"vllm serve {SMALL}", serving="disaggregated")
