"""Kills, interrupts, full disks and damaged text. After each, nothing is lost."""

import contextlib
import itertools
import os
import signal
import subprocess
import sys
import warnings
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import onnx
import pytest

import tvmsched as ts
from tests.nets import Net, assert_close, python, reference, small_cnn
from tvmsched import builder, eager, relay, tc
from tvmsched.codegen import cache, llvm
from tvmsched.runtime.formats import tuning

_START = """if True:
    import os, signal, sys, numpy as np, tvmsched as ts
    os.chdir(sys.argv[1])
    def check(model):
        io = np.load("io.npz")
        assert np.abs(model(io["x"])[0] - io["y"]).max() < 1e-4 * np.abs(io["y"]).max()
"""


@pytest.fixture
def folder(tmp_path, cache_dir):
    """With m.onnx, and its input and output."""
    (folder := tmp_path / "mes modèles").mkdir()
    net, proto = small_cnn()
    onnx.save(proto, folder / "m.onnx")
    np.savez(folder / "io.npz", x=net.feed["image"], y=reference(proto, net.feed)[0])
    return folder


def _check(model, folder):
    io = np.load(folder / "io.npz")
    assert_close(model(io["x"]), [io["y"]])


def _killed(script, folder):
    done = subprocess.run([sys.executable, "-c", _START + script, folder], timeout=240)
    assert done.returncode == -signal.SIGKILL


_KILLED_IN_A_WRITE = """
    from tvmsched.runtime.formats import archive
    write, calls = archive.write, []
    def cut_short(stream, kind, *rest):
        write(stream, kind, *rest)
        calls.append(kind)
        if calls.count({kind!r}) == {count}:
            stream.truncate(100)
            stream.flush()
            os.kill(os.getpid(), signal.SIGKILL)
    archive.write = cut_short
    ts.compile("m.onnx").save("m.tvms")
"""


def test_killed_while_caching_and_then_while_saving(folder, cache_dir):
    _killed(_KILLED_IN_A_WRITE.format(kind="cache entry", count=3), folder)
    ts.compile(folder / "m.onnx").save(folder / "m.tvms")
    _killed(_KILLED_IN_A_WRITE.format(kind="saved model", count=1), folder)
    _check(ts.load(folder / "m.tvms"), folder)
    assert {x.suffix for x in (*folder.iterdir(), *cache_dir.iterdir())} <= {
        *(".onnx", ".npz", ".tvms", ".tvmc"),
        *[".partial"] * (not _has_unnamed_files(folder)),
    }


def _has_unnamed_files(folder):
    try:
        os.close(os.open(folder, os.O_TMPFILE | os.O_WRONLY))
    except OSError:
        return False
    return True


def test_killed_while_tuning(folder):
    script = """
    from tvmsched.runtime.formats import tuning
    append = tuning.append
    def cut_short(path, trials):
        if trials and len(tuning.read(path)) > 0:
            with open(path, "a") as stream:
                stream.write(trials[0].line()[:50])
            os.kill(os.getpid(), signal.SIGKILL)
        append(path, trials)
    tuning.append = cut_short
    ts.tune.model(ts.compile("m.onnx"), cache="log")
    """
    _killed(script, folder)
    with pytest.warns(UserWarning, match="damaged line"):
        finished, model = (
            tuning.read(folder / "log"),
            ts.compile(folder / "m.onnx", tuning=folder / "log"),
        )
    assert finished
    _check(model, folder)


def test_a_full_disk(folder):
    """Here no file can grow past a limit."""
    script = """
    import resource, pytest
    from pathlib import Path
    from tvmsched.runtime.formats import tuning
    sys.dont_write_bytecode = True  # Python would leave some cut short, for other tests to find
    def limit(size):
        resource.setrlimit(resource.RLIMIT_FSIZE, (size, resource.RLIM_INFINITY))
    def refused(action):
        with pytest.raises(ts.Error, match="File too large|disk is full"):
            action()
    open("m.tvms", "w").write("old")
    model = ts.compile("m.onnx")
    limit(30_000)
    refused(lambda: model.save("m.tvms"))
    limit(100)
    refused(lambda: model.placement.save("m.tvms"))
    refused(lambda: ts.compile("m.onnx"))
    refused(lambda: tuning.append(Path("log"), [tuning.Trial("w", {}, 1, 1)]))
    refused(lambda: ts.tc.define("def f(float(N) A) -> (B) { B(i) = A(i) + 1 }").f([1]))
    refused(lambda: ts.tune.model(model))
    check(model)
    limit(resource.RLIM_INFINITY)
    assert open("m.tvms").read() == "old"
    assert sorted(os.listdir()) == ["io.npz", "log", "m.onnx", "m.tvms"]
    """
    python(_START + script, folder)


def test_a_read_only_cache_is_still_read(folder, cache_dir):
    ts.compile(folder / "m.onnx")
    before = sorted(cache_dir.iterdir())
    script = """
    import ctypes
    if os.getuid() == 0:  # it gives up its right to write anywhere
        assert not ctypes.CDLL(None).capset((ctypes.c_int * 2)(0x20080522), (ctypes.c_int * 6)())
    check(ts.compile("m.onnx"))
    assert "tvm" not in sys.modules
    check(ts.compile("m.onnx", exact=True))
    """
    cache_dir.chmod(0o500)
    try:
        python(_START + script, folder)
    finally:
        cache_dir.chmod(0o700)
    assert sorted(cache_dir.iterdir()) == before


@pytest.mark.thorough
def test_eight_processes_compile_one_model(folder, cache_dir):
    script = """
    import multiprocessing, tvmsched.compiler.pipeline, tvmsched.frontends.onnx.program
    context = multiprocessing.get_context("fork")
    start = context.Barrier(8)
    def work():
        start.wait()
        check(model := ts.compile("m.onnx"))
        model.save("m.tvms")
    every = [context.Process(target=work) for _ in range(8)]
    [each.start() for each in every], [each.join() for each in every]
    assert [each.exitcode for each in every] == [0] * 8
    """
    python(_START + script, folder)
    _check(ts.load(folder / "m.tvms"), folder)
    assert (
        python(_START + '    check(ts.compile("m.onnx")); print("tvm" in sys.modules)', folder)
        == "False\n"
    )
    assert {path.suffix for path in cache_dir.iterdir()} == {".tvmc"}


@pytest.mark.thorough
def test_ctrl_c_at_many_moments_of_a_compile(folder):
    script = """
    import shutil, threading, time
    from tvmsched.codegen import cache
    def compile_afresh():
        shutil.rmtree(cache.folder())
        began = time.perf_counter()
        return ts.compile("m.onnx"), time.perf_counter() - began
    compile_afresh()
    seconds = compile_afresh()[1]
    for step in range(1, 13):
        timer = threading.Timer(seconds * step / 24, os.kill, (os.getpid(), signal.SIGINT))
        try:
            timer.start()
            compile_afresh()
            was_early = not timer.is_alive()
            time.sleep(0 if was_early else 60)
        except KeyboardInterrupt:
            continue
        raise AssertionError("it was swallowed")
    check(ts.compile("m.onnx"))
    """
    python(_START + script, folder)


def test_ctrl_c_in_a_function_that_tvm_calls_back(cache_dir, monkeypatch):
    def interrupted(buffer):
        raise KeyboardInterrupt

    monkeypatch.setattr(llvm, "on_stack", interrupted)
    net = Net()
    with pytest.raises(KeyboardInterrupt):
        net.run(net.MatMul(net.input((3, 9)), net.weight(9, 5)))


def test_a_cache_at_its_limit(cache_dir, monkeypatch):
    monkeypatch.setenv("TVMSCHED_CACHE_LIMIT", "60kB")
    cache.folder().joinpath(".abandoned.partial").touch()
    os.utime(cache_dir / ".abandoned.partial", (0, 0))

    def compile_one(width):
        net = Net()
        net.check(net.Softmax(net.MatMul(net.input((3, 9)), net.weight(9, width))))

    with ThreadPoolExecutor(2) as pool:
        list(pool.map(compile_one, (5, 6, 7, 8, 5)))
    assert 0 < sum(path.stat().st_size for path in cache_dir.iterdir()) <= 60_000
    assert {path.suffix for path in cache_dir.iterdir()} == {".tvmc"}


@pytest.mark.filterwarnings("ignore:.*(damaged line|absent)")
@pytest.mark.parametrize("option", ["pin", "costs", "tuning"])
def test_damaged_text_gives_an_error_or_the_right_answer(option, tmp_path):
    """People edit these files, so some damage reads as an edit. None can change a result."""
    x, path, errors = relay.var("x", shape=(3,)), tmp_path / "un fichier édité", 0
    function, given = relay.Function([x], relay.exp(x)), np.float32([0, 1, 2])
    ts.compile(function, pin={"*": "cpu:1"}).placement.save(path)
    here = Path(__file__).parent
    others = {"costs": "partition/costs_version1.toml", "tuning": "tune/version1.jsonl"}
    data, rng = (
        (here / others[option] if option in others else path).read_bytes(),
        np.random.default_rng(0),
    )
    for at in rng.choice(len(data), 60):
        flipped = bytes([data[at] ^ 1 << rng.integers(8)])
        for damaged in (data[:at], data[:at] + flipped + data[at + 1 :]):
            path.write_bytes(damaged)
            try:
                assert_close(ts.compile(function, **{option: path})(given), [np.exp(given)])
            except ts.Error as error:
                errors += 1
                assert path.name in str(error)  # noqa: PT017
    assert errors or option == "tuning"


@pytest.mark.parametrize("option", ["pin", "costs"])
def test_a_table_cut_short_anywhere_is_refused(option, tmp_path):
    x, path = relay.var("x", shape=(3,)), tmp_path / "table.toml"
    function = relay.Function([x], relay.exp(relay.tanh(x)))
    model = ts.compile(function, pin={"*": "cpu:1"})
    (model.placement if option == "pin" else model.costs).save(path)
    data = path.read_bytes()
    for at in range(len(data) - 1):
        path.write_bytes(data[:at])
        with pytest.raises(ts.InputError, match=r"table\.toml"):
            ts.compile(function, **{option: path})
    path.write_bytes(data + b'"op:tanh" = "cpu:0"' * (option == "pin"))
    steps = ts.compile(function, **{option: path}).placement
    assert "cpu:0" in {str(step.device) for step in steps if step.nodes}


def test_no_flipped_bit_changes_a_trial():
    trial = tuning.Trial("é on avx2", {"tile": [6, 2], "chains": 4}, 0.002, 0.003, is_winner=True)
    line = trial.line().encode().rstrip()
    for at, bit in itertools.product(range(len(line)), range(8)):
        damaged = line[:at] + bytes([line[at] ^ 1 << bit]) + line[at + 1 :]
        with warnings.catch_warnings(record=True) as said, contextlib.suppress(ts.ModelError):
            warnings.simplefilter("always")
            found = tuning.parse([damaged, line], "log")
            assert found == [trial] * (1 if said else 2)


def test_arrays_as_people_save_them_at_every_front_door():
    x, shape = np.arange(6, dtype=np.float32).reshape(2, 3), builder.mkshape("f32", (2, 3))
    var = relay.var("x", shape=(2, 3))
    model = ts.compile(relay.Function([var], var * 2))
    strict = (
        lambda x: model(x)[0],
        tc.define("def f(float(M, N) A) -> (B) { B(i, j) = 2 * A(i, j) }").f,
        builder.create_computation("f", lambda x: x * 2, [shape]),
    )
    following = (
        lambda x: (eager.Tensor(x) * 2).np(),
        lambda x: eager.jit(lambda x: x * 2)(x).np(),
        builder.register("f", lambda x: x * 2),
    )
    for double in (*strict, *following):
        for given in (np.asfortranarray(x), x.astype(">f4"), np.asfortranarray(x.astype(">f4"))):
            assert_close([double(given)], [2 * x])
    for double in following:
        assert_close([double(x.astype(">f8"))], [2 * x.astype(float)])
    for double in strict:
        with pytest.raises(ts.InputError, match=r"float64.*astype\('float32'\)"):
            double(x.astype(float))
