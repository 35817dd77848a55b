from pathlib import Path

import pandas as pd
import pytest
import xarray as xr
from pytest import approx

import sweep
from tests.cases import LLAMA

SYSTEM = LLAMA | {"gpu": "h200-sxm", "tp": 4, "batch_size": 16}
TAIL = SYSTEM | {"arrivals": "poisson", "percentile": 99}


def traced(content, name="trace.csv", **parameters):
    Path(name).write_bytes(content.encode() if isinstance(content, str) else content)
    return sweep.run(**SYSTEM | parameters, trace=name)


@pytest.mark.parametrize(
    "content",
    [
        "input_tokens,output_tokens\n100,10\n100,10\n1000,40\n",
        "input_tokens,output_tokens,weight\n100,10,2\n1000,40,1\n",
        "\ufeffInput_Tokens;output_tokens;weight\r\n100;10;0,5\r\n\r\n1000;40;0,25\r\n",
        "input_tokens\toutput_tokens\n100\t10\n100\t10\n1000\t40\n".encode("utf-16"),
        '{"input_length": 100, "output_length": 10}\n' * 2
        + '{"input_length": 1000, "output_length": 40}',
    ],
)
def test_traces_as_people_have_them(content):
    result = traced(content)
    assert (result.input_tokens.item(), result.output_tokens.item()) == (400, 20)


@pytest.mark.parametrize(
    "content",
    [
        "input_tokens,output_tokens\n5,5\n-3,5\n",
        "input_tokens,output_tokens\n5,5\nfive,5\n",
        '{"input_tokens": 5, "output_tokens": 5}\n' * 2 + '{"input_tokens": 5,\n',
    ],
)
def test_a_bad_line_is_named(content):
    with pytest.raises(sweep.InputError, match="line 3"):
        traced(content)


def test_requests_of_no_tokens_are_counted():
    with pytest.warns(UserWarning, match="skipped 2"):
        assert traced("input_tokens,output_tokens\n0,5\n9,0\n70,7\n").input_tokens == 70


def test_times_that_may_be_a_spreadsheets_days_are_warned_of():
    with pytest.warns(UserWarning, match="read as seconds"):
        traced("timestamp,input_tokens,output_tokens\n45366.41,5,5\n45366.42,5,5\n")


def test_equal_requests_are_fixed_lengths():
    fixed = sweep.run(**TAIL, input_tokens=900, output_tokens=90, input_cv=[0, 1])
    same = traced("input_tokens,output_tokens\n" + "900,90\n" * 9, **TAIL)
    for name in ("ttft", "tpot", "throughput"):
        assert same[name].item() == approx(fixed[name].sel(input_cv=0).item(), rel=1e-3)
    assert fixed.ttft.sel(input_cv=1) > 2 * fixed.ttft.sel(input_cv=0)


def test_a_deviation_of_zero_changes_nothing_under_heavy_load():
    point = TAIL | {"input_tokens": 16384, "output_tokens": 128, "batch_size": 90}
    fixed, among = sweep.run(**point), sweep.run(**point, input_cv=[0, 1]).sel(input_cv=0)
    for name in ("ttft", "tpot", "throughput"):
        assert among[name].item() == approx(fixed[name].item(), rel=1e-3)


def test_the_longest_request_must_fit():
    result = traced("input_tokens,output_tokens,weight\n100,10,9999\n140000,10,1\n")
    assert result.status == 2


def test_a_result_outlives_its_trace():
    first = traced("input_tokens,output_tokens\n100,10\n3000,400\n", out="kept.nc")
    Path("trace.csv").unlink()
    xr.testing.assert_allclose(sweep.run("kept.nc"), first)


def test_published_traces(reference):
    azure = pd.read_csv(reference / "traces" / "azure-code.csv")
    found = sweep.run(**SYSTEM, trace=reference / "traces" / "azure-code.csv")
    assert found.input_tokens.item() == approx(azure.ContextTokens.mean(), rel=1e-3)
    found = sweep.run(**SYSTEM, trace=reference / "traces" / "mooncake.jsonl")
    assert found.prefix_reuse.item() == approx(0.33, abs=0.02)


def test_a_shared_prefix_is_stored_once():
    point = SYSTEM | {"serving": "static", "input_tokens": 10000, "output_tokens": 100}
    result = sweep.run(**point, shared_prefix_tokens=[0, 9000])
    assert result.kv_memory.values == approx([40960 * n for n in (16 * 10100, 9000 + 16 * 1100)])
    assert result.ttft[1] < result.ttft[0] / 5


def test_a_histogram_may_count():
    assert traced("input_tokens,output_tokens,count\n100,10,9\n1100,10,1\n").input_tokens == 200


def test_seconds_since_1970_are_not_taken_for_milliseconds():
    with pytest.raises(sweep.InputError, match=r"timestamp \[s\]"):
        traced("timestamp,input_length,output_length\n1760000000,5,5\n1760000001,5,5\n")
