"""The table, the file and the picture."""

import shutil
import subprocess
from pathlib import Path
from xml.etree import ElementTree

import pytest

import tvmsched as ts
from tests.nets import Net, devices_of, small_cnn


@pytest.fixture(scope="module")
def proto():
    return small_cnn()[1]


@pytest.fixture(scope="module")
def model(proto):
    return ts.compile(proto, pin={"*": "cpu", "body": "cpu:1"})


def test_the_table(model):
    size = 24 * 30 * 30 * 4
    rows = [(x.nodes, str(x.device), x.reason, x.bytes_copied) for x in model.placement[:4]]
    assert rows == [
        (("stem", "relu"), "cpu:0", "pinned by '*'", 0),
        ((), "cpu:1", "copy from cpu:0", size),
        (("body",), "cpu:1", "pinned", 0),
        ((), "cpu:0", "copy from cpu:1", size),
    ]
    lines = str(model.placement).splitlines()
    milliseconds = f"{model.placement[1].seconds * 1e3:.3f}"
    assert lines[2].split() == [
        "1",
        "cpu:1",
        milliseconds,
        "86,400",
        "copy",
        "from",
        "cpu:0",
        "(copy)",
    ]
    assert lines[-2] == "4 kernels, 2 copies of 172,800 bytes"


def test_a_placement_can_be_handed_back(proto, model):
    assert devices_of(ts.compile(proto, pin=model.placement)) == devices_of(model)
    edited = model.placement.pins | {"head": "cpu:2"}
    assert devices_of(ts.compile(proto, pin=edited)) == edited


@pytest.mark.parametrize("ending", ["\n", "\r\n"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_the_file_is_read_as_people_save_it(proto, model, tmp_path, encoding, ending):
    model.placement.save(path := tmp_path / "où.toml")
    text = path.read_text().replace('"head" = "cpu:0"', '"head" = "CPU:2"')
    path.write_bytes(text.replace("\n", ending).encode(encoding))
    assert devices_of(ts.compile(proto, pin=path)) == devices_of(model) | {"head": "cpu:2"}


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"relu" = "cpu:0"', '"relu" = "tpu"', "line 8: 'relu' is pinned to an unknown device"),
        ('"relu" =', '"rleu" =', "line 8: the pin 'rleu' matches no node: did you mean 'relu'"),
        ('"relu" = "cpu:0"', '"relu" = cpu:0', "line 8, column 10"),
        ('"relu" = "cpu:0"', 'a.relu = "cpu:0"', "line 8: put name and device in quotes"),
        ('"relu" =', '"stem" =', "line 8.*write each key once"),
        ("[pin]", "", r"line \d+: .* entries go under \[pin\]"),
        ("version = 1", "", "starts with `version = 1`"),
        ("version = 1", "version = 2", "format version 2.*upgrade"),
        ("Relu", "\udcff", "line 8: it is not text"),
    ],
)
def test_a_mistake_in_the_file_has_its_place(proto, model, tmp_path, old, new, message):
    model.placement.save(path := tmp_path / "placement.toml")
    path.write_bytes(path.read_text().replace(old, new).encode(errors="surrogateescape"))
    with pytest.raises(ts.Error, match=f"placement.toml.*{message}"):
        ts.compile(proto, pin=path)


def test_format_version_1_opens(proto):
    model = ts.compile(proto, pin=Path(__file__).with_name("version1.toml"))
    assert [node for node, on in devices_of(model).items() if on == "cpu:1"] == ["body"]


def test_the_file_keeps_a_pin_that_fell_back(proto, tmp_path):
    with pytest.warns(ts.FallbackWarning):
        ts.compile(proto, pin={"pool": "cuda:63"}).placement.save(tmp_path / "p.toml")
    assert '"pool" = "cuda:63"  # GlobalAveragePool; on cpu:0' in (tmp_path / "p.toml").read_text()


def test_the_picture_colours_devices_and_marks_copies(model, tmp_path):
    model.placement.draw(tmp_path / "p.svg")
    groups = ElementTree.parse(tmp_path / "p.svg").findall("{*}g")
    boxes = {group.findtext("{*}title"): group.find("{*}rect").attrib for group in groups}
    assert boxes["stem, relu"]["fill"] == boxes["skip, pool"]["fill"] != boxes["body"]["fill"]
    assert [name for name, box in boxes.items() if "stroke-dasharray" in box] == ["86,400 bytes"]
    model.placement.draw(tmp_path / "p.dot")
    edges = [x.split()[:3:2] for x in (tmp_path / "p.dot").read_text().splitlines() if "->" in x]
    assert [b.strip(";") for a, b in edges if a == "n1"] == ["n2", "n5"]  # the copy, and the skip
    with pytest.raises(ts.InputError, match=r"\.svg or \.dot"):
        model.placement.draw(tmp_path / "p.png")


def test_any_name_stays_text(tmp_path):
    net, name = Net(), 'a"b\\<i>&amp;\n\x00 层]]>'
    y = net.Neg(net.input((2,), name), name=name)
    placement = net.check(y, pin={name: "cpu:1"}).placement
    placement.save(tmp_path / "p.toml")
    assert devices_of(net.check(y, pin=tmp_path / "p.toml")) == {name: "cpu:1"}
    placement.draw(tmp_path / "p.svg")
    assert ascii(name) in ElementTree.parse(tmp_path / "p.svg").getroot().itertext()
    placement.draw(tmp_path / "p.dot")
    if shutil.which("dot"):
        subprocess.run(["dot", "-Tsvg", tmp_path / "p.dot"], check=True, capture_output=True)
