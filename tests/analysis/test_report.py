"""The report, in a real browser."""

import shutil
from pathlib import Path

import numpy as np
import pytest
from selenium import webdriver
from selenium.webdriver.common.keys import Keys
from selenium.webdriver.support.ui import Select, WebDriverWait

import sweep
from sweep.presentation.report.candidates import page_data
from sweep.presentation.report.page import render
from tests.cases import LLAMA

ODD = "</script><img src=x onerror=alert(1)>"
GRID = LLAMA | {"gpu": ["h200-sxm", "b200", "mi300x", ODD], "gpus": {ODD: {"base": "h100-sxm"}}}
GRID |= {"tp": [1, 2, 4], "batch_size": [1, 4, 16, 64, 128], "input_tokens": [512, 4096]}
GRID |= {"output_tokens": 256, "tpot_limit": 0.08}


@pytest.fixture(scope="module")
def browser():
    if not (driver := shutil.which("chromedriver")):
        pytest.skip("there is no browser: install Chromium and chromedriver")
    options = webdriver.ChromeOptions()
    for flag in ("--headless", "--no-sandbox", "--disable-dev-shm-usage"):
        options.add_argument(flag)
    with webdriver.Chrome(options, webdriver.ChromeService(driver)) as chrome:
        yield chrome


@pytest.fixture(scope="module")
def report(tmp_path_factory):
    path = tmp_path_factory.mktemp("report") / "report.html"
    path.write_text(render(sweep.run(**GRID), "report.nc"), encoding="utf-8")
    return path


def opened(browser, path):
    browser.get(Path(path).resolve().as_uri())
    WebDriverWait(browser, 60).until(lambda b: b.execute_script("return Boolean(window.explorer)"))
    return lambda selector: browser.find_element("css selector", selector)


def cheapest(**changes):
    front = sweep.pareto(sweep.run(**GRID | changes)).sort_values("cost_per_million_tokens")
    best = front.iloc[0]
    return f"{best.gpu}, tp {best.tp}, batch {best.batch_size}"


def test_the_answer_follows_the_controls_as_pareto_would(browser, report):
    find = opened(browser, report)
    assert find("#recommended").text == cheapest(input_tokens=512)
    Select(find("select")).select_by_index(1)
    find("#tpot").send_keys("20")
    changes = {"input_tokens": 4096, "tpot_limit": 0.02}
    assert find("#recommended").text == cheapest(**changes)
    find("[aria-label='Price of mi300x']").send_keys("0.1")
    changes["gpus"] = GRID["gpus"] | {"mi300x": {"price": 0.1}}
    assert find("#recommended").text == cheapest(**changes)
    find("#gpus div:last-child [type=checkbox]").send_keys(Keys.SPACE)
    assert find("#recommended").text == cheapest(**changes, gpu=["h200-sxm", "b200", ODD])
    find("#tpot").send_keys("0")
    assert "Nothing was computed beyond" in find("#missing").text


def test_a_row_opens_its_details_and_text_stays_text(browser, report):
    find = opened(browser, report)
    find("#table tbody tr:last-child button").send_keys(Keys.ENTER)
    assert "vllm serve" in find("#command").text and "(80% interval): TPOT" in find("#bars").text
    assert ODD in find("#table").text
    assert not browser.find_elements("css selector", "img[src=x]")
    assert browser.execute_script("return asCsv([['=1+1', 2]])") == '"\'=1+1",2\r\n'


@pytest.mark.parametrize("width", [400, 1400])
def test_nothing_hides_behind_a_scroll_bar(browser, report, width):
    size = {"width": width, "height": 900, "deviceScaleFactor": 1, "mobile": False}
    browser.execute_cdp_cmd("Emulation.setDeviceMetricsOverride", size)
    opened(browser, report)
    assert browser.execute_script("return document.documentElement.scrollWidth") <= width
    assert report.stat().st_size < 10e6


def test_a_saved_plan(browser, cli):
    table = sweep.plan(model="qwen3-32b", gpu=["h100-sxm", "b200"], out="plan.nc")
    assert cli("report plan.nc").code == 0
    find = opened(browser, "plan.html")
    assert find("#recommended").text.startswith(table.gpu[0])
    assert f"{table.cost_per_million_tokens[0]:.3g}" in find("#why").text


def test_a_prefill_gpu_is_priced_from_each_cases_own_list():
    pools = {"serving": "disaggregated", "gpu": "h200-sxm", "prefill_gpu": "b200", "tp": 2}
    lengths = {"input_tokens": 2048, "output_tokens": 256, "batch_size": 16}
    result = sweep.run(**LLAMA, **pools, **lengths, price_list=["on-demand", "owned"])
    shown = {name: np.array(values) for name, values in page_data(result, 10)[0]["numbers"].items()}
    costs = shown["own"] * shown["price"] + shown["other"] * shown["other_price"]
    assert costs == pytest.approx(result.cost_per_million_tokens.values, rel=1e-4)
