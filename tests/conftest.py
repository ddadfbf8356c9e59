import math
import os
from dataclasses import replace

import pytest

os.environ["ORT_DISABLE_TELEMETRY"] = "1"
os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"

from schedules import hardware
from tests.selection import CPUS

pytest.register_assert_rewrite("tests.nets")


@pytest.fixture(autouse=True, scope="session")
def _session_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TVMSCHED_CACHE_DIR", str(tmp_path_factory.mktemp("cache")))
        patch.delenv("TVMSCHED_CPU_ISA", raising=False)
        # Some tests start a pytest of their own, which doesn't know this run's options.
        patch.delenv("PYTEST_ADDOPTS", raising=False)
        yield


@pytest.fixture(autouse=True)
def _typical_speeds(request, monkeypatch):
    """Devices are not measured, so that no placement depends on how busy the machine is."""
    from tvmsched.compiler.calibration import Calibrator
    from tvmsched.partition import costs

    if not request.node.get_closest_marker("calibrates"):
        monkeypatch.setattr(Calibrator, "_speed", lambda *_: costs.TYPICAL_CPU)


@pytest.fixture
def cache_dir(tmp_path, monkeypatch):
    """An empty cache."""
    monkeypatch.setenv("TVMSCHED_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture(params=CPUS)
def any_cpu(request, monkeypatch):
    """Schedule for each kind of CPU in turn.

    Where this machine lacks the instructions, the same loops and vector widths are compiled to
    those it has. Tiny caches make small problems take the paths that block for large ones.
    """
    host = hardware.host_instruction_sets()
    isa = hardware.INSTRUCTION_SETS.get(request.param, host[0])
    if isa not in host:
        plain = hardware.Cpu(host[0]).without_tiles().isa
        isa = replace(plain, vector_bytes=isa.vector_bytes, registers=isa.registers, dot=0)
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


@pytest.fixture(scope="session")
def smollm():
    from tvmsched import ModelError
    from tvmsched.llm import files

    try:
        return files.find("HuggingFaceTB/SmolLM2-135M-Instruct")
    except ModelError as error:
        pytest.skip(f"SmolLM2 doesn't download: {error}")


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
