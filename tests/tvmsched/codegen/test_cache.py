import os

import numpy as np
import pytest

import tvmsched as ts
from schedules import hardware
from tests.nets import Net, assert_close, python, reference, small_cnn
from tvmsched.codegen import cache
from tvmsched.compiler import pipeline
from tvmsched.runtime.formats import build


@pytest.fixture
def builds(monkeypatch):
    """Counts the plans that are built rather than found."""
    calls, original = [], pipeline.build_plan
    monkeypatch.setattr(pipeline, "build_plan", lambda *args: calls.append(1) or original(*args))
    return calls


def _check(seed=0):
    net, proto = small_cnn(seed)
    assert_close(ts.compile(proto)(**net.feed), reference(proto, net.feed))


def test_other_weights_reuse_the_code_but_not_the_numbers(cache_dir, builds):
    _check(seed=0)
    _check(seed=1)
    assert len(builds) == 1


def test_with_no_home_directory_the_cache_lasts_for_the_process(tmp_path):
    script = """
        import os, pwd, sys
        pwd.getpwuid = {}.__getitem__
        for name in ("HOME", "XDG_CACHE_HOME", "TVMSCHED_CACHE_DIR"):
            os.environ.pop(name, None)
        import topi_ext, tvmsched as ts
        from tests.nets import Net

        net = Net()
        y = net.MatMul(net.input(net.random(2, 64)), net.weight(64, 64))
        for device in ["cpu", "opencl"][: 1 + ts.device("opencl").exist]:
            net.check(y, devices=[device], fallback=None)
        os.environ["TVMSCHED_CACHE_DIR"] = "~/cache"
        net.check(y)
    """
    python(script, TMPDIR=str(tmp_path))
    assert not list(tmp_path.rglob("*.tvmc"))
    assert not os.path.exists("~")


def test_constants_in_the_code_are_in_the_key(cache_dir):
    one = np.float32(1)
    for factor in (one, np.nextafter(one, 2 * one), np.inf, -np.inf, np.nan, 0.0, -0.0):
        net = Net()
        (result,) = net.run(net.Mul(net.input(np.ones(3, np.float32)), np.float32(factor)))
        assert result.tobytes() == np.full(3, factor, np.float32).tobytes()


def test_the_cpu_and_the_build_are_in_the_key(cache_dir, builds, monkeypatch):
    _check()
    smaller = hardware.Cpu(hardware.host_cpu().isa, 1 << 10, 1 << 14)
    monkeypatch.setattr(hardware, "host_cpu", lambda: smaller)
    _check()
    monkeypatch.setattr(build, "fingerprint", lambda: "another release")
    _check()
    assert len(builds) == 3


@pytest.mark.parametrize("damage", ["empty", "cut", "flipped", "swapped"])
@pytest.mark.sampled(4)
def test_damaged_entries_are_rebuilt(damage, cache_dir, builds):
    _check()
    entries = {path: path.read_bytes() for path in cache_dir.iterdir()}
    others = [*list(entries.values())[1:], next(iter(entries.values()))]
    for (path, data), other in zip(entries.items(), others, strict=True):
        flipped = data[:200] + bytes([data[200] ^ 1]) + data[201:]
        choices = {"empty": b"", "cut": data[:-9], "flipped": flipped, "swapped": other}
        path.write_bytes(choices[damage])
    _check()
    _check()
    assert len(builds) == 2


def test_a_cache_that_cannot_be_written(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("TVMSCHED_CACHE_DIR", str(tmp_path / "file" / "cache"))
    _check()


def test_trimming_drops_the_least_recently_used(cache_dir, monkeypatch):
    for age, name in enumerate("abc"):
        cache.put(name, None, [bytes(10_000)])
        os.utime(cache_dir / f"{name}.tvmc", (age, age))
    (cache_dir / "notes.txt").write_bytes(bytes(100_000))
    cache.get("a")
    monkeypatch.setenv("TVMSCHED_CACHE_LIMIT", "plenty")
    with pytest.raises(ts.InputError, match="TVMSCHED_CACHE_LIMIT is bytes"):
        cache.trim()
    monkeypatch.setenv("TVMSCHED_CACHE_LIMIT", "25000")
    cache.trim()
    assert sorted(path.stem for path in cache_dir.iterdir()) == ["a", "c", "notes"]
