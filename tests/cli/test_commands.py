import csv
import io
import json
import subprocess
import sys
from pathlib import Path

import pytest
from pytest import approx

import sweep
from tests.cases import FIXTURES, FLAGS

RUN = f"run {FLAGS} --gpu h200-sxm"


@pytest.mark.parametrize(
    ("flags", "name", "expected"),
    [
        ("--tp 1,2", "tp", [1, 2]),
        ("--tp 1 --tp 4", "tp", [1, 4]),
        ("--batch-size 2:8:3", "batch_size", [2, 5, 8]),
        ("--max-batch-size start=1,stop=16,num=3,scale=log", "max_batch_size", [1, 4, 16]),
        ("--max-batched-tokens 8k", "max_batched_tokens", 8192),
        ("--tpot-limit 30ms,0.2s", "tpot_limit", [0.03, 0.2]),
        ("--attention-dp", "attention_dp", True),
        ("--gpus 'h200-sxm = { price = 1.5 }'", "price", 1.5),
    ],
)
def test_flags_make_a_grid(cli, flags, name, expected):
    assert cli(f"{RUN} {flags}").code == 0
    with sweep.open("results/sweep.nc") as result:
        assert result[name].values.tolist() == expected


@pytest.mark.parametrize(
    ("line", "message"),
    [
        (f"{RUN} --batch-size 1,024", "Write 1024 for one value"),
        (f"{RUN} --memory-bandwidth '4,8 TB/s'", "ambiguous"),
        (f"{RUN} --tpot-limit 200", "200 ms"),
        (f"run {FLAGS} --gpu h100", "h100-sxm"),
        (f"run {FLAGS}", "gpu"),
        ("run nowhere.toml", "nowhere.toml"),
        ("list gpu-s h1000", "h1000"),
        (f"plot '{FIXTURES}/format-1.nc' -o a.gif", "PNG, SVG or PDF"),
        (f"report '{FIXTURES}/format-1.nc' -o '{FIXTURES}/format-1.nc'", "replace the input"),
        (f"explain {FLAGS} --gpu h200-sxm,b200", "gpu"),
    ],
)
def test_bad_input_gets_one_message_and_leaves_the_result(cli, line, message):
    Path("results").mkdir()
    Path("results/sweep.nc").write_text("earlier")
    outcome = cli(line)
    assert (outcome.code, outcome.out, outcome.err.count("\n")) == (2, "", 1)
    assert message in outcome.err
    assert Path("results/sweep.nc").read_text() == "earlier"


TABLES = [
    f"pareto {FLAGS} --gpu h200-sxm,mi355x --batch-size 1,8",
    f"explain {FLAGS} --gpu h200-sxm",
    f"require {FLAGS} --gpu h200-sxm --batch-size 8 --tpot-limit 30ms",
    f"project {FLAGS} --gpu h200-sxm --to-gpu b200,l4 --measured-throughput 900",
    f"evaluate runs.csv {FLAGS}",
    f"validate runs.csv {FLAGS}",
    "list gpus",
]


@pytest.mark.parametrize("line", TABLES, ids=lambda line: line.split()[0])
def test_csv_and_json_are_data_alone_with_units(cli, line):
    Path("runs.csv").write_text("gpu,batch_size,measured_tpot\nb200,8,0.02\nl4,8,0.02\n")
    header, *rows = csv.reader(io.StringIO(cli(f"{line} --format csv").out))
    document = json.loads(cli(f"{line} --format json").out, parse_constant=pytest.fail)
    assert len(rows) == len(document["rows"]) > 0
    assert {len(row) for row in rows} == {len(header)}
    stated = {f"{name} [{unit}]" for name, unit in document["units"].items()}
    assert stated and stated <= set(header)


def test_an_exported_table_has_the_values_of_the_function(cli):
    rows = json.loads(cli(f"pareto '{FIXTURES}/format-1.nc' --format json").out)["rows"]
    assert [row["tpot"] for row in rows] == approx(
        list(sweep.pareto(FIXTURES / "format-1.nc").tpot)
    )


def test_a_spreadsheet_runs_none_of_a_users_text(cli):
    Path("cases.csv").write_text('gpu,note\nb200,"=1+1"\nb200,@x\nb200,"a, ""b"""\n')
    rows = csv.DictReader(io.StringIO(cli(f"evaluate cases.csv {FLAGS} --format csv").out))
    assert [row["note"] for row in rows] == ["'=1+1", "'@x", 'a, "b"']


def test_a_saved_result_is_summarised_as_it_was_when_run(cli):
    first = cli(f"run {FLAGS} --gpu h200-sxm,t4 --tp 1,3").out
    for words in ("1 feasible", "invalid_parallelism", "weights_do_not_fit", "Not calibrated"):
        assert words in first and words in cli("list results/sweep.nc").out


@pytest.mark.parametrize(
    "line", ["--help", "run --help", "list models", "list gpus", "list engines", "list slos"]
)
def test_help_and_lists_import_no_jax(line):
    command = [sys.executable, "-X", "importtime", "-m", "sweep", *line.split()]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    assert done.stdout and "typer" in done.stderr and "jax" not in done.stderr


def test_a_run_in_a_process_of_its_own_imports_no_dask():
    command = [sys.executable, "-X", "importtime", "-m", "sweep", "run", *FLAGS.split()]
    done = subprocess.run([*command, "--gpu", "b200"], capture_output=True, text=True, check=True)
    assert "1 feasible" in done.stdout and "xarray" in done.stderr
    assert "dask.array" not in done.stderr


def test_a_table_that_is_written_has_its_own_cells_in_base_units_too(cli):
    Path("cases.csv").write_text(
        "model,gpu,input_tokens,output_tokens [tokens],tpot_limit,batch_size\n"
        "qwen3-32b,b200,2k,200,30 ms,max\n"
    )
    assert sweep.evaluate("cases.csv").output_tokens[0] == 200
    row = cli("evaluate cases.csv --format csv").out.splitlines()[1]
    assert row.startswith("qwen3-32b,b200,2048,200,0.03,max,")
