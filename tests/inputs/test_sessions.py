"""Traces with sessions and block ids."""

import gzip
import json
import re
from pathlib import Path

import pytest
import xarray as xr
from pytest import approx

import sweep
from sweep.inputs.traffic.trace_files import read_requests

SYSTEM = {"model": "llama-3.1-8b", "gpu": "h200-sxm", "outputs": ["ttft", "cache_hit_rate"]}


def turn(t, blocks, **more):
    return {"t": t, "in": 64 * len(blocks), "out": 10, "hash_ids": blocks, "api_time": 2} | more


def folder(*sessions):
    Path("sessions").mkdir()
    for number, requests in enumerate(sessions):
        document = {"block_size": 64, "requests": requests}
        Path(f"sessions/{number}.json").write_text(json.dumps(document))
    return "sessions"


def log(*prompts, name="log.jsonl"):
    rows = [{"input_length": n, "output_length": 5, "hash_ids": ids} for n, ids in prompts]
    Path(name).write_text("\n".join(map(json.dumps, rows)))
    return name


def plain_reuse(prompts, block):
    """Of (tokens, ids), with a set of every start that has been seen."""
    seen, hits = {}, 0
    for tokens, ids in prompts:
        node, found = seen, 0
        for each in ids:
            found, node = found + (each in node), node.setdefault(each, {})
        hits += min(found * block, tokens)
    return hits / sum(tokens for tokens, _ in prompts)


def test_ids_are_local_to_a_session_and_pauses_begin_at_the_answer():
    session = [turn(0, [1, 2]), turn(12, [1, 2, 3]), turn(44, [1, 2, 4])]
    found = sweep.run(**SYSTEM, trace=folder(session, session), users=5)
    assert found.prefix_reuse == approx(4 / 8)
    assert found.think_time == approx((10 + 30) / 2)
    assert found.input_tokens == approx(64 * 8 / 3, abs=0.5)


def test_a_sub_agent_has_a_clock_of_its_own_and_an_answer_may_be_empty():
    helper = {"type": "subagent", "t": 100, "requests": [turn(5, [8, 9, 10], out=0)]}
    found = read_requests(Path(folder([turn(0, [1]), helper, turn(50, [1, 2])])), {})
    assert list(found.input_tokens) == [64, 128, 192]
    assert list(found.output_tokens) == [10, 10, 1]
    assert list(found.pause[:2]) == [48, 53]


def test_a_folder_as_it_is_copied_around():
    session = [turn(0, [1, 2]), turn(12, [1, 2, 3])]
    clean = sweep.run(**SYSTEM, trace=folder(session, session), users=5)
    Path("sessions/1.JSON.gz").write_bytes(gzip.compress(Path("sessions/1.json").read_bytes()))
    Path("sessions/1.json").unlink()
    Path("sessions/._0.json").write_bytes(b"\0\5\26\7")
    Path("sessions/LICENSE").write_text("Apache")
    xr.testing.assert_equal(sweep.run(**SYSTEM, trace="sessions", users=5), clean)


def test_prompts_of_sessions_are_cut_to_the_context():
    blocks = list(range(3000))  # 192,000 tokens
    point = SYSTEM | {"trace": folder([turn(0, blocks[:100]), turn(9, blocks)]), "users": 2}
    assert sweep.run(**point).ttft > 0
    served = sweep.simulate(**point, requests=10)
    assert (served.input_tokens + served.output_tokens).max() == 131072


def test_the_published_sessions(reference):
    path = reference / "caching" / "agent_sessions"
    texts = "".join(file.read_text() for file in path.glob("*.json"))
    found = read_requests(path, {})
    assert len(set(found.session)) == 40
    assert sorted(found.input_tokens) == sorted(map(int, re.findall(r'"in": ?(\d+)', texts)))


@pytest.mark.parametrize(
    ("name", "block"),
    [
        ("traces/mooncake.jsonl", 512),
        ("more_traces/bailian-layout.jsonl", 16),
        ("more_traces/docs-twice.jsonl", 512),
    ],
)
def test_the_reuse_of_block_ids(reference, name, block):
    rows = [json.loads(line) for line in (reference / name).read_text().splitlines()]
    expected = plain_reuse(
        [(r.get("input_length") or r["input_tokens"], r["hash_ids"]) for r in rows], block
    )
    found = sweep.run(**SYSTEM, trace=reference / name, batch_size=4)
    assert found.prefix_reuse == approx(expected, abs=1e-3)


def test_bailians_turns_name_their_parents(reference):
    path = reference / "more_traces" / "bailian-layout.jsonl"
    firsts = sum(json.loads(line)["turn"] == 1 for line in path.read_text().splitlines())
    assert len(set(read_requests(path, {}).session)) == firsts


@pytest.mark.parametrize("ids", ['"[1, 2]"', "1 2", "1;2", "\"['a3f', '09c']\""])
def test_ids_in_a_cell(ids):
    Path("log.csv").write_text(f"isl,osl,hash_ids\n128,5,{ids}\n128,5,{ids}\n128,5,\n128,5,7 2\n")
    assert sweep.run(**SYSTEM, trace="log.csv").prefix_reuse == approx(1 / 4)


def test_a_session_column_makes_each_prompt_start_with_the_last_unless_it_is_shorter():
    rows = ["0,a,100,9", "5,b,100,9", "10,a,300,9", "35,b,50,9", "40,,450,9"]
    Path("log.csv").write_text("\n".join(["timestamp [s],conversation_id,isl,osl", *rows]))
    found = sweep.run(**SYSTEM, trace="log.csv", users=3)
    assert found.prefix_reuse == approx(100 / 1000)
    assert found.think_time == approx((10 + 30) / 2)


def test_a_given_or_counted_hit_rate_is_taken_as_it_is():
    name = log((128, [1, 2]), (128, [1, 2]))
    assert sweep.run(**SYSTEM, trace=name, prefix_hit_rate=0.25).cache_hit_rate == approx(0.25)
    Path("log.csv").write_text("session,isl,osl,cached_tokens\na,100,5,0\na,100,5,20\n")
    assert sweep.run(**SYSTEM, trace="log.csv").cache_hit_rate == approx(0.1)


@pytest.mark.parametrize(
    ("second", "cause"),
    [
        ((3, [1, 2, 3, 4]), "4 ids for 3 tokens"),
        ((6400, [1, 2, 3]), "no size of block fits both"),
        ((128, [1, {"a": 2}]), "is no id of a block"),
        ((128, [1, 2.5]), "is no id of a block"),
    ],
)
def test_broken_ids_in_a_log(second, cause, cli):
    outcome = cli(f"list {log((640, list(range(10))), second)}")
    assert outcome.code == 2
    for words in ("log.jsonl", "line 2", cause, "hash_ids=none"):
        assert words in " ".join(outcome.err.split())
    assert cli("list log.jsonl --trace-columns hash_ids=none").code == 0


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"in": 6400}, "2 ids for 6,400 tokens"),
        ({"hash_ids": [1, "x"]}, "hash_ids"),
        ({"t": None}, "t: "),
    ],
)
def test_a_broken_session(change, cause):
    name = folder([turn(0, [1])], [turn(0, [1]), turn(5, [1, 2]) | change])
    with pytest.raises(sweep.InputError, match=rf"1\.json: request 2: .*{cause}"):
        sweep.run(**SYSTEM, trace=name)


def test_a_folder_without_sessions():
    with pytest.raises(sweep.InputError, match=r"no \.json file"):
        sweep.run(**SYSTEM, trace=folder())


def test_list_shows_the_hit_rate_by_cache_size(cli):
    """Twenty prompts of 10,240 tokens come round ten times, so they need 204,800."""
    prompts = [(10240, list(range(n % 20 * 20, n % 20 * 20 + 20))) for n in range(200)]
    shown = [line.split() for line in cli(f"list {log(*prompts)}").out.splitlines()]
    for row in ["100,000", "0%"], ["300,000", "90%"], ["unlimited", "90%"]:
        assert row in shown


def test_a_result_outlives_its_sessions():
    name = folder([turn(0, [1, 2]), turn(12, [1, 2, 3])])
    first = sweep.run(**SYSTEM, trace=name, users=[5, 50], out="kept.nc")
    Path(name).rename("gone")
    xr.testing.assert_allclose(sweep.run("kept.nc"), first)
    with pytest.raises(sweep.InputError, match="needs its file"):
        sweep.simulate("kept.nc", users=5)
