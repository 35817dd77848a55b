"""Request logs as gateways, spreadsheets and other locales write them."""

import gzip
import json
import os
import threading
from pathlib import Path

import pandas as pd
import pytest
from pytest import approx

import sweep
from sweep.inputs.traffic.trace_files import read_requests
from tests.cases import LLAMA

LENGTHS = "input_tokens,output_tokens"
ROWS = "100,10\n200,20\n600,30\n"


def read(content, name="log.csv", **named):
    Path(name).write_bytes(content.encode() if isinstance(content, str) else content)
    return read_requests(Path(name), named)


def timed(title, *times, delimiter=","):
    rows = [[title, "isl", "osl"], *([str(time), "5", "5"] for time in times)]
    return "\n".join(map(delimiter.join, rows))


@pytest.fixture
def published(reference):
    return lambda name: read_requests(reference / "more_traces" / name, {})


@pytest.mark.parametrize(
    ("name", "count", "lengths", "hit_rate", "gap"),
    [
        ("anthropic-usage-layout.jsonl", 6, (40912, 300), 40000 / 40912, 5),
        ("openai-usage-layout.jsonl", None, (4000, 200), 0.75, 2),
    ],
)
def test_cached_tokens_are_part_of_the_prompt(published, name, count, lengths, hit_rate, gap):
    found = published(name)
    assert set(zip(found.input_tokens, found.output_tokens, strict=True)) == {lengths}
    assert found.prefix_hit_rate == approx(hit_rate)
    assert found.arrival[1] == approx(gap)
    assert count in (None, len(found.arrival))


def test_totals_for_each_minute_become_requests(published):
    with pytest.warns(UserWarning, match="rows are totals"):
        found = published("openai-usage-export-layout.csv")
    assert list(found.input_tokens) == [1500] * 45
    assert set(found.output_tokens) == {300}


def test_bailians_times_are_seconds(published, reference):
    lines = (reference / "more_traces" / "bailian-layout.jsonl").read_text().splitlines()
    seconds = [json.loads(line)["timestamp"] for line in lines]
    assert published("bailian-layout.jsonl").arrival[-1] == approx(max(seconds) - min(seconds))


def test_logs_of_benchmarks_and_simulators(published, reference):
    found = published("aiperf-profile_export.jsonl")
    assert (list(found.input_tokens), set(found.output_tokens)) == ([100] * 10, {200})
    lines = (reference / "more_traces" / "llmservingsim-mixed.jsonl").read_text().splitlines()
    times = [json.loads(line)["arrival_time_ns"] / 1e9 for line in lines]
    assert published("llmservingsim-mixed.jsonl").arrival[-1] == approx(max(times) - min(times))


@pytest.mark.filterwarnings("ignore:.*skipped 1")
@pytest.mark.parametrize(
    ("name", "remark", "second"),
    [
        ("litellm-spendlogs-layout.csv", "several models are pooled: big.*small", 2),
        ("burstgpt-layout.csv", "several models are pooled: ChatGPT.*GPT-4", 37),
        ("azure-multimodal-layout.csv", "21 images is not modelled", None),
    ],
)
def test_what_a_log_mixes_is_remarked_on(published, name, remark, second):
    with pytest.warns(UserWarning, match=remark):
        found = published(name)
    assert second is None or found.arrival[1] == approx(second)


@pytest.mark.parametrize(
    "content",
    [
        timed("timestamp", 7, 9, 97),
        timed("timestamp_ms", 7000, 9000, 97000),
        timed("arrival_time_ns", 0, 2 * 10**9, 90 * 10**9),
        timed("Timestamp [min]", 0, 2 / 60, 1.5),
        timed("timestamp", 1772366400, 1772366402, 1772366490),
        timed("timestamp", 1772366400000, 1772366402000, 1772366490000),
        timed("created_at", *(f"2026-03-01 12:{t} UTC" for t in ("00:00", "00:02", "01:30"))),
        timed("timestamp", "2026-03-01T13:00:00+01:00", "2026-03-01T12:00:02Z",
              "2026-03-01 12:01:30"),
        timed("timestamp", "31.03.2026 23:59:58", "01.04.2026 00:00", "01.04.2026 00:01:28"),
        timed("timestamp", *(f"3/1/2026 {t}" for t in ("11:59:58 AM", "12:00 PM", "12:01:28 PM"))),
        timed("timestamp", "0,5", "2,5", "90,5", delimiter=";"),
        timed("timestamp", 97, 7, 9),
    ],
)  # fmt: skip
def test_times_as_people_write_them(content):
    assert list(read(content).arrival) == approx([0, 2, 90])


@pytest.mark.parametrize(
    ("content", "question"),
    [
        ("timestamp,input_length,output_length\n0.5,5,5\n2.25,5,5\n", "seconds, or a smaller unit"),
        (timed("timestamp", 5 * 10**8, 6 * 10**8), "seconds, or a smaller unit"),
        (timed("timestamp", "03/04/2026 10:00", "04/04/2026 10:00"), "the day or the month"),
        (timed("timestamp", 1772366400, 0, 1772366490), "line 3: .*years from the others"),
        (f"{LENGTHS},requests\n900,90,3\n", "weight=requests or totals_of=requests"),
        ("prompt_tokens,isl,osl\n5,6,7\n", "each give input_tokens"),
        (f"{LENGTHS}\n{ROWS}900,60\n", "line 5: it is the sum of the others"),
        (f'{LENGTHS},note\n1,2,"a\n3,4,b\n5,6,c\n', "line 2 opens a quote"),
        (f'{LENGTHS},note\n1,2,"a\n3,4,b\n5,6,c"\n', "line 2: note: a quote is not closed"),
    ],
)
def test_what_is_in_doubt_is_asked(content, question):
    with pytest.raises(sweep.InputError, match=question):
        read(content)


def test_a_point_may_group_thousands():
    found = read("input_tokens;output_tokens;timestamp\n12.000;10;0,5\n300;1.500;1,5\n")
    assert (list(found.input_tokens), list(found.output_tokens)) == ([12000, 300], [10, 1500])


@pytest.mark.parametrize(
    ("content", "remark"),
    [
        (f"id,{LENGTHS}\na,100,10\nb,200,20\nc,600,30\nTotal,900,60\n", 'line 5: .*"Total"'),
        (f"{LENGTHS}\n100,10\n200,20\n7,\n600,30\n", "an empty cell, on line 4"),
        (f"when_started,{LENGTHS}\n1,100,10\n2,200,20\n3,600,30\n", "arrival=when_started"),
    ],
)
def test_what_is_left_out_is_named(content, remark):
    with pytest.warns(UserWarning, match=remark):
        assert list(read(content).input_tokens) == [100, 200, 600]


def test_only_a_whole_header_is_a_repeated_one():
    header = f"user,{LENGTHS}\n"
    found = read(f"{header}user,100,10\n{header}other,200,20\n")
    assert list(found.input_tokens) == [100, 200]


def test_requests_without_hashes_share_nothing():
    found = read(f"{LENGTHS},hash_ids\n" + "512,5,None\n" * 4)
    assert not found.prefix_hit_rate and not (found.tree and found.path(3))


def test_the_user_names_the_columns_and_the_unit(cli):
    rows = [{"at": 500 * n, "usage": {"sent": 100 * n, "got": 9}} for n in (1, 2, 6)]
    Path("own.jsonl").write_text("\n".join(map(json.dumps, rows)))
    point = "--model llama-3.1-8b --gpu h200-sxm --trace own.jsonl --format json"
    assert "--trace-columns input_tokens=TITLE" in cli(f"simulate {point}").err

    named = {"input_tokens": "usage.sent", "output_tokens": "got", "arrival": "at"}
    found = read_requests(Path("own.jsonl"), named | {"time_unit": "ms"})
    assert (list(found.input_tokens), list(found.arrival)) == ([100, 200, 600], [0, 0.5, 2.5])
    assert sweep.run(LLAMA, gpu="b200", trace="own.jsonl", trace_columns=named).input_tokens == 300
    flag = "--trace-columns input_tokens=sent,output_tokens=got,arrival=at,time_unit=ms"
    assert cli(f"simulate {point} {flag}").code == 0


def test_compressed_piped_and_excel_logs_are_read_whole():
    text = f"{LENGTHS}\n" + "".join(f"{n},7\n" for n in range(1, 20001))
    assert list(read(gzip.compress(text.encode()), "log.csv.gz").input_tokens) == [*range(1, 20001)]

    os.mkfifo("pipe")
    threading.Thread(target=Path("pipe").write_text, args=[text], daemon=True).start()
    assert list(read_requests(Path("pipe"), {}).input_tokens) == [*range(1, 20001)]

    times = pd.to_datetime(["2026-03-01 12:00:00", "2026-03-01 12:01:30"])
    pd.DataFrame({"timestamp": times, "isl": [12000, 5], "osl": 7}).to_excel("log.xlsx")
    found = read_requests(Path("log.xlsx"), {})
    assert (list(found.input_tokens), list(found.arrival)) == ([12000, 5], [0, 90])


@pytest.mark.parametrize("shift", range(3))
def test_utf_8_is_known_wherever_the_first_piece_of_a_file_ends(shift):
    rows = f"100,10,{'x' * shift}\n" + f"100,10,{'你好' * 500}\n" * 30
    requests = read(f"输入,输出,文本\n{rows}", input_tokens="输入", output_tokens="输出")
    assert requests.input_tokens.tolist() == [100] * 31
