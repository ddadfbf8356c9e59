"""Devices, arrays, calling built functions, and libraries of them."""

import shutil
import struct
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import tvm
import tvm_ffi.libinfo
from tvm import tirx

import schedules
import topi_ext
import tvmsched as ts
from schedules import hardware
from tests.nets import python
from tests.operators import call, random
from tvmsched import te

needs_cc = pytest.mark.skipif(not shutil.which("cc"), reason="needs a C compiler")


def lowered(name, target, operation=topi_ext.add):
    n = te.var("n")
    a, b = te.placeholder((n,), name="A"), te.placeholder((n,), name="B")
    c = operation(a, b)
    return ts.lower(schedules.default([c], target), [a, b, c], name)


def test_device_names():
    names = ("llvm", 1, "CPU:1", "gpu", 2, "opencl:7", 4, "llvm -mcpu=skylake", tvm.cpu())
    printed = "cpu:0 cpu:0 cpu:1 cuda:0 cuda:0 opencl:7 opencl:0 cpu:0 cpu:0"
    assert [str(ts.context(name)) for name in names] == printed.split()
    assert [ts.device(name).device_type for name in ("cpu", "cuda", "opencl")] == [1, 2, 4]
    assert ts.context("cuda", 1) == ts.device("cuda:1") != ts.device("cpu:1")
    assert all(device.exist for device in ts.devices())
    for name in ("tpu", "cpu:x", "cpu:-1", "", 99, None):
        with pytest.raises(ts.DeviceError, match="unknown device"):
            ts.device(name)
    with pytest.raises(ts.DeviceError, match="opencl:99 is absent"):
        ts.empty(3, device="opencl:99")


@pytest.mark.parametrize("missing", ["driver", "package"])
def test_exist_never_raises_or_prints(missing, tmp_path):
    script = """
        import os, sys, tvmsched as ts
        os.dup2(1, 2)
        if sys.argv[1] == "package":
            sys.modules["pyopencl"] = None
        print([ts.device(name).exist for name in ("cpu", "opencl:64", "cuda:64")])
    """
    assert python(script, missing, OCL_ICD_VENDORS=str(tmp_path)) == "[True, False, False]\n"


@pytest.mark.parametrize("dtype", ["float32", "float16", "int64", "uint8", "bool", ">f8"])
def test_arrays_hold_a_copy(dtype, ts_device):
    for values in (random(3, 8).astype(dtype)[:, ::2], np.ones((), dtype), np.ones((2, 0), dtype)):
        array = ts.array(values, ts_device)
        expected, values[...] = values.copy(), 0
        assert (array.shape, array.dtype, array.device) == (
            values.shape,
            values.dtype.name,
            ts_device,
        )
        np.testing.assert_array_equal(ts.array(array, "cpu:1").numpy(), expected)


def test_dlpack_shares_cpu_memory():
    array = ts.array(tvm.runtime.tensor(np.float32([1, 2])))
    view = np.from_dlpack(array)
    array.copyfrom(np.float32([3, 4]))
    assert view.tolist() == [3, 4]


def test_numpy_arguments_and_many_threads(ts_device):
    function = ts.build(lowered("add", ts_device), ts_device)

    def work(size):
        a, out = random(2 * size)[::2], np.zeros(size + 1, np.float32)[1:]
        for _ in range(20):
            function(a, a, out)
            np.testing.assert_array_equal(out, 2 * a)

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(work, (0, 1, 5000, 20001)))


def test_repeated_calls_take_their_own_arrays_and_sizes(ts_device):
    module = ts.build(
        [lowered("add", ts_device), lowered("subtract", ts_device, topi_ext.subtract)], ts_device
    )
    for seed, size in enumerate((4, 4, 9, 4, 9)):
        a, b = random(size, seed=seed), random(size, seed=seed + 10)
        for name, due in (("add", a + b), ("subtract", a - b)):
            np.testing.assert_array_equal(call(module[name], ts_device, a, b, outputs=[a]), [due])


def test_bad_calls(ts_device):
    function = ts.build(lowered("add", ts_device), ts_device)
    good, frozen = ts.empty(4, "float32", ts_device), np.frombuffer(bytes(16), np.float32)
    function(good, good, good)  # what passed once must excuse nothing else
    for args, message in (
        ((good, good), r"takes \(A, B, T_add\)"),
        ((good, ts.empty(5, "float32", ts_device), good), r"B has shape \(5,\), not \(4,\).*n = 4"),
        ((good, np.zeros(4), good), "B is float64"),
        ((good, ts.empty(4, "int32", ts_device), good), "B is int32"),
        ((good, 1.0, good), "B must be an array"),
        ((good, ts.empty(4, device="cpu:1"), good), "needs one device"),
        ((good, good, frozen), "read-only"),
    ):
        with pytest.raises(ts.InputError, match=message):
            function(*args)


def test_time_evaluator(ts_device):
    n = te.var("n")
    count = te.placeholder((n,), "int32")
    more = topi_ext.add(count, 1)
    function = ts.build(schedules.default([more], ts_device), [count, more], ts_device)
    calls = ts.array(np.zeros(1, np.int32), ts_device)
    result = function.time_evaluator(function.entry_name, ts_device, number=5, repeat=3)(
        calls, calls
    )
    assert len(result.results) == 3
    assert result.min > 0
    assert calls.numpy() == 1 + 5 * 3
    function.time_evaluator(function.entry_name, ts_device, 1, 1, min_repeat_ms=200)(calls, calls)
    assert calls.numpy() > 1 + 5 * 3 + 2


def test_parallel_loops_leave_affinity_alone_and_survive_fork():
    python("""
        import os, signal, sys, time, numpy as np, tvmsched as ts
        from tests.tvmsched.runtime.test_operators import lowered
        function, cores = ts.build(lowered("add", "llvm")), os.sched_getaffinity(0)
        def check():
            a, out = np.ones(100000, "f4"), np.zeros(100000, "f4")
            function(a, a, out)
            assert (out == 2).all() and os.sched_getaffinity(0) == cores
        check()
        time.sleep(0.5)  # with a thread of TVM's pool asleep, a child would hang as it exits
        for calls in (0, 2):
            if (child := os.fork()) == 0:
                signal.alarm(60)
                for _ in range(calls):
                    check()
                sys.exit(0)
            assert os.waitpid(child, 0)[1] == 0
    """)


@pytest.mark.parametrize("target", ["llvm", "llvm -system-lib"])
@pytest.mark.parametrize("threads", [1, 3])
def test_parallel_loops_from_many_callers(target, threads, monkeypatch):
    monkeypatch.setenv("TVM_NUM_THREADS", str(threads))
    function = ts.build(lowered(f"add_on_{threads}", "llvm"), target=target)

    def check(size):
        a, b = random(size), random(size, seed=1)
        np.testing.assert_array_equal(call(function, "cpu", a, b, outputs=[a]), [a + b])

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(check, [1, 2, 1000, 100003] * 20))


def test_a_barrier_in_a_parallel_loop_is_refused():
    def loops(_, outputs):
        i = tirx.Var("i", "int32")
        body = tirx.For(i, 0, 8, tirx.ForKind.PARALLEL, tirx.BufferStore(outputs[0], i, [i]))
        for name in ("barrier_when_finish", "launch_point"):
            body = tirx.AttrStmt(0, f"pragma_parallel_{name}", tirx.const(1), body)
        return body

    out = te.extern((8,), [], loops, dtype="int32")
    with pytest.raises(ts.DeviceError, match="make it two parallel loops"):
        ts.build(te.create_schedule(out.op), [out])(ts.empty(8, "int32"))


def _library():
    operations = {"add": topi_ext.add, "subtract": topi_ext.subtract}
    targets = ("llvm", "opencl", "cuda")
    return ts.build({t: [lowered(name, t, op) for name, op in operations.items()] for t in targets})


def _check_library(module, device):
    a, b = random(1000), random(1000, seed=1)
    for name, expected in (("add", a + b), ("subtract", a - b)):
        np.testing.assert_array_equal(call(module[name], device, a, b, outputs=[a]), [expected])


@pytest.mark.parametrize("suffix", [pytest.param(".so", marks=needs_cc), ".o", ".tar", ".tvml"])
def test_many_operators_and_targets_in_one_file(suffix, ts_device, tmp_path):
    path = tmp_path / f"mes opérateurs{suffix}"
    ts.build(lowered("add", "llvm", topi_ext.multiply)).export_library(path)
    older = ts.load_module(path)
    _library().export_library(path)
    _check_library(ts.load_module(path), ts_device)
    assert call(older, "cpu", np.float32([3]), np.float32([4]), outputs=[np.float32([0])]) == [12]


@pytest.mark.parametrize("version", [1, 2])
def test_each_version_of_the_format_opens(version, ts_device):
    """A fixture has `_library`'s functions, with CPU code for SSE2. Never regenerate one."""
    module = ts.load_module(Path(__file__).with_name(f"version{version}.tvml"))
    if ts_device.kind != "opencl" and hardware.host_machine() != "x86_64":
        with pytest.raises(ts.DeviceError, match="built for sse2"):
            _check_library(module, ts_device)
    else:
        _check_library(module, ts_device)


def test_importing_one_module_into_another():
    module = ts.build(lowered("add", "llvm"))
    module.import_module(ts.build(lowered("subtract", "llvm", topi_ext.subtract)))
    _check_library(module, "cpu")
    with pytest.raises(ts.Error, match="two cpu functions are called 'add'"):
        module.import_module(module)
    with pytest.raises(ts.Error, match="no function 'sub', but: add, subtract"):
        module["sub"]


def test_damaged_libraries(tmp_path):
    path = tmp_path / "ops.tar"
    _library().export_library(path)
    data = path.read_bytes()
    for at in (*range(0, len(data), len(data) // 150), *range(len(data) - 20, len(data))):
        for damaged in (data[:at], data[:at] + bytes([data[at] ^ 1]) + data[at + 1 :]):
            path.write_bytes(damaged)
            with pytest.raises(ts.ModelError, match=r"ops\.tar"):
                ts.load_module(path)


def test_a_newer_library_is_refused_by_name(tmp_path):
    _library().export_library(path := tmp_path / "ops.tvml")
    data = path.read_bytes()
    path.write_bytes(data[:8] + struct.pack("<I", 99) + data[12:])
    with pytest.raises(ts.ModelError, match=r"format version 99.*upgrade"):
        ts.load_module(path)


def test_exporting_without_a_c_compiler(tmp_path, monkeypatch):
    module = ts.build(lowered("add", "llvm"))
    monkeypatch.setenv("PATH", "")
    with pytest.raises(ts.ModelError, match=r"needs the C compiler.*\.tvml"):
        module.export_library(tmp_path / "ops.so")
    assert not list(tmp_path.iterdir())


def test_the_system_library(ts_device, tmp_path):
    function = lowered("registered_add", ts_device)
    ts.build(function, target=ts_device, target_host="llvm -system-lib").export_library(
        tmp_path / "s.tvml"
    )
    script = """
        import sys, numpy as np, tvmsched as ts
        assert not ts.system_lib().names
        ts.load_module(sys.argv[1])
        out = np.zeros(2, "f4")
        ts.system_lib()["registered_add"](np.ones(2, "f4"), np.ones(2, "f4"), out)
        print(out)
    """
    assert python(script, tmp_path / "s.tvml") == "[2. 2.]\n"


@pytest.mark.parametrize(("machine", "number"), [("aarch64", 183), ("x86_64", 62)])
def test_cross_compiling(machine, number, tmp_path):
    target = (
        f"llvm -mtriple={machine}-linux-gnu -mcpu={'cortex-a72' if number == 183 else 'haswell'}"
    )
    a, b = te.placeholder((37, 64)), te.placeholder((64, 50))
    c = topi_ext.gemm(a, b)
    module = ts.build(schedules.default([c], target), [a, b, c])
    module.export_library(tmp_path / "gemm.o")
    assert struct.unpack_from("<H", (tmp_path / "gemm.o").read_bytes(), 18) == (number,)
    assert ("fmla" if number == 183 else "vfmadd") in module.get_source("asm")
    if machine != hardware.host_machine():
        with pytest.raises(ts.DeviceError, match="which this CPU lacks"):
            ts.load_module(tmp_path / "gemm.o")(random(37, 64), random(64, 50), random(37, 50))


@pytest.mark.parametrize(
    "target", ["vulkan", "llvm -mcpu=nonesuch", "llvm -mtriple=riscv64", "opencl -fast"]
)
def test_unknown_targets(target):
    with pytest.raises(ts.DeviceError):
        ts.build(lowered("add", "llvm"), target)


@needs_cc
def test_calling_a_library_from_c(tmp_path):
    _library().export_library(tmp_path / "libops.so")
    folders = [Path(tvm.__file__).parent / "lib", Path(tvm_ffi.__file__).parent / "lib"]
    flags = [
        f"-I{path}"
        for path in (
            tvm_ffi.libinfo.find_include_path(),
            tvm_ffi.libinfo.find_dlpack_include_path(),
        )
    ]
    flags += [flag for folder in folders for flag in (f"-L{folder}", f"-Wl,-rpath,{folder}")]
    flags += ["-Wl,--no-as-needed", "-ltvm_runtime", "-ltvm_ffi"]
    source = Path(__file__).parents[3] / "tutorials" / "call_from_c.c"
    subprocess.run(["cc", source, "-o", tmp_path / "program", *flags], check=True)
    assert (
        subprocess.check_output([tmp_path / "program", tmp_path / "libops.so"], text=True)
        == "11 22 33 44\n"
    )
