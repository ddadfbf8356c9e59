import errno
import os
import struct
from pathlib import Path

import numpy as np
import onnx
import pytest

import tvmsched as ts
from schedules import hardware
from tests.nets import assert_close, python, reference, small_cnn
from tests.tvmsched.test_sessions import Oracle, decoder
from tvmsched.runtime.formats import build
from tvmsched.runtime.host import native


@pytest.fixture
def saved(tmp_path):
    net, proto = small_cnn()
    path = tmp_path / "mon modèle.tvms"
    ts.compile(proto).save(path)
    return path, net.feed["image"], reference(proto, net.feed)


def test_loading_needs_no_compiler_of_any_kind(saved, cache_dir, tmp_path):
    path, x, expected = saved
    np.save(tmp_path / "x.npy", x)
    script = """
        import sys, numpy as np, tvmsched as ts
        np.save(sys.argv[2] + "/y.npy", ts.load(sys.argv[1])(np.load(sys.argv[2] + "/x.npy"))[0])
        assert not {"tvm", "tvm_ffi", "onnx"} & sys.modules.keys()
        import tvm, tvm_ffi_orcjit  # and they still work afterwards
        tvm_ffi_orcjit.default_session()
    """
    python(script, path, tmp_path, PATH="")
    assert_close([np.load(tmp_path / "y.npy")], expected)


def test_compiling_needs_no_c_compiler(cache_dir):
    python(
        """
        from tests.nets import small_cnn
        net, proto = small_cnn()
        net.check(proto.graph.output[0].name)
        """,
        PATH="",
    )


@pytest.mark.parametrize("change", ["cpu", "release"])
def test_code_that_does_not_fit_is_rebuilt(change, saved, monkeypatch):
    path, x, expected = saved
    if change == "release":
        monkeypatch.setattr(build, "fingerprint", lambda: "a later release")
    elif len(lesser := hardware.host_instruction_sets()[1:]) > 0:
        monkeypatch.setattr(hardware, "host_instruction_sets", lambda: lesser)
    else:
        pytest.skip("this CPU has one instruction set")
    linked, library = [], native.Library
    monkeypatch.setattr(native, "Library", lambda code: linked.extend(code) or library(code))
    assert_close(ts.load(path)(x), expected)
    assert linked
    assert not any(code in path.read_bytes() for code in linked if b"__tvm_ffi_k" in code)


def test_format_version_1_opens():
    """The fixture is `small_cnn(batch="n")`, saved after one call. It must never be regenerated."""
    folder = Path(__file__).parent
    model = ts.load(folder / "version1.tvms")
    data = np.load(folder / "version1.npz")
    assert model.inputs[0].shape == ("n", 3, 32, 32)
    assert_close(model(image=data["image"]), [data["expected"]])


def test_format_version_1_opens_with_its_request():
    """The fixture is Relay's `exp(x) * 2`, with a pin, a budget and costs. Never regenerate it."""
    model = ts.load(Path(__file__).with_name("version1_placed.tvms"))
    x = np.float32([0, 1, 2])
    assert_close(model(x), [np.exp(x) * 2])
    assert model.placement.pins == {"exp_0": "cpu:1", "multiply_2": "cpu:0"}
    assert model.costs["cpu:1"]["gflops"] == 7


def test_format_version_2_opens_with_its_state():
    """The fixture is `test_sessions.decoder`, with its state. Never regenerate it."""
    model = ts.load(Path(__file__).with_name("version2.tvms"))
    oracle, session = Oracle(*decoder()), model.session()
    for tokens in (2, 1):
        oracle.step(session, tokens)
    oracle.check_state(session)


def test_symbolic_sizes_stay_symbolic_and_fixed_ones_fixed(tmp_path):
    net, proto = small_cnn(batch="n")
    x = net.random(2, 3, 32, 32)
    ts.compile(proto).save(tmp_path / "free.tvms")
    ts.compile(proto, shapes={"image": (1, 3, 32, 32)}).save(tmp_path / "fixed.tvms")
    assert_close(ts.load(tmp_path / "free.tvms")(x), reference(proto, {"image": x}))
    with pytest.raises(ts.InputError, match="image"):
        ts.load(tmp_path / "fixed.tvms")(x)


def test_saving_over_the_file_it_came_from(saved):
    path, x, expected = saved
    model = ts.load(path)
    model.save(path)
    model.save(path)
    assert_close(ts.load(path)(x), expected)


def test_the_onnx_file_may_change_after_compiling(tmp_path):
    net, proto = small_cnn(batch="n")
    onnx.save(proto, tmp_path / "m.onnx")
    model = ts.compile(tmp_path / "m.onnx")
    onnx.save(small_cnn(seed=1)[1], tmp_path / "m.onnx")
    assert_close(model(**net.feed), reference(proto, net.feed))


def test_a_file_overwritten_after_loading_is_noticed(saved, tmp_path):
    path, x, expected = saved
    model = ts.load(path)
    path.write_bytes(bytes(path.stat().st_size))
    assert_close(model(x), expected)
    with pytest.raises(ts.ModelError, match="damaged"):
        model.save(tmp_path / "again.tvms")
    assert list(tmp_path.iterdir()) == [path]


def test_every_byte_is_checked(saved):
    path, _, _ = saved
    data = path.read_bytes()
    for at in (*range(64), *range(64, len(data), len(data) // 100), len(data) - 1):
        for damaged in (
            data[:at],
            data[:at] + bytes([data[at] ^ 1]) + data[at + 1 :],
            data + b"\0",
        ):
            path.write_bytes(damaged)
            with pytest.raises(ts.ModelError, match=path.name):
                ts.load(path)


def test_a_newer_format_is_refused_by_name(saved):
    path, _, _ = saved
    data = path.read_bytes()
    path.write_bytes(data[:8] + struct.pack("<I", 99) + data[12:])
    with pytest.raises(ts.ModelError, match=r"format version 99.*upgrade"):
        ts.load(path)


def test_a_failed_save_keeps_the_old_file(saved, monkeypatch):
    path, _, _ = saved
    before, model = path.read_bytes(), ts.compile(small_cnn(seed=1)[1])

    def full(_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(ts.ModelError, match="No space"):
        model.save(path)
    assert path.read_bytes() == before
    assert list(path.parent.iterdir()) == [path]


def test_the_wrong_function_for_a_file_says_which_is_right(saved, tmp_path):
    onnx.save(small_cnn()[1], tmp_path / "m.onnx")
    with pytest.raises(ts.ModelError, match=r"ts\.compile"):
        ts.load(tmp_path / "m.onnx")
    with pytest.raises(ts.ModelError, match=r"ts\.load"):
        ts.compile(saved[0])


def test_precision_is_checked_and_saved(tmp_path):
    _, proto = small_cnn()
    with pytest.raises(ts.InputError, match="one of float16, bfloat16, tf32, not 'fp16'"):
        ts.compile(proto, precision="fp16")
    ts.compile(proto, precision="tf32").save(path := tmp_path / "model.tvms")
    assert ts.load(path)._source.request.precision == "tf32"
    assert ts.load(path, precision=None)._source.request.precision is None
