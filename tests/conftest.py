import math
import os
import time
import zlib
from collections import Counter
from dataclasses import replace

import pytest

os.environ["ORT_DISABLE_TELEMETRY"] = "1"
os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"

from schedules import hardware

pytest.register_assert_rewrite("tests.nets")


_CPUS = ["avx512", "avx2", "neon", "tiny-caches"]
_BEGAN = time.monotonic()


def pytest_addoption(parser):
    parser.addoption("--thorough", action="store_true", help="every seed, on every kind of CPU")
    parser.addoption(
        "--seconds", type=float, default=math.inf, help="after these, skip the cases not yet begun"
    )


@pytest.hookimpl(trylast=True)  # after -k has chosen
def pytest_collection_modifyitems(config, items):
    """Each case runs on two of the four kinds of CPU, and other seeded tests on half the seeds."""

    def is_kept(item):
        if item.get_closest_marker("thorough"):
            return False
        given = getattr(item, "callspec", None)
        if given and "any_cpu" in given.params:
            cpu = given.params["any_cpu"]
            case = item.name.replace(cpu, "").encode()
            return (zlib.crc32(case) + _CPUS.index(cpu)) % 2 == 0
        return not given or given.params.get("seed", 0) % 2 == 0

    if not config.getoption("thorough"):
        config.hook.pytest_deselected(items=[item for item in items if not is_kept(item)])
        items[:] = filter(is_kept, items)
    if config.getoption("seconds") < math.inf:
        _first_cases_first(items)


def _first_cases_first(items):
    """In rounds, each with twice the cases of the last, so that a cut thins all tests alike."""
    seen, rounds = Counter(), {}
    for item in items:
        seen[test := (item.path, item.originalname)] += 1
        rounds[item] = (seen[test] - 1).bit_length() + bool(item.get_closest_marker("long"))
    items.sort(key=lambda item: -1 if item.get_closest_marker("every_case") else rounds[item])


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup(item):
    is_late = time.monotonic() - _BEGAN > item.config.getoption("seconds")
    if is_late and not item.get_closest_marker("every_case"):
        pytest.skip("out of time")


@pytest.fixture(autouse=True, scope="session")
def _session_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TVMSCHED_CACHE_DIR", str(tmp_path_factory.mktemp("cache")))
        patch.delenv("TVMSCHED_CPU_ISA", raising=False)
        yield


@pytest.fixture
def cache_dir(tmp_path, monkeypatch):
    """An empty cache."""
    monkeypatch.setenv("TVMSCHED_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture(params=_CPUS)
def any_cpu(request, monkeypatch):
    """Schedule for each kind of CPU in turn.

    Where this machine lacks the instructions, the same loops and vector widths are compiled to
    those it has. Tiny caches make small problems take the paths that block for large ones.
    """
    host = hardware.host_instruction_sets()
    isa = hardware.INSTRUCTION_SETS.get(request.param, host[0])
    if isa not in host:
        isa = replace(host[0], vector_bytes=isa.vector_bytes, registers=isa.registers, dot=0)
    caches = (1 << 10, 8 << 10) if request.param == "tiny-caches" else ()
    target = hardware.Cpu(isa, *caches)
    monkeypatch.setattr(hardware, "host_cpu", lambda: target)
    return target


@pytest.fixture
def compiles(cache_dir, monkeypatch):
    """The plans that have been compiled, with nothing cached before."""
    from tvmsched.compiler import pipeline

    plans, build = [], pipeline.build_plan
    monkeypatch.setattr(pipeline, "build_plan", lambda *x: plans.append(build(*x)) or plans[-1])
    return plans


@pytest.fixture(scope="session")
def minilm():
    hub = pytest.importorskip("huggingface_hub")
    try:
        return hub.hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")
    except OSError as error:
        pytest.skip(f"MiniLM doesn't download: {error}")


@pytest.fixture
def launches(monkeypatch):
    """Counts OpenCL's launches. From `failing` on, the driver is given a block that it refuses."""
    import pyopencl

    state, launch = {"count": 0, "failing": math.inf}, pyopencl.enqueue_nd_range_kernel

    def counted(queue, kernel, grid, block):
        state["count"] += 1
        return launch(
            queue, kernel, grid, block if state["count"] < state["failing"] else (1 << 30,)
        )

    monkeypatch.setattr(pyopencl, "enqueue_nd_range_kernel", counted)
    return state


@pytest.fixture
def transfers(monkeypatch):
    """Lists the bytes of each copy between OpenCL and the host. `within` adds up the others."""
    import pyopencl

    class Transfers(list):
        within = 0

        def clear(self):
            self[:], self.within = [], 0

    found, copy = Transfers(), pyopencl.enqueue_copy

    def noted(queue, *ends, **options):
        found.extend(x.nbytes for x in ends if hasattr(x, "nbytes"))
        found.within += options.get("byte_count", 0)
        return copy(queue, *ends, **options)

    monkeypatch.setattr(pyopencl, "enqueue_copy", noted)
    return found
