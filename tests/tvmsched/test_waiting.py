"""These tests cover what a user waits for: which compiles, and what is shown meanwhile."""

import contextlib
import os
import pty
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np

import tvmsched as ts
from tests.nets import Net, assert_close, python, reference
from tvmsched.codegen import llvm
from tvmsched.runtime.host.locks import Lock


def dense(width, shape=None):
    net = Net(seed=width)
    x = net.input((2, 3, width), "x", shape)
    return net, net.model(net.Softmax(net.MatMul(x, net.weight(width, 24))))


def test_one_compile_does_not_hold_up_another(cache_dir, monkeypatch):
    (slow_net, slow), (net, quick) = dense(8), dense(16)
    began, may_end, build = threading.Event(), threading.Event(), llvm.build

    def held_up(*given):
        if not began.is_set():
            began.set()
            assert may_end.wait(200)
        return build(*given)

    monkeypatch.setattr(llvm, "build", held_up)
    with ThreadPoolExecutor(1) as pool:
        first = pool.submit(ts.compile, slow)
        assert began.wait(200)
        assert_close(ts.compile(quick)(**net.feed), reference(quick, net.feed))
        may_end.set()
        assert_close(first.result()(**slow_net.feed), reference(slow, slow_net.feed))


def test_threads_of_a_new_process_compile_at_once(cache_dir):
    python("""
        from concurrent.futures import ThreadPoolExecutor
        from tests.nets import Net

        def check(width):
            net = Net(seed=width)
            x = net.input((5, width), shape=("rows", width))
            net.check(net.Softmax(net.Tanh(net.MatMul(x, net.weight(width, 24)))))

        with ThreadPoolExecutor(4) as pool:
            list(pool.map(check, (8, 9, 9, 10)))
    """)


def test_a_forked_child_finds_the_locks_free():
    lock, is_held, may_end = Lock(), threading.Event(), threading.Event()

    def hold():
        with lock.held():
            is_held.set()
            may_end.wait()

    threading.Thread(target=hold).start()
    is_held.wait()
    if not (child := os.fork()):
        os._exit(not lock.held().acquire(blocking=False))
    may_end.set()
    assert os.waitpid(child, 0)[1] == 0


def test_a_saved_model_has_the_code_for_dynamic_shapes(compiles, tmp_path, monkeypatch):
    net, proto = dense(8, ("batch", "length", 8))
    ts.compile(proto).save(tmp_path / "model.tvms")
    monkeypatch.setenv("TVMSCHED_CACHE_DIR", str(tmp_path / "empty"))
    model = ts.load(tmp_path / "model.tvms")
    for shape in ((1, 1, 8), (1, 7, 8), (5, 300, 8)):
        x = net.random(*shape)
        assert_close(model(x), reference(proto, {"x": x}))
    assert len(compiles) == 1


def test_a_model_that_no_likely_size_suits_is_still_saved(tmp_path):
    net = Net()
    proto = net.model(net.Reshape(net.input((33,), "x", ("n",)), np.array([11, -1])))
    ts.compile(proto).save(tmp_path / "model.tvms")
    assert_close(ts.load(tmp_path / "model.tvms")(**net.feed), reference(proto, net.feed))


def test_a_terminal_is_shown_only_the_long_compiles(cache_dir):
    script = """if True:
        import sys, tvmsched as ts
        from tests.tvmsched.test_waiting import dense
        from tvmsched.compiler import progress

        for width, progress.PATIENCE_SECONDS in ((8, 1000), (9, 0)):
            (proto := dense(width)[1]).graph.name = f"[bold]{width}"
            ts.compile(proto)
    """
    ours, theirs = pty.openpty()
    environment = os.environ | {"TERM": "xterm", "COLUMNS": "120"}
    shown = b""
    with subprocess.Popen([sys.executable, "-c", script], stderr=theirs, env=environment) as child:
        os.close(theirs)
        with contextlib.suppress(OSError):  # this is how a terminal ends
            while chunk := os.read(ours, 4096):
                shown += chunk
    os.close(ours)
    assert child.returncode == 0, shown
    assert b"compiling model '[bold]9'" in shown
    assert b"[bold]8" not in shown
    assert shown.endswith(b"\x1b[2K")  # the line is erased


def test_a_compile_does_not_import_pytorch_or_keep_it_from_the_user(cache_dir, tmp_path):
    (tmp_path / "torch.py").write_text("print('imported')")
    script = """
        import gc, sys
        from tests.nets import Net

        sys.path.insert(0, sys.argv[1])
        thresholds, net = gc.get_threshold(), Net()
        net.check(net.Relu(net.input((3,))))
        assert gc.get_threshold() == thresholds
        print("compiled")
        import torch
    """
    assert python(script, tmp_path).split() == ["compiled", "imported"]


def test_layers_that_differ_only_in_their_scales_share_their_code(compiles):
    x = (net := Net()).input((4, 8))
    for layer in range(6):
        scale, zero = np.float32(0.01 + layer / 97), np.int8(layer - 3)
        x = net.MatMul(x, np.roll(np.eye(8, dtype=np.float32), layer, 0))
        x = net.DequantizeLinear(net.QuantizeLinear(x, scale, zero), scale, zero)
    net.check(x)
    assert len({x.symbol for step in compiles[0].steps for x in step.launches}) <= 3


def test_operators_that_differ_by_a_hair_do_not_share_their_code():
    x = (net := Net()).input(-np.ones((2, 3), np.float32))
    slopes = np.float32([0.0, -0.0, 1e-12, 2e-12])
    results = net.run(*(net.LeakyRelu(x, alpha=float(slope)) for slope in slopes))
    assert [each[0, 0].tobytes() for each in results] == [(-x).tobytes() for x in slopes]
