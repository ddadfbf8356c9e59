import os
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import tvmsched as ts
from tests.nets import assert_close, reference, small_cnn
from tvmsched.runtime.host import cpu, thread_pool

V2 = "30 24 0:26 / /sys/fs/cgroup rw,nosuid shared:4 - cgroup2 cgroup2 rw"
V1 = """
31 24 0:27 {root} /sys/fs/cgroup/cpuset rw - cgroup cgroup rw,cpuset
32 24 0:28 {root} /sys/fs/cgroup/cpu,cpuacct rw - cgroup cgroup rw,cpu,cpuacct
""".strip()


@pytest.fixture
def machine(tmp_path, monkeypatch):
    """Has 16 cores of two threads each, and the files that it is given."""

    def make(files, allowed=range(32)):
        for n in range(32):
            siblings = f"sys/devices/system/cpu/cpu{n}/topology/thread_siblings_list"
            files[siblings] = f"{n % 16},{n % 16 + 16}"
        for name, text in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(text + "\n")
        monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(allowed))
        return cpu.thread_count(None), cpu.usable_cores()

    monkeypatch.setattr(cpu, "_ROOT", tmp_path)
    for name in ("_quota_files", "_core_of"):
        monkeypatch.setattr(cpu, name, getattr(cpu, name).__wrapped__)
    return make


def test_the_default_is_the_physical_cores_in_the_mask(machine):
    assert machine({}) == (16, 32)
    assert machine({}, [0, 1, 2, 16, 17, 20]) == (4, 6)


@pytest.mark.parametrize(
    ("own", "parent", "due"),
    [("max", "max", 16), ("250000", "max", 3), ("max", "400000", 4), ("900000", "50000", 1)],
)
def test_a_quota_of_cgroup_v2_holds_at_any_level(machine, own, parent, due):
    files = {"proc/self/cgroup": "0::/pods/one", "proc/self/mountinfo": V2}
    files["sys/fs/cgroup/pods/one/cpu.max"] = f"{own} 100000"
    files["sys/fs/cgroup/pods/cpu.max"] = f"{parent} 100000"
    assert machine(files)[0] == due


@pytest.mark.parametrize(("root", "folder"), [("/", "docker/abc/"), ("/docker/abc", "")])
@pytest.mark.parametrize(("quota", "due"), [(-1, 16), (100_000, 2)])
def test_a_quota_of_cgroup_v1_holds_inside_and_outside_a_container(
    machine, root, folder, quota, due
):
    groups = "5:cpuset:/other\n4:cpu,cpuacct:/docker/abc\n0::/docker/abc"
    files = {"proc/self/cgroup": groups, "proc/self/mountinfo": V1.format(root=root)}
    files[f"sys/fs/cgroup/cpu,cpuacct/{folder}cpu.cfs_quota_us"] = str(quota)
    files[f"sys/fs/cgroup/cpu,cpuacct/{folder}cpu.cfs_period_us"] = "50000"
    assert machine(files)[0] == due


def _dealt_to(model, feed):
    """Count the threads that a call's launches are dealt out to."""
    model(**feed)
    pool = thread_pool._idle[model.placement._plan.runner, model.threads][-1]
    shares = pool._shared[thread_pool.SHARES :: thread_pool.LINE]
    shares[:] = 0
    model(**feed)
    return np.count_nonzero(shares)


def test_a_call_takes_its_part_of_the_cores_that_others_want_too(monkeypatch):
    monkeypatch.setattr(cpu, "usable_cores", lambda: 12)
    net, proto = small_cnn()
    model, counts = ts.compile(proto, threads=6), []
    for others in (0, 6, 18, 30):
        thread_pool._demand[0] = others
        try:
            counts.append(_dealt_to(model, net.feed))
            assert thread_pool._demand[0] == others
        finally:
            thread_pool._demand[0] = 0
    assert counts == [6, 6, 3, 2]


def test_models_called_at_once_give_their_answers_and_their_cores_back():
    cases = [small_cnn(seed) for seed in range(2)]
    models = [ts.compile(proto, threads=3 + i) for i, (_, proto) in enumerate(cases)]
    start = threading.Barrier(4)

    def work(i):
        start.wait()
        return [models[i % 2](**cases[i % 2][0].feed) for _ in range(100)]

    with ThreadPoolExecutor(4) as threads:
        for i, results in enumerate(threads.map(work, range(4))):
            expected = reference(cases[i % 2][1], cases[i % 2][0].feed)
            for each in results:
                assert_close(each, expected)
    assert thread_pool._demand[0] == 0
