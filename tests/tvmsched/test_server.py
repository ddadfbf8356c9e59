"""Remote devices, on servers that these tests start on loopback."""

import contextlib
import json
import multiprocessing
import os
import pickle
import signal
import socket
import subprocess
import sys
import threading
import time
from pathlib import Path

import numpy as np
import pytest

import schedules
import tvmsched as ts
from schedules import hardware
from tests.nets import assert_close, devices_of, python, reference, small_cnn
from tests.tvmsched.partition.test_automatic import FAST, SLOW, chain
from tests.tvmsched.test_sessions import STATE, Oracle, decoder
from tvmsched import cli, te, tune
from tvmsched.cli import server
from tvmsched.runtime.devices import arrays
from tvmsched.tune.worker import Worker

pytestmark = pytest.mark.filterwarnings("error::tvmsched.FallbackWarning")


@contextlib.contextmanager
def serving(*options, host=None, **environment):
    command = [sys.executable, "-m", "tvmsched", "serve", "--port", "0", "--json", *options]
    command += ["--host", host] if host else []
    with subprocess.Popen(command, stdout=subprocess.PIPE, env=os.environ | environment) as process:
        try:
            about = json.loads(process.stdout.readline())
            assert about["host"] == (host or "127.0.0.1")
            yield process, about["device"]
        finally:
            process.kill()


@pytest.fixture(scope="module")
def remote():
    """It has a lesser instruction set than this process, as another machine might."""
    with serving(TVMSCHED_CPU_ISA=hardware.host_instruction_sets()[-1].name) as (_, device):
        yield device


def _children(pid):
    return list(map(int, Path(f"/proc/{pid}/task/{pid}/children").read_text().split()))


def _sessions(process):
    return [session for loop in _children(process.pid) for session in _children(loop)]


def _ends(pid):
    for _ in range(300):
        try:
            if Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] == "Z":
                return True
        except OSError:
            return True
        time.sleep(0.1)
    return False


def test_a_model_is_compiled_for_the_remote_cpu(remote):
    net, proto = small_cnn()
    for options in ({"devices": [remote]}, {"pin": {"*": "cpu", "op:Conv": remote}}):
        model = net.check(proto.graph.output[0].name, **options)
        assert devices_of(model)["body"] == remote
        assert model.memory[remote] > 24 * 24 * 9 * 4
    assert model.placement._plan.targets[remote].isa == hardware.host_instruction_sets()[-1]
    assert all(step.seconds > 0 for step in model.placement)


@pytest.mark.requires_device("opencl")
def test_a_remote_gpu(remote):
    net, proto = small_cnn()
    pin = {"*": remote.replace("cpu", "opencl"), "body": remote}
    assert len(set(devices_of(net.check(proto.graph.output[0].name, pin=pin)).values())) == 2


@pytest.mark.parametrize(
    "kind", ["cpu", pytest.param("opencl", marks=pytest.mark.requires_device("opencl"))]
)
def test_operators_are_built_run_and_timed_there(remote, kind):
    device, n, k = ts.device(remote.replace("cpu", kind)), te.var("n"), te.var("k", "float32")
    a = te.placeholder((n, 3))
    b = te.compute(a.shape, lambda i, j: a[i, j] * k)
    function = ts.build(schedules.default([b], device), [a, k, b], str(device))
    x = np.arange(12, dtype=np.float32).reshape(4, 3)
    args = ts.array(x, device), 2.5, ts.empty(x.shape, "float32", device)
    function(*args)
    np.testing.assert_array_equal(args[2].numpy(), x * 2.5)
    assert function.time_evaluator(function.entry_name, device, number=5)(*args).mean > 0


def test_state_stays_there_and_is_never_stale_when_the_server_dies():
    net, proto = decoder()
    with serving() as (process, device):
        model, oracle = ts.compile(proto, state=STATE, pin={"*": device}), Oracle(net, proto)
        session = model.session()
        for tokens in (2, 1, 1):
            oracle.step(session, tokens)
        assert {str(x.device) for x in session.state.values()} == {device}
        oracle.check_state(session)
        sessions = _sessions(process)
    assert all(map(_ends, sessions))
    with pytest.warns(ts.FallbackWarning), pytest.raises(ts.DeviceError, match="is lost"):
        session([[1]])
    session.reset()
    Oracle(net, proto).step(session)


def test_another_process_may_use_it_at_the_same_time(remote):
    net, proto = small_cnn()
    model = ts.compile(proto, devices=[remote], fallback=None)
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        assert_close(pool.apply(model, (), net.feed), model(**net.feed))


def test_large_arrays_and_failed_copies_leave_the_link_in_step(remote):
    x = np.random.default_rng(0).integers(256, size=(5 << 19) + 3, dtype=np.uint8)
    stream, place = arrays.place_of(there := ts.array(x, remote))
    beyond = place._replace(offset=x.size)
    for failing in (lambda: stream.upload(beyond, x), lambda: stream.download(x.copy(), beyond)):
        with pytest.raises(ts.DeviceError, match="cannot copy"):
            failing()
        np.testing.assert_array_equal(there.numpy(), x)


@pytest.mark.thorough
def test_it_is_a_tvm_server_and_a_plain_one_is_told_apart(remote):
    from tvm import rpc

    host, port = ts.device(remote).host, ts.device(remote).port
    describe = rpc.connect(host, port).get_function("tvmsched.describe")
    assert json.loads(describe('[[], "cpu"]'))[1]["version"] == ts.__version__
    plain = rpc.Server("127.0.0.1", silent=True)
    try:
        assert "not `tvmsched serve`" in ts.device(f"rpc://127.0.0.1:{plain.port}").why_absent
    finally:
        plain.terminate()


def test_what_a_server_lacks_is_absent(remote):
    device = ts.device(remote.replace("cpu:0", "cuda:63"))
    assert "cuda:63 is absent" in device.why_absent
    assert ts.device(remote).exist


def test_a_refused_connection_falls_back():
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        device = f"rpc://127.0.0.1:{unused.getsockname()[1]}/cpu:0"
        net, proto = small_cnn()
        with pytest.warns(ts.FallbackWarning, match="refused the connection"):
            net.check(proto.graph.output[0].name, devices=[device])
        with pytest.raises(ts.DeviceError, match="refused the connection"):
            ts.empty(1, device=device)


def test_a_listener_that_never_answers_is_absent(monkeypatch):
    monkeypatch.setenv("TVMSCHED_RPC_TIMEOUT", "0.3")
    with socket.create_server(("127.0.0.1", 0)) as mute:
        device = ts.device(f"rpc://127.0.0.1:{mute.getsockname()[1]}")
        assert "silent for 0.3 s" in device.why_absent


def test_a_server_that_goes_silent_falls_back(monkeypatch):
    net, proto = small_cnn()
    with serving() as (process, device):
        model = net.check(proto.graph.output[0].name, devices=[device])
        os.kill(*_sessions(process), signal.SIGSTOP)
        monkeypatch.setenv("TVMSCHED_RPC_TIMEOUT", "0.5")
        with pytest.warns(ts.FallbackWarning, match="silent for 0.5 s"):
            assert_close(model(**net.feed), reference(proto, net.feed))


def test_after_a_timeout_models_go_on_and_state_is_kept_or_said_to_be_lost(monkeypatch):
    (cnn, proto), (net, steps) = small_cnn(), decoder()
    expected = reference(proto, cnn.feed)
    with serving("--threads", "1") as (process, device):
        strict, idle = (ts.compile(proto, devices=[device], fallback=x) for x in (None, "cpu"))
        session = ts.compile(steps, state=STATE, pin={"*": device}).session()
        (oracle := Oracle(net, steps)).step(session)
        (first,) = _sessions(process)

        def time_out():
            os.kill(first, signal.SIGSTOP)
            with monkeypatch.context() as patch:
                patch.setenv("TVMSCHED_RPC_TIMEOUT", "0.2")
                with pytest.raises(ts.DeviceError, match="silent"):
                    strict(**cnn.feed)

        time_out()
        os.kill(first, signal.SIGCONT)
        assert_close(strict(**cnn.feed), expected)
        oracle.step(session)

        time_out()
        for model in (idle, strict):
            assert_close(model(**cnn.feed), expected)
            assert set(devices_of(model).values()) == {device}
        os.kill(first, signal.SIGCONT)
        assert _ends(first)
        for _ in range(2):
            with pytest.raises(ts.DeviceError, match="is lost"):
                session([[1]])
        session.reset()
        Oracle(net, steps).step(session)
        assert {str(x.device) for x in session.state.values()} == {device}

        os.kill(*_sessions(process), signal.SIGKILL)
        assert_close(idle(**cnn.feed), expected)
        assert set(devices_of(idle).values()) == {device}


def test_an_answer_that_comes_while_the_process_exits_does_no_harm():
    script = """
        import os, signal, sys, time, pytest, tvmsched as ts
        from pathlib import Path

        array, loops = ts.empty(1, device=sys.argv[1]), sys.argv[2:]
        (pid,) = "".join(Path(f"/proc/{x}/task/{x}/children").read_text() for x in loops).split()
        os.kill(int(pid), signal.SIGSTOP)
        os.environ["TVMSCHED_RPC_TIMEOUT"] = "0.2"
        pytest.raises(ts.DeviceError, array.numpy)
        class Late:
            def __del__(self, kill=os.kill, sleep=time.sleep, how=(int(pid), signal.SIGCONT)):
                kill(*how), sleep(0.3), print("woken")
        late = Late()
    """
    with serving() as (process, device):
        assert python(script, device, *_children(process.pid)) == "woken\n"


def test_a_server_is_killed_in_the_middle_of_a_stream():
    net, y = chain()
    proto, requests = net.model(y), [net.random(64, 256) for _ in range(40)]
    with serving("--threads", "1") as (_, first), serving("--threads", "1") as (doomed, second):
        costs = {first: SLOW, second: SLOW, "cpu": FAST}
        model, results = ts.compile(proto, devices=[first, second], costs=costs), []
        with pytest.warns(ts.FallbackWarning, match=second) as caught:  # noqa: PT031
            for outputs in model.stream(requests):
                results.append(outputs)
                if len(results) == 10:
                    assert set(devices_of(model).values()) == {first, second}
                    doomed.kill()
        assert len(caught) == 1
        assert set(devices_of(model).values()) == {first}
    for x, outputs in zip(requests, results, strict=True):
        assert_close(outputs, reference(proto, {"x": x}))


@pytest.mark.parametrize("how", [signal.SIGTERM, signal.SIGINT, signal.SIGKILL])
def test_stopping_the_server_stops_its_children(how):
    with serving() as (process, device):
        array = ts.empty(1, device=device)
        children = [*_children(process.pid), *_sessions(process)]
        process.send_signal(how)
        process.wait(30)
        assert all(map(_ends, children))
        with pytest.raises(ts.DeviceError, match="connection was lost"):
            array.numpy()


def test_the_server_outlives_a_session_and_a_stray_client():
    with serving() as (process, device):
        assert ts.device(device).exist
        (session,) = _sessions(process)
        assert _ends(session)  # nothing uses it, so another client may have the server
        with socket.create_connection(("127.0.0.1", ts.device(device).port)) as stray:
            stray.sendall(b"GET / HTTP/1.0\r\n\r\n")
        array = ts.empty(1, device=device)
        os.kill(*_sessions(process), signal.SIGKILL)
        with pytest.raises(ts.DeviceError):
            array.numpy()
        assert ts.array([5], device).numpy() == [5]


@pytest.mark.thorough
def test_through_a_tracker(monkeypatch):
    pytest.importorskip("tornado")
    from tvm.rpc.tracker import Tracker

    tracker = Tracker("127.0.0.1", 20000 + os.getpid() % 10000, 32000, silent=True)
    try:
        joining = "--tracker", f"127.0.0.1:{tracker.port}", "--key", "board"
        # The second calls the tracker from another address than the one that it listens on.
        with (
            serving(*joining) as (first, device),
            serving(*joining, host="127.0.0.2") as (second, _),
        ):
            assert device == f"rpc://127.0.0.1:{tracker.port}/board/cpu:0"
            (net, proto), both = small_cnn(), threading.Barrier(2, timeout=60)
            start = Worker.start
            # Neither worker goes on until each holds a server.
            monkeypatch.setattr(Worker, "start", lambda self: (start(self), both.wait())[0])
            tuned = tune.model(ts.compile(proto), devices=[device] * 2, trials=2)
            assert (len(tuned.curve), first.poll(), second.poll()) == (3, None, None)
            net.check(proto.graph.output[0].name, devices=[device], tuning=tuned)
    finally:
        tracker.terminate()


def test_another_address_is_warned_of(monkeypatch, capsys):
    class Unbound:
        def getsockname(self):
            return "0.0.0.0", 9090

    monkeypatch.setattr(server, "listen", lambda *_: Unbound())
    monkeypatch.setattr(server, "serve", lambda *_: None)
    assert cli.main(["serve", "--host", "0.0.0.0"]) == 0
    assert "can run any code" in capsys.readouterr().err


def test_a_tracker_that_other_machines_may_use_is_warned_of(monkeypatch, capsys):
    monkeypatch.setattr(server, "serve", lambda listener, *_: listener.close())
    assert (
        cli.main(["serve", "--port", "0", "--tracker", "tracker.invalid:9190", "--key", "k"]) == 0
    )
    assert "will send clients to 127.0.0.1" in capsys.readouterr().err


def test_a_port_in_use_is_an_error(capsys):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert cli.main(["serve", "--port", str(taken.getsockname()[1])]) == 1
    assert "cannot listen on 127.0.0.1" in capsys.readouterr().err


def test_a_model_pickles_as_its_saved_bytes(tmp_path):
    net, proto = small_cnn()
    model = ts.compile(proto, pin={"*": "cpu:1"}, threads=1)
    model.save(tmp_path / "m.tvms")
    assert (tmp_path / "m.tvms").read_bytes() in pickle.dumps(model)
    copy = pickle.loads(pickle.dumps(model))
    assert (devices_of(copy), copy.threads) == (devices_of(model), 1)
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        assert_close(pool.apply(model, (), net.feed), reference(proto, net.feed))
