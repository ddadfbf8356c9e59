"""The placement's page, in Chromium, and the width of its table."""

import os
import shutil
import warnings

import numpy as np
import onnx.parser
import pytest
from rich.cells import cell_len

import tvmsched as ts
from tests import networks
from tests.nets import Net
from tvmsched import llm
from tvmsched.partition import page

_QUIET = """--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking
    --disable-component-update --disable-sync --window-size=1100,900""".split()
_CUT = """return [document.documentElement, ...document.querySelectorAll('.row > *, td')]
    .filter(x => x.scrollWidth > x.clientWidth + 1).length"""


class Browser:
    def __init__(self, driver, folder):
        self.driver, self._path = driver, folder / "plan.html"

    def open(self, placement):
        placement.draw(self._path)
        self.driver.get(self._path.as_uri())

    def find(self, selector):
        return self.driver.find_element("css selector", selector)

    def rows(self, selector):
        """The cells of the rows that can be seen."""
        script = """return [...document.querySelectorAll(arguments[0])]
            .filter(x => x.checkVisibility())
            .map(x => [...x.children].map(y => y.innerText.trim()))"""
        return self.driver.execute_script(script, selector)

    def check_whole(self):
        """Nothing is cut off, fetched, refused or thrown."""
        self.find("#unfold").click()
        assert self.driver.execute_script(_CUT) == 0
        assert self.driver.execute_script("return performance.getEntriesByType('resource')") == []
        assert self.driver.get_log("browser") == []


@pytest.fixture(scope="module")
def browser(tmp_path_factory):
    webdriver = pytest.importorskip("selenium.webdriver")
    if not (shutil.which("chromium") and shutil.which("chromedriver")):
        pytest.skip("it needs chromium and chromedriver")
    options, folder = webdriver.ChromeOptions(), tmp_path_factory.mktemp("browser")
    options.binary_location = shutil.which("chromium")
    for flag in (*_QUIET, f"--user-data-dir={folder}", *["--no-sandbox"] * (os.geteuid() == 0)):
        options.add_argument(flag)
    service = webdriver.ChromeService(shutil.which("chromedriver"))
    with webdriver.Chrome(options, service) as driver:
        yield Browser(driver, folder)


def _width(text):
    return max(map(cell_len, str(text).splitlines()))


@pytest.mark.thorough
def test_resnet50(browser):
    net, proto = networks.resnet50(64)
    ends, block = np.cumsum([3, 4, 6, 3]), 0
    for number, node in enumerate(proto.graph.node):
        stage = int(np.searchsorted(ends, block, "right"))
        module = f"encoder/stages.{stage}/layers.{block}" if number > 3 and stage < 4 else "ends"
        node.name = f"/resnet/{module}/a_long_name_of_a_layer.{number}/{node.op_type}"
        block += node.op_type == "Relu" and proto.graph.node[number - 1].op_type == "Add"
    pin = {"*": "cpu", "*/stages.1/*": "cpu:1"}
    model = ts.compile(proto, pin=pin, memory={"cpu:1": "32MiB"})
    placement, profile = model.placement, model.profile(**net.feed)
    assert max(_width(placement), _width(profile)) <= 100
    browser.open(placement)

    stages = {x[0].split()[0]: x for x in browser.rows("summary") if "stages." in x[0]}
    assert [x[1] for x in stages.values()] == ["cpu:0", "cpu:1", "cpu:0", "cpu:0"]
    assert stages["stages.1"][4:] == ["262,144 B", "cpu:1 (pinned by '*/stages.1/*')"]
    assert len(browser.rows(".row")) < 12
    devices = browser.rows("tr")
    assert devices[2][-1].endswith(f"{model.memory['cpu:1'] / (32 << 20):.0%} of 32.0 MiB")
    script = "return [...document.querySelectorAll('td .chip')].map(x => x.style.background)"
    assert len(set(browser.driver.execute_script(script))) == 2

    browser.find("input").send_keys("COPY of")
    copies = [
        f"{i} copy of {x.bytes_copied:,} bytes" for i, x in enumerate(placement) if not x.nodes
    ]
    assert [x[0] for x in browser.rows(".step")] == copies
    assert browser.find("output").text == f"2 of {len(placement)} steps"
    browser.find("input").send_keys("\b" * 7)
    assert len(browser.rows(".row")) < 12

    browser.check_whole()
    rows = sorted(browser.rows(".step"), key=lambda x: int(x[0].split()[0]))
    for row, step, timed in zip(rows, placement, profile, strict=True):
        assert (row[0].splitlines()[1:], row[1], row[5]) == (
            [*step.nodes],
            timed.device,
            step.reason,
        )
        for text, seconds in zip(row[2:4], (step.seconds, timed.seconds), strict=True):
            number, unit = text.split()
            assert float(number) * {"ms": 1e-3, "µs": 1e-6}[unit] == pytest.approx(
                seconds, abs=6e-6
            )


@pytest.mark.thorough
def test_a_language_model_of_30_layers(browser, smollm):
    options = {"devices": ["cpu:1", "cpu:0"], "memory": {"cpu:1": "40MiB"}}
    lm = llm.load(smollm, weights="int4", costs={"cpu:1": {"gflops": 2000}}, **options)
    placement = lm.placement
    assert _width(placement) <= 100
    browser.open(placement)
    assert [x[0].split()[0] for x in browser.rows("summary") if "layers" in x[0]] == [
        f"layers.{i}" for i in range(30)
    ] * 2
    assert all(x[3].endswith("s") for x in browser.rows("summary"))
    browser.find("input").send_keys("layers.17.mlp.down_proj")
    steps = (*placement.prompt, *placement.decoding)
    found = sum("layers.17.mlp.down_proj" in step.nodes for step in steps)
    assert len(browser.rows(".step")) == found >= 2
    browser.check_whole()


@pytest.mark.thorough
def test_names_stay_text(browser):
    net, name = Net(), "</script><img src=x onerror=alert(1)>&amp;$name\"'层" + "w" * 300
    y = net.Exp(net.Neg(net.input((2,)), name=f"{name}/a"), name=f"{name}/b")
    (proto := net.model(y)).graph.name = "<script>alert(2)</script>"
    browser.open(ts.compile(proto, pin={"*": "cpu", f"{name}/b": "cpu:1"}).placement)
    assert (
        browser.driver.execute_script("return document.querySelectorAll('img, script').length") == 1
    )
    assert browser.rows("summary")[0][0] == f"{name} 3 steps"
    browser.find("input").send_keys("<img")
    assert len(browser.rows(".step")) == 2
    browser.check_whole()


def test_what_cannot_be_measured_says_so(tmp_path):
    text = """<ir_version: 10, opset_import: ["": 18]> g (bool on, float[4] x) => (y) {
        y = Loop(, on, x) <body = b (int64 i, bool c, float[4] a) => (bool d, float[4] e) {
            d = Identity(c)  e = Neg(a) }> }"""
    model, path = ts.compile(onnx.parser.parse_model(text)), tmp_path / "plan.html"
    model.placement.draw(path)  # on made-up inputs it would never end
    assert "call model.profile first" in path.read_text()
    model.profile(np.array(False), np.ones(4, np.float32))
    model.placement.draw(path)
    assert "latest profile" in path.read_text()
    assert "&ndash;" not in path.read_text()

    net = Net()
    with pytest.warns(ts.FallbackWarning):
        model = net.check(net.Neg(net.input((2,))), devices="cuda:7", memory={"cuda:7": "1MB"})
    model.intended_placement.draw(path)
    assert "&ndash;" in path.read_text()


def test_a_model_in_several_subgraphs_has_a_page(tmp_path):
    net = Net()
    found = net.NonZero(net.Relu(net.input((9,))))
    net.check(net.Neg(found), net.Abs(found), net.Exp("x0")).placement.draw(tmp_path / "p.html")
    assert "NonZero" in (tmp_path / "p.html").read_text()


@pytest.mark.parametrize(
    ("name", "module"),
    [
        ("/net/stages.0/conv/Conv_1", ("net", "stages.0", "conv")),
        ("encoder.layer.3.attention@addmm_2", ("encoder", "layer.3", "attention")),
        ("layers.10.mlp.up_proj", ("layers.10", "mlp")),
        ("Conv_3", ()),
    ],
)
def test_modules_are_read_from_names(name, module):
    assert page._module(name) == module


@pytest.mark.parametrize("name", ["层" * 80, "a/" * 90, "short"])
def test_the_table_fits_100_columns(name):
    net = Net()
    y = net.Exp(net.Neg(net.input((2,)), name=name), name=f"{name}2")
    with warnings.catch_warnings(action="ignore"):
        model = net.check(y, pin={f"{name}*": "cuda:7"})
    for table in (model.placement, model.intended_placement, model.profile(**net.feed)):
        assert _width(table) <= 100
        assert name[-20:] in str(table)
