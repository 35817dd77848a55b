"""The report, in a real browser."""

import base64
import re
import shutil
from pathlib import Path

import numpy as np
import pytest
from pytest import approx
from selenium import webdriver
from selenium.webdriver.common.action_chains import ActionChains
from selenium.webdriver.common.keys import Keys
from selenium.webdriver.support.ui import Select, WebDriverWait

import sweep
from sweep.presentation.report import data, page
from sweep.results.ranking import goal
from sweep.results.summary import best_of_each
from tests.cases import LLAMA, ROOT

pytestmark = pytest.mark.study

ODD = "</script><img src=x onerror=alert(1)>"
GPUS = ["h200-sxm", "b200", "mi300x", "rubin", ODD]
GRID = LLAMA | {"gpu": GPUS, "gpus": {ODD: {"base": "h100-sxm"}}}
GRID |= {"tp": [1, 2, 4], "batch_size": [1, 4, 16, 64, 128], "input_tokens": [512, 4096]}
GRID |= {"output_tokens": 256, "tpot_limit": 0.08}
FLEET = ROOT / "grids" / "chat-fleet.toml"
SMALL = {"model": "llama-3.1-8b", "gpu": ["h100-sxm", "b200"], "tp": [1, 2]}
SMALL |= {"input_tokens": 1000, "output_tokens": 200}
PLAN = {"model": "qwen3-32b", "gpu": ["h100-sxm", "b200", "mi300x"], "request_rate": 50}


@pytest.fixture(scope="module")
def browser():
    """A German one, whose decimal mark is a comma."""
    if not (driver := shutil.which("chromedriver")):
        pytest.skip("there is no browser: install Chromium and chromedriver")
    options = webdriver.ChromeOptions()
    for flag in ("--headless", "--no-sandbox", "--disable-dev-shm-usage", "--lang=de-DE"):
        options.add_argument(flag)
    with webdriver.Chrome(options, webdriver.ChromeService(driver)) as chrome:
        chrome.execute_cdp_cmd("Emulation.setLocaleOverride", {"locale": "de-DE"})
        yield chrome


def written(result, folder):
    path = Path(folder, "report.html").resolve()
    path.write_text(page.render(result, "report.nc"), encoding="utf-8")
    return path


@pytest.fixture(scope="module")
def batches(tmp_path_factory):
    return written(sweep.run(**GRID), tmp_path_factory.mktemp("batches"))


@pytest.fixture(scope="module")
def fleet(tmp_path_factory):
    return written(sweep.run(FLEET), tmp_path_factory.mktemp("fleet"))


class Page:
    """A report as its reader has it."""

    def __init__(self, browser, path, width=1400):
        self.browser = browser
        size = {"width": width, "height": 800, "deviceScaleFactor": 1, "mobile": False}
        browser.execute_cdp_cmd("Emulation.setDeviceMetricsOverride", size)
        browser.get("about:blank")
        browser.get(Path(path).resolve().as_uri())
        self.wait("return Boolean(window.explorer)")

    def wait(self, script):
        WebDriverWait(self.browser, 60).until(lambda _: self.run(script))

    def run(self, script, *arguments):
        return self.browser.execute_script(script, *arguments)

    def find(self, selector):
        return self.browser.find_element("css selector", selector)

    def __getitem__(self, name):
        return self.find(f"#{name}").text

    def field(self, name):
        return self.run("return document.getElementsByName(arguments[0])[0]", name)

    def type(self, name, text):
        self.field(name).send_keys(Keys.CONTROL, "a")
        self.field(name).send_keys(Keys.DELETE, str(text), Keys.TAB)

    def choose(self, name, text):
        Select(self.field(f"for {name}")).select_by_visible_text(text)

    def fault(self, name):
        return self[self.field(name).get_attribute("aria-describedby")]

    @property
    def best(self):
        return self.run("return explorer.rows[0]")

    def is_in_view(self, name):
        top = self.run("return find(arguments[0]).getBoundingClientRect().top", name)
        return -1 <= top < 700


def terminals(grid, prices, **changes):
    """The row that the summary of this run leads with, and its cost."""
    own = {name: {"price": price} for name, price in prices.items()}
    result = sweep.run(grid, gpus=own, **changes)
    rows = best_of_each(result, goal(result), 1)
    return (None, None) if rows.empty else (rows.iloc[0], rows[goal(result)][0])


def edited(shown, seed, gpus):
    """Type seeded prices and SLOs. Return the prices, and the SLOs as parameters."""
    random = np.random.default_rng(seed)
    prices = {gpu: round(random.uniform(0.5, 9), 2) for gpu in gpus}
    tpot, ttft = int(random.integers(8, 50)), int(random.integers(10, 99)) / 100
    typed = {"tpot": tpot, "ttft": ttft} | {f"price {gpu}": v for gpu, v in prices.items()}
    for name, value in typed.items():
        shown.type(name, value)
    return prices, {"tpot_limit": tpot / 1000, "ttft_limit": ttft}


def test_the_answer_for_given_batches_is_the_terminals(browser, batches):
    shown = Page(browser, batches)
    for seed in range(8):
        tokens = (512, 4096)[seed % 2]
        shown.choose("input_tokens", f"{tokens:,}")
        prices, limits = edited(shown, seed, GPUS[:4])
        row, cost = terminals(GRID, prices, input_tokens=tokens, **limits)
        assert (
            shown["detail-name"] == f"Recommended: {row.gpu}, tp {row.tp}, batch {row.batch_size}"
        )
        assert shown.best["goal"] == approx(cost, rel=1e-5)
        assert f"--max-num-seqs {row.batch_size} " in shown["command"]


def test_the_answer_for_a_searched_fleet_is_the_terminals(browser, fleet):
    shown = Page(browser, fleet)
    for seed in range(8):
        workload = ("chat", "relaxed")[seed % 2]
        shown.choose("workload", workload)
        prices, limits = edited(shown, seed, ["h100-sxm", "h200-sxm", "b200", "mi300x"])
        row, cost = terminals(FLEET, prices, workload=workload, **limits)
        assert shown["recommended"].startswith(f"Use {row.fleet_gpus:,.0f} {row.gpu} GPUs (")
        assert shown.best["goal"] == approx(cost, rel=1e-5)


@pytest.mark.parametrize(("workload", "tpot"), [("relaxed", 80), ("chat", 49.9), ("chat", 23.7)])
def test_a_limit_between_two_rungs_costs_a_little_more_at_most(browser, fleet, workload, tpot):
    shown = Page(browser, fleet)
    shown.choose("workload", workload)
    shown.type("tpot", tpot)
    _, cost = terminals(FLEET, {}, workload=workload, tpot_limit=tpot / 1000)
    assert 0.9999 * cost <= shown.best["goal"] <= 1.05 * cost


def test_the_first_screen_says_what_to_buy(browser, fleet):
    shown = Page(browser, fleet, width=400)
    row, cost = terminals(FLEET, {}, workload="chat")
    said = re.fullmatch(
        r"Use (\d+) b200 GPUs \((\d+) to (\d+)\), for (\d+) USD per hour \(\d+ to \d+\)\.",
        shown["recommended"],
    )
    gpus, low, high, dollars = map(int, said.groups())
    assert low < gpus == row.fleet_gpus < high and dollars == round(cost)
    assert f"Run {row.replicas:.0f} replicas on {row.tp} GPUs each with vLLM" in shown["setup"]
    assert "were measured" in shown["evidence"] and shown.is_in_view("evidence")
    assert shown["command"].startswith(f"# Start {row.replicas:.0f} replicas")


@pytest.mark.parametrize("typed", ["3,40", "3.40", " $3,4 ", "3,4 USD"])
def test_a_price_as_people_type_it(browser, batches, typed):
    shown = Page(browser, batches)
    assert shown.run("return (1.5).toLocaleString()") == "1,5"
    shown.type("price b200", typed)
    shown.type("tpot", "7,5")
    assert shown["edits"] == "Edited on this page: TPOT 7.5 ms; b200 at 3.4 USD per hour."


@pytest.mark.parametrize(
    ("name", "typed", "message"),
    [
        ("price b200", "-3", "above 0"),
        ("price b200", "0", "above 0"),
        ("price b200", "1,250", "1250 or 1.250"),
        ("price b200", "cheap", "one number"),
        ("ttft", "1.2.3", "one number"),
        ("tpot", "200", "Nothing was computed beyond 80 ms"),
    ],
)
def test_a_bad_entry_gets_a_message_and_changes_nothing(browser, batches, name, typed, message):
    shown = Page(browser, batches)
    before = shown["answers"]
    shown.type(name, typed)
    assert message in shown.fault(name) and shown["answers"] == before and not shown["edits"]
    shown.type(name, "")
    assert not shown.fault(name)


def test_arrows_and_the_wheel_do_not_edit(browser, batches):
    shown = Page(browser, batches)
    field = shown.field("price b200")
    field.send_keys("3", Keys.ARROW_UP)
    ActionChains(browser).move_to_element(field).scroll_by_amount(0, -100).perform()
    assert field.get_attribute("value") == "3"


def test_without_an_answer_it_names_the_nearest_that_works(browser, batches):
    shown = Page(browser, batches)
    shown.type("tpot", 0.5)
    assert shown["recommended"] == "No configuration here meets TPOT 0.5 ms."
    nearest = re.fullmatch(r"The nearest that works is TPOT (.*) ms\.", shown["setup"])[1]
    fastest = sweep.run(GRID, input_tokens=512).tpot.min().item()
    assert 1 <= float(nearest) / 1000 / fastest < 1.01
    shown.type("tpot", nearest)
    assert shown["recommended"].startswith("Use ")
    shown.type("tpot", "")
    for gpu in GPUS:
        shown.field(f"use {gpu}").send_keys(Keys.SPACE)
    assert "switched off" in shown["recommended"] and not shown["answers"]


def test_the_cautions_and_the_print_follow_the_edits(browser, batches):
    shown = Page(browser, batches)
    assert "Give a price to rank rubin" in shown["cautions"] and "were" in shown["evidence"]
    shown.type("price rubin", "1,25")
    shown.type("tpot", 30)
    assert "rubin" in shown["recommended"] and "Extrapolated" in shown["evidence"]
    browser.execute_cdp_cmd("Emulation.setEmulatedMedia", {"media": "print"})
    printed = shown.find("body").text
    browser.execute_cdp_cmd("Emulation.setEmulatedMedia", {"media": ""})
    assert "rubin at 1.25 USD per hour" in printed and "SLOs on the mean: TPOT 30 ms" in printed
    assert shown["recommended"] in printed
    assert not re.search("80 ms|No price is known|Give a price|Reset", printed)
    assert base64.b64decode(browser.print_page()).startswith(b"%PDF")


def test_a_memory_warning_belongs_to_its_point(browser, tmp_path):
    grid = LLAMA | {"gpu": ["h100-sxm", "h200-sxm"], "input_tokens": 512, "output_tokens": 64}
    result = sweep.run(grid, batch_size=2, max_batched_tokens=1024, memory_utilization=0.91)
    spare = (result.pipe(sweep.run, outputs=["kv_capacity"]).kv_capacity - result.kv_memory) / 2**30
    assert 0 < spare[0] < 3 < spare[1]
    shown = Page(browser, written(result, tmp_path))
    shown.type("price h100-sxm", 0.1)
    assert f"memory is tight, with {spare[0]:.1f} GiB" in shown["cautions"]
    shown.type("price h100-sxm", 99)
    assert "memory is tight" not in shown.find("body").text


def test_edits_survive_a_reload_and_go_with_back_or_reset(browser, batches):
    shown = Page(browser, batches)
    first = shown["explorer"]
    shown.choose("input_tokens", "4,096")
    shown.field(f"use {ODD}").send_keys(Keys.SPACE)
    second = shown["explorer"]
    shown.type("price mi300x", "0,25")
    third = shown["explorer"]
    browser.refresh()
    shown.wait("return Boolean(window.explorer)")
    assert shown["explorer"] == third != second != first
    browser.back()
    shown.wait("return !document.getElementsByName('price mi300x')[0].value")
    assert shown["explorer"] == second
    shown.find("#undo").click()
    assert shown["explorer"] == first and browser.current_url.endswith("#")


def test_a_pick_is_in_view_and_stays_through_edits(browser, batches):
    shown = Page(browser, batches)
    shown.find("#table tbody tr:last-child button").send_keys(Keys.ENTER)
    picked = shown["detail-name"]
    assert picked.startswith("Your pick: rubin") and shown.is_in_view("detail")
    assert "(80% interval): TPOT" in shown["detail-text"]
    shown.type("price b200", 1)
    assert shown["detail-name"] == picked
    shown.field("use rubin").send_keys(Keys.SPACE)
    assert shown["detail-name"] == f"{picked} (ruled out by your edits)"


def test_a_chart_takes_a_click_and_the_keyboard(browser, fleet):
    shown = Page(browser, fleet)
    traces = {each["name"]: each["y"] for each in shown.run("return find('front').data")}
    assert traces["recommended"] == [shown.best["goal"]]
    assert max(map(max, traces.values())) <= 10 * shown.best["goal"]
    shown.find("#front").send_keys(Keys.ARROW_RIGHT, Keys.ARROW_RIGHT)
    assert "TPOT 50 ms" not in shown["front-point"] and "Your pick" in shown["detail-name"]
    shown.find("#front").send_keys(Keys.ENTER)
    assert browser.switch_to.active_element == shown.find("#detail")

    point = shown.find("#front .trace:first-child .point:last-child")
    shown.run("arguments[0].scrollIntoView({block: 'end'}); scrollBy(0, 60)", point)
    before = shown["command"]
    ActionChains(browser).move_to_element(point).pause(0.3).click().perform()
    shown.wait("return document.activeElement.id === 'detail'")
    assert shown["command"] != before and shown.is_in_view("detail")


def test_copy(browser, batches):
    shown = Page(browser, batches)
    shown.find("#copy").click()
    shown.wait("return find('copy').textContent === 'Copied'")
    shown.run("document.body.append(make('textarea', {id: 'pasted'}))")
    shown.find("#pasted").send_keys(Keys.CONTROL, "v")
    assert shown.find("#pasted").get_attribute("value") == shown["command"]


def test_text_stays_text(browser, batches):
    shown = Page(browser, batches)
    assert ODD in shown["table"] and not browser.find_elements("css selector", "img[src=x]")
    assert shown.run("return asCsv([['=1+1', 2]])") == '"\'=1+1",2\r\n'


@pytest.mark.parametrize("width", [400, 1400])
def test_it_fits_the_screen(browser, fleet, width):
    shown = Page(browser, fleet, width)
    assert shown.run("return document.documentElement.scrollWidth") <= width
    assert shown.find("#table tbody th").size["height"] < 50
    layout = shown.run("return find('front').layout")
    assert not layout["dragmode"] and layout["xaxis"]["fixedrange"]


def test_it_opens_on_an_answer_and_explains_a_case_without(browser, tmp_path):
    grid = GRID | {"gpu": "h200-sxm", "input_tokens": 512, "tpot_limit": [0.002, 0.03, 0.06]}
    shown = Page(browser, written(sweep.run(grid), tmp_path))
    assert "TPOT 30 ms" in shown["demand"] and shown["recommended"].startswith("Use ")
    shown.choose("tpot_limit", "2 ms")
    assert "the quickest takes" in shown["setup"]


def test_a_page_that_is_cut_to_size_answers_every_choice(browser, tmp_path, monkeypatch):
    grid = GRID | {"gpu": ["h200-sxm", "b200"], "batch_size": range(1, 257)}
    result = sweep.run(grid, input_tokens=[256, 512, 1024, 2048], output_tokens=[64, 256, 1024])
    monkeypatch.setattr(data, "MAX_CASES", 6)
    whole = page.render(result, "report.nc")
    packed = re.search(r'octet-stream">(.*?)<', whole)[1]
    monkeypatch.setattr(page, "MAX_BYTES", len(whole.encode()) - len(packed) * 3 // 4)
    path = written(result, tmp_path)
    shown = Page(browser, path)
    assert path.stat().st_size <= page.MAX_BYTES and "6 of the 12 sets" in shown["edits"]
    names = ("input_tokens", "output_tokens")
    inputs, outputs = ([o.text for o in Select(shown.field(f"for {n}")).options] for n in names)
    for pair in ((one, other) for one in inputs for other in outputs):
        at = {name: int(text.replace(",", "")) for name, text in zip(names, pair, strict=True)}
        for name, text in zip(names, pair, strict=True):
            shown.choose(name, text)
        assert shown.best["goal"] == approx(terminals(grid, {}, **at)[1], rel=1e-4)
    shown.type("tpot", 15)
    assert "computed in steps" in shown["cautions"]


@pytest.mark.parametrize(
    "changes",
    [
        {"engine": "ideal"},
        {"request_rate": 100, "tpot_limit": 0.03, "outputs": ["ttft", "tpot"]},
        {"request_rate": 100, "outputs": ["throughput_per_gpu", "tpot"]},
        {"serving": "disaggregated", "tpot_limit": 0.03, "ttft_limit": 1},
    ],
)
def test_without_an_edit_it_has_the_terminals_answer(browser, tmp_path, changes):
    shown = Page(browser, written(sweep.run(SMALL | changes), tmp_path))
    row, value = terminals(SMALL | changes, {})
    assert (shown.best["gpu"], shown.best["decode_gpus"]) == (row.gpu, row.tp)
    assert (shown.best["goal"], shown.best["tpot"]) == approx((value, row.tpot), rel=1e-4)


def test_a_result_without_latencies_takes_a_tighter_slo(browser, tmp_path):
    grid = SMALL | {"batch_size": [8, 32, 128], "outputs": ["cost_per_million_tokens"]}
    shown = Page(browser, written(sweep.run(grid), tmp_path))
    shown.type("tpot", 10)
    assert shown.best["goal"] == approx(terminals(grid, {}, tpot_limit=0.01)[1], rel=1e-4)


def test_many_numbers_keep_four_digits(browser, tmp_path, monkeypatch):
    monkeypatch.setattr(data, "MAX_EXACT", 10)
    shown = Page(browser, written(sweep.run(GRID, input_tokens=512), tmp_path))
    assert shown.best["goal"] == approx(terminals(GRID, {}, input_tokens=512)[1], rel=2e-4)


def test_every_point_has_the_command_that_explain_gives(browser, tmp_path):
    grid = {"model": "qwen3-30b-a3b", "gpu": "h200-sxm", "input_tokens": 512, "output_tokens": 64}
    grid |= {"tp": 2, "expert_parallel": True, "batch_size": [2, 5, 64]}
    for engine, ranks in (("trtllm", False), ("sglang", True)):
        own = grid | {"engine": engine, "attention_dp": ranks}
        shown = Page(browser, written(sweep.run(own), tmp_path))
        commands = dict(shown.run("return explorer.all.map((p) => [p.batch, command(p)])"))
        assert len(commands) == 3
        for batch, command in commands.items():
            assert command.endswith(sweep.explain(own, batch_size=batch).attrs["command"])


def test_a_prefill_gpu_has_a_price_of_its_own(browser, tmp_path):
    grid = LLAMA | {"serving": "disaggregated", "gpu": "h200-sxm", "prefill_gpu": "b200", "tp": 2}
    grid |= {"input_tokens": 2048, "output_tokens": 256, "batch_size": 16}
    shown = Page(browser, written(sweep.run(grid, price_list=["on-demand", "owned"]), tmp_path))
    shown.choose("price_list", "owned")
    assert shown.best["goal"] == approx(terminals(grid, {}, price_list="owned")[1], rel=1e-4)
    shown.type("price b200", 20)
    assert shown.best["goal"] == approx(
        terminals(grid, {"b200": 20}, price_list="owned")[1], rel=1e-4
    )


def test_a_saved_plan_keeps_its_order_and_its_rejections(browser, cli):
    table = sweep.plan(PLAN, percentile=99, out="plan.nc")
    assert cli("report plan.nc").code == 0
    shown, leaders = Page(browser, "plan.html"), table.drop_duplicates("gpu")
    first = table.iloc[0]
    size = f"{first.fleet_gpus:.0f} {first.gpu} GPUs"
    size += f" ({first.fleet_gpus_low:.0f} to {first.fleet_gpus_high:.0f})"
    assert shown["recommended"].startswith(f"Use {size}") and "met the SLOs" in shown["evidence"]

    def order():
        return shown.run("return explorer.rows.map((p) => [p.gpu, p.fleet_gpus])")

    planned = leaders[["gpu", "fleet_gpus"]].values.tolist()
    assert order() == planned
    shown.type("ttft", 1.99)
    shown.type(f"price {planned[-1][0]}", 50)
    assert order() == planned
    shown.type(f"price {planned[-1][0]}", 0.01)
    assert order() == [planned[-1], *planned[:-1]]

    fewest = table.groupby(["gpu", table.serving == "disaggregated"]).fleet_gpus.min()
    for gpu, split, gpus in shown.run(
        "return explorer.all.map((p) => [p.gpu, p.prefills > 0, p.fleet_gpus])"
    ):
        assert gpus >= fewest[gpu, split]
    shown.type("tpot", 15)
    assert shown.best["tpot"] <= 0.015 and "No simulation has confirmed" in shown["evidence"]
