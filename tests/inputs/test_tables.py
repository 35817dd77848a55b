"""Tables as spreadsheets write them, and the files of benchmark tools."""

import json
import warnings
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pytest import approx

import sweep
from sweep.calibration.measured.measurements import read_measurements
from tests.cases import POINT

ROW = POINT | {"batch_size": 8}


def read(text, folder="."):
    Path(folder, "runs.csv").write_text(text)
    return read_measurements(Path(folder, "runs.csv"), ROW)


@settings(max_examples=150, derandomize=True, deadline=None, database=None)
@given(
    st.lists(st.integers(1, 10**7), min_size=1, max_size=3),
    st.sampled_from([",", ";", "\t"]),
    st.sampled_from(".,"),
    st.sampled_from([("", 1), (" [ms]", 1e-3), (" (s)", 1)]),
    st.sampled_from(["{:.3f}", "{:,.3f}", "{:.8g}", "{:,.8g}", "{:.7e}"]),
)
def test_a_table_reads_back_the_same_or_is_ambiguous(thousandths, separator, mark, unit, spelling):
    values = [n / 1000 for n in thousandths]
    swapped = str.maketrans(".,", ",." if mark == "," else ".,")
    cells = [spelling.format(value).translate(swapped).removeprefix("0") for value in values]
    lines = [
        f"note{separator}measured_ttft{unit[0]}",
        *(f'#1{separator}"{cell}"' for cell in cells),
    ]
    with TemporaryDirectory() as folder:
        try:
            found = read("\n".join(lines), folder).measured_ttft.tolist()
        except sweep.InputError as error:
            found = str(error)
    if isinstance(found, str):
        assert "ambiguous" in found or "implausible" in found
    else:
        assert found == approx([value * unit[1] for value in values])


def test_a_point_in_a_semicolon_file_is_ambiguous():
    with pytest.raises(sweep.InputError, match="ambiguous"):
        read("tp;measured_throughput\n1;2.105\n2;760\n")


def test_a_fractional_batch_and_a_workbook():
    pd.DataFrame({"batch_size": [2.058]}).to_csv("rows.csv", index=False)
    pd.DataFrame({"batch_size": [2.058]}).to_excel("rows.xlsx", index=False)
    for name in ("rows.csv", "rows.xlsx"):
        assert sweep.evaluate(name, **POINT, arrivals="poisson").concurrency[0] == approx(2.058)


def test_a_concurrency_column_is_ours_or_a_mistake():
    with pytest.raises(sweep.InputError, match="batch_size"):
        sweep.evaluate([POINT | {"concurrency": 8}])
    assert sweep.evaluate(sweep.evaluate([ROW])).concurrency[0] == 8


def test_mistakes_are_reported_together():
    with pytest.raises(sweep.InputError, match=r"(?s)h10000.*tp.*output_tokens"):
        sweep.run(model="qwen3-32b", gpu="h10000", tp=-1, input_tokens=8)


def benchmark(path):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return read_measurements(path, {"model": "llama-3.1-70b", "gpu": "h200-sxm"})


def test_real_benchmark_files(reference):
    runs = {
        path.name.split("_")[0]: (path, benchmark(path))
        for path in (reference / "benchmark_files").iterdir()
    }
    assert len(runs) == 6
    for name, (_, table) in runs.items():
        assert (table.measured_throughput > 0).all(), name
    path, table = runs["inferencex"]
    assert table.measured_ttft[0] == approx(json.loads(path.read_text())["median_ttft"])
    assert runs["sglang-2024"][1].exclude.fillna("").astype(bool).any()


def test_a_dataframes_header_gives_its_unit():
    table = pd.DataFrame({"measured_tpot [ms]": [52.5, None], "measured_ttft_p99.9": 1})
    assert read_measurements(table, ROW).measured_tpot.tolist() == approx(
        [0.0525, np.nan], nan_ok=True
    )
    assert sweep.evaluate([POINT | {"tp": 4, "tpot_limit [ms]": 20}]).tpot[0] == approx(
        0.02, rel=0.05
    )


def test_a_numbered_row_is_no_comment():
    text = "exclude,measured_tpot,a,b,c,d\n#12 bad,0.01\n# a remark, no more\n,0.02\n"
    assert read(text).measured_tpot.tolist() == [0.01, 0.02]


def test_a_status_of_ones_own_does_not_pass_for_our_output():
    with pytest.raises(sweep.InputError, match="batch_size"):
        sweep.evaluate([POINT | {"concurrency": 8, "status": "ok"}])
