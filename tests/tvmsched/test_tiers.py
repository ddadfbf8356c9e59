"""These tests cover the first answers from unoptimised code, and the optimising behind them."""

import errno
import os
import shutil
import signal
import subprocess
import sys
import textwrap
import threading

import numpy as np
import pytest

import tvmsched as ts
from tests.nets import Net, assert_close, python, reference, small_cnn
from tvmsched.codegen import cache, llvm
from tvmsched.compiler import background, objects
from tvmsched.errors import UnsupportedError
from tvmsched.runtime.formats import archive

# Each job says that it has begun, and then takes long enough to be interrupted.
SCRIPT = """
    import os, sys, time
    import tvmsched as ts
    from tests.nets import assert_close, reference, small_cnn
    from tvmsched.codegen import llvm
    from tvmsched.compiler import objects

    objects.is_worth_two_tiers, optimised = lambda *_: True, llvm.optimised
    llvm.optimised = lambda *x: os.write(1, b"job\\n") and time.sleep(0.3) or optimised(*x)
    net, proto = small_cnn()
    model = ts.compile(proto)
    assert_close(model(**net.feed), reference(proto, net.feed))
    os.write(1, b"answered\\n")
"""


@pytest.fixture
def tiered(cache_dir, monkeypatch):
    """Even a small model has two tiers. Nothing is optimised until it is waited for."""
    monkeypatch.setattr(objects, "is_worth_two_tiers", lambda *_: True)
    monkeypatch.setattr(background, "submit", background.Job)


@pytest.fixture
def levels(monkeypatch):
    """Lists whether each module of kernels was optimised."""
    background.settle()  # an earlier test's kernels are not this one's
    found, build = [], llvm.build

    def noted(functions, isa, level=3):
        found.extend([level > 0] * all(name.startswith("__tvm_ffi_k") for name in functions))
        return build(functions, isa, level)

    monkeypatch.setattr(llvm, "build", noted)
    return found


def test_only_many_cheap_kernels_are_worth_two_tiers():
    assert objects.is_worth_two_tiers(30, 10**9)
    assert not objects.is_worth_two_tiers(3, 10**3)
    assert not objects.is_worth_two_tiers(30, 10**12)


def test_two_answers_are_unoptimised_and_the_third_waits(tiered, levels, any_cpu):
    net, proto = small_cnn()
    model = ts.compile(proto)
    first, second = model(**net.feed), model(**net.feed)
    assert set(levels) == {False}
    third = model(**net.feed)
    assert levels.count(True) == levels.count(False)
    assert_close(first, reference(proto, net.feed))
    np.testing.assert_array_equal([first, second], [third, third])


def test_the_third_answer_waits_though_each_call_has_new_sizes(tiered, levels):
    net, proto = small_cnn(batch="n")
    model = ts.compile(proto)
    for batch, due in ((2, {False}), (8, {False}), (32, {False, True})):
        image = net.random(batch, 3, 32, 32)
        assert_close(model(image), reference(proto, {"image": image}))
        assert set(levels) == due


def test_packing_many_weights_alike_is_not_counted_as_calls(tiered, levels):
    net = Net()
    x = net.input((64, 64))
    for _ in range(5):
        x = net.MatMul(x, net.weight(64, 64))
    net.check(x)
    assert set(levels) == {False}


@pytest.mark.parametrize("how", ["wait", "save", "profile", "time_evaluator"])
def test_what_waits_leaves_optimised_code_in_the_cache(how, tiered, levels, compiles, tmp_path):
    net, proto = small_cnn(batch="n")
    model = ts.compile(proto)
    model(**net.feed)
    {
        "wait": model.wait,
        "save": lambda: model.save(tmp_path / "model.tvms"),
        "profile": lambda: model.profile(**net.feed),
        "time_evaluator": lambda: model.time_evaluator(1, 1)(**net.feed),
    }[how]()
    assert levels.count(True) == levels.count(False) > 0
    again = ts.load(tmp_path / "model.tvms") if how == "save" else ts.compile(proto)
    assert_close(again(**net.feed), reference(proto, net.feed))
    (plan,), (ready,) = compiles, again._specialiser.ready.values()
    assert ready.executor.plan.objects == plan.optimiser.objects() != plan.objects


def test_a_plan_that_is_being_optimised_is_not_compiled_again(tiered, compiles):
    for seed in (0, 1):
        net, proto = small_cnn()
        proto.graph.initializer[0].raw_data = Net(seed).random(24, 3, 3, 3).tobytes()
        assert_close(ts.compile(proto)(**net.feed), reference(proto, net.feed))
    assert len(compiles) == 1


def test_kernels_that_share_a_module_are_found_by_another_model(cache_dir, levels, monkeypatch):
    monkeypatch.setattr(objects, "_FEWEST_MODULES", 1)
    for count in (6, 3):
        x = (net := Net()).input((4, 8))
        for width in range(8, 8 + count):
            x = net.Softmax(net.MatMul(x, net.weight(width, width + 1)))
        levels.clear()
        net.check(x)
    assert len(levels) <= 1  # its last kernel writes an output


def test_calls_go_on_while_the_code_is_swapped(cache_dir, monkeypatch):
    monkeypatch.setattr(objects, "is_worth_two_tiers", lambda *_: True)
    net, proto = small_cnn()
    model, results = ts.compile(proto), []

    def call():
        results.extend(model(**net.feed) for _ in range(20))

    threads = [threading.Thread(target=call) for _ in range(4)]
    for step in (threading.Thread.start, threading.Thread.join):
        list(map(step, threads))
    assert len(results) == 80
    for result in results:
        assert_close(result, reference(proto, net.feed))


def test_a_cache_that_was_removed_is_not_made_again(tiered, cache_dir):
    model = ts.compile(small_cnn()[1])
    shutil.rmtree(cache_dir)
    model.wait()
    assert not cache_dir.exists()


def test_a_disk_that_fills_up_costs_only_the_cache(tiered, cache_dir, monkeypatch):
    def write(stream, *_):
        stream.write(b"half an entry")
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    net, proto = small_cnn()
    model, before = ts.compile(proto), set(cache_dir.iterdir())
    monkeypatch.setattr(archive, "write", write)
    model.wait()
    assert_close(model(**net.feed), reference(proto, net.feed))
    assert set(cache.folder().iterdir()) == before


def test_a_failure_to_optimise_is_told_and_can_be_tried_again(tiered, monkeypatch):
    net, proto = small_cnn()
    model = ts.compile(proto)
    with monkeypatch.context() as patch:
        patch.setattr(llvm, "optimised", lambda *_: bytes(1 << 60))
        with pytest.raises(UnsupportedError, match="cannot optimise its code"):
            model.wait()
    model.wait()
    assert_close(model(**net.feed), reference(proto, net.feed))


def test_a_process_finishes_optimising_before_it_exits(cache_dir, compiles):
    assert "job" in python(SCRIPT)
    net, proto = small_cnn()
    assert_close(ts.compile(proto)(**net.feed), reference(proto, net.feed))
    assert not compiles


def test_a_forked_child_optimises_for_itself(cache_dir):
    rest = """
    if not (child := os.fork()):
        for _ in range(4):
            assert_close(model(**net.feed), reference(proto, net.feed))
        os._exit(0)
    assert os.waitpid(child, 0)[1] == 0
    """
    assert "answered" in python(SCRIPT + rest)


@pytest.mark.parametrize("how", [signal.SIGINT, signal.SIGKILL])
def test_an_interrupted_process_leaves_a_usable_cache_and_no_other(how, cache_dir):
    command = [sys.executable, "-c", textwrap.dedent(SCRIPT) + "model.wait(); time.sleep(200)"]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
    with subprocess.Popen(command, start_new_session=True, **pipes) as process:
        assert b"answered\n" in process.stdout
        process.send_signal(how)
        assert process.wait(100) == -how
    with pytest.raises(ProcessLookupError):
        os.killpg(process.pid, 0)
    net, proto = small_cnn()
    assert_close(ts.compile(proto)(**net.feed), reference(proto, net.feed))
