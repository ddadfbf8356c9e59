import json
import os
import random
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest

import tvmsched as ts
from schedules import knobs
from tests.nets import assert_close, reference, small_cnn
from tests.random_graphs import RandomNet
from tvmsched import cli, tc, te, tune
from tvmsched.runtime.formats import tuning
from tvmsched.tune.search import Search


def _template(size):
    """The default repeats its work, one way is quick, and the others go wrong."""
    way = tune.knob("way", ["slow", "wrong", "crashes", "hangs", "raises", "quick"])
    if way == "crashes":
        os.kill(os.getpid(), signal.SIGKILL)
    time.sleep(1000 * (way == "hangs"))
    assert way != "raises"
    a, k = te.placeholder((size,)), te.reduce_axis((0, 2000 if way == "slow" else 1))
    b = te.compute((size,), lambda i: te.max(a[i] + (way == "wrong") - k.var * 1.0, k))
    return te.create_schedule(b.op), [a, b]


def test_candidates_that_fail_cost_a_trial_each(tmp_path):
    result = tune.template(_template, 2000, cache=(log := tmp_path / "new" / "log.jsonl"))
    errors = {x.config["way"]: x.error for x in tuning.read(log)}
    assert "another answer" in errors["wrong"]
    assert "crashed" in errors["crashes"]
    assert "too long" in errors["hangs"]
    assert "AssertionError" in errors["raises"]
    assert list(result.settings.values()) == [{"way": "quick"}]
    result.plot(tmp_path / "plot.svg")
    assert "6 trials" in (tmp_path / "plot.svg").read_text()

    for given in (log, result):
        built = tune.build(_template, 2000, tuning=given)
        built(x := np.arange(2000, dtype=np.float32), y := np.zeros_like(x))
        np.testing.assert_array_equal(x, y)
        assert built.get_source() != tune.build(_template, 2000, tuning=None).get_source()


def test_an_operator_tunes_on_its_first_call_and_a_log_seeds_the_next(tmp_path):
    source = "def f(float(M,K) A, float(N,K) B) -> (O) { O(m,n) min=! fabs(A(m,k) - B(n,k)) }"
    config, log = tc.TunerConfig().generations(1).pop_size(3).number_elites(1), tmp_path / "log"
    factory = tc.make_autotuned_options_factory("naive", config, log, store_to_cache=True)
    op, (a, b) = tc.define(source, factory).f, np.random.default_rng(0).random((2, 50, 70), "f")
    for _ in range(2):
        assert_close([op(a, b)], [abs(a[:, None] - b).min(-1)])
    assert len(tuning.read(log)) == 3
    found = tc.define(source).f.autotune((50, 70), (50, 70), cache=log, trials=3, threads=32)
    assert len({json.dumps(x.config, sort_keys=True) for x in tuning.read(log)}) == 6
    assert op.autotune(a, b, cache=log, generations=0).settings == found.settings
    assert tc.Options(found.serialize()).settings == found.settings


@pytest.mark.thorough
def test_a_model_on_two_devices_from_the_command_line(tmp_path):
    if not ts.device("opencl").exist:
        pytest.skip("there is no OpenCL device")
    (path := tmp_path / "m.onnx").write_bytes(small_cnn()[1].SerializeToString())
    command = [sys.executable, "-m", "tvmsched", "tune", path, "--devices", "cpu,opencl"]
    with subprocess.Popen([*command, "--seconds", "200"]) as process:
        log, text = tmp_path / "m.jsonl", ""
        while not (" on opencl" in text and " L2 " in text) and process.poll() is None:
            time.sleep(0.2)
            text = log.read_text() if log.exists() else ""
        process.send_signal(signal.SIGINT)
    assert process.returncode == 130
    assert log.read_text().startswith(text)
    assert not any(trial.error for trial in tuning.read(log))
    assert cli.main(["bench", str(path), "--tuning", str(log), "--repeat", "1"]) == 0


def test_a_log_is_used_and_saved_with_the_model(tmp_path):
    net, proto = small_cnn()
    (step,) = (x for x in ts.compile(proto).placement._plan.steps if x.origins[0].name == "stem")
    trials = [tuning.Trial(step.workload, {"block_tiles": n}, n, 9, n > 1) for n in (1, 2, 4)]
    tuning.append(log := tmp_path / "log", trials[:2])
    log.write_bytes(log.read_bytes() + b'{"version": 1, "workl')
    tuning.append(log, trials[2:])
    with pytest.warns(UserWarning, match="damaged line 3"):
        ts.compile(proto, tuning=log).save(tmp_path / "m.tvms")
    model = ts.load(tmp_path / "m.tvms")
    assert model._source.request.tuning == {step.workload: {"block_tiles": 2}}
    assert model.placement._plan.steps[0].launches != step.launches
    assert_close(model(**net.feed), reference(proto, net.feed))


def test_logs_of_each_version(tmp_path):
    (config,) = tuning.settings(Path(__file__).with_name("version1.jsonl")).values()
    assert config == {"tile": [6, 2], "reduce_in_lanes": False}
    for text, message in (('{"version": 2}', "version 2: upgrade"), ("a\nb", "not a tuning log")):
        (tmp_path / "log").write_text(text)
        with pytest.raises(ts.ModelError, match=message):
            ts.compile(small_cnn()[1], tuning=tmp_path / "log")


def test_the_cost_model_beats_chance():
    def best(is_guided):
        search = Search({name: list(range(8)) for name in "abcde"}, 1, (), is_guided)
        for _ in range(50):
            config = search.propose()
            cost = 1 + sum(abs(config.get(name, 1) - 5) for name in "abcde")
            search.learn(tuning.Trial("w", config, cost, 21, is_winner=True))
        return search.ratio

    assert best(True) < best(False)


def check_random_knobs(seed, monkeypatch, **options):
    rng, chosen = random.Random(seed), {}

    def choose(name, default, options):
        options = list(options) or [default]
        return options[chosen.setdefault(name, rng.randrange(60)) % len(options)]

    monkeypatch.setattr(knobs, "choose", choose)
    net = RandomNet(seed)
    net.check(*net.grow(4), **options)


@pytest.mark.parametrize("seed", range(8))
def test_any_setting_gives_the_right_answer(seed, monkeypatch, cache_dir):
    check_random_knobs(seed, monkeypatch)
