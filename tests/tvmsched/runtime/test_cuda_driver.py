"""Models on CUDA, with a simulated driver that runs the generated source on the CPU."""

import pytest

from tests import simulator
from tests.nets import python


@pytest.fixture(scope="module")
def simulated(tmp_path_factory):
    if not simulator.is_possible():
        pytest.skip("it needs cuda.h and a C++ compiler")
    return simulator.build(tmp_path_factory.mktemp("cuda"))


def _run(script, simulated, **more):
    preamble = """
        import ctypes, functools, os, pytest, tvmsched as ts
        from tests.nets import *
        driver = ctypes.CDLL("libcuda.so.1")
        counted = lambda name: ctypes.c_size_t.in_dll(driver, "simulated_" + name).value
    """
    python(preamble + script, **simulated | more)


@pytest.mark.thorough
def test_whole_and_split_models(simulated):
    script = """
        from tests.tvmsched.partition.test_pins import _copies_due, _random_graph
        assert (ts.device("cuda:1").name, ts.device("cuda:2").exist) == ("Simulated", False)
        assert ts.devices()[1:3] == [ts.device("cuda:0"), ts.device("cuda:1")]
        net, proto = small_cnn()
        model = net.check(proto.graph.output[0].name, devices="cuda", fallback=None)
        assert set(devices_of(model).values()) == {"cuda:0"}
        for seed in range(12):
            net, outputs, pin = _random_graph(seed, ("cpu:0", "cpu:1", "cuda:0", "cuda:1"))
            model = net.check(*outputs, pin=pin, fallback=None)
            assert sum(not x.nodes for x in model.placement) == _copies_due(net, outputs, pin)
    """
    _run(script, simulated)


def test_data_stays_on_the_gpu_and_copies_do_not_block(simulated):
    script = """
        import warnings; warnings.simplefilter("error", ts.FallbackWarning)
        from tests.tvmsched.test_run import two_outputs
        from tests.tvmsched.test_sessions import STATE, Oracle, decoder

        t = ts.eager.Tensor(x := np.arange(12, dtype=np.float32).reshape(3, 4)).cuda()
        y = (t[1:] @ t.T).sum(1)
        assert (y.device, y.np().tolist()) == (ts.device("cuda"), (x[1:] @ x.T).sum(1).tolist())

        net, proto, _ = two_outputs()
        (model := ts.compile(proto, devices="cuda"))(**net.feed)
        for rows in (300, 300, 200, 100):
            given, before = ts.array(x := net.random(rows, 8), "cuda"), counted("bytes")
            graphs = counted("graphs")
            results = model.run([given], device="cuda")
            assert counted("bytes") - before < 100
            assert_close([each.numpy() for each in results], reference(proto, {"x": x}))
        assert counted("graphs") == graphs  # new pointers and sizes only patch it

        net, proto = decoder()
        session = ts.compile(proto, state=STATE, devices="cuda").session()
        oracle = Oracle(net, proto)
        oracle.step(session, 2)
        assert counted("blocking") == 0
        os.environ["SIMULATE_FAILURE"] = "1"
        with pytest.warns(ts.FallbackWarning), pytest.raises(ts.DeviceError, match="is lost"):
            session([[1]])
        session.reset()
        Oracle(net, proto).step(session)
    """
    _run(script, simulated)


def test_dlpack_follows_the_rules_on_streams(simulated):
    script = """
        from tvmsched.runtime.devices import cuda_driver, dlpack

        def on_theirs(name, *args):
            with cuda_driver.card(0).using("test"):
                cuda_driver.call(name, *args, theirs)

        with cuda_driver.card(0).using("test"):
            theirs = cuda_driver.get(ctypes.c_void_p, "cuStreamCreate", 1)
        x = np.arange(24, dtype=np.float32).reshape(4, 6)
        source, size = ts.array(x, "cuda"), ctypes.c_size_t(x.nbytes)

        # Another library reads an array whose copy is still queued on our stream.
        lent, seen = dlpack.take(ts.array(source, "cuda"), theirs.value), np.zeros_like(x)
        ends = ctypes.c_void_p(seen.ctypes.data), ctypes.c_uint64(lent.address)
        on_theirs("cuMemcpyDtoHAsync_v2", *ends, size)
        assert (lent.shape, seen.tolist()) == (x.shape, x.tolist())
        assert np.from_dlpack(source, device="cpu").tolist() == x.tolist()

        class Theirs:
            def __init__(self, cut):
                self.array, self.cut = ts.empty(x.shape, device="cuda"), cut
                ends = (ctypes.c_uint64(each._memory.address) for each in (self.array, source))
                on_theirs("cuMemcpyDtoDAsync_v2", *ends, size)

            def __dlpack_device__(self):
                return 2, 0

            def __dlpack__(self, stream):
                with cuda_driver.card(0).using("test"):
                    event = cuda_driver.get(ctypes.c_void_p, "cuEventCreate", 0)
                    cuda_driver.call("cuEventRecord", event, theirs)
                    cuda_driver.call("cuStreamWaitEvent", ctypes.c_void_p(stream), event, 0)
                # The simulated GPU's memory is the host's, so NumPy can describe a view of it.
                block = (ctypes.c_float * 24).from_address(self.array._memory.address)
                whole = np.ctypeslib.as_array(block)
                capsule = self.cut(whole.reshape(x.shape)).__dlpack__()
                dlpack._opened(capsule)[0].device = 2, 0
                return capsule

        net = Net()
        y = net.Neg(net.input(x, "x", ["m", "n"]))
        model = ts.compile(net.model(y), devices="cuda")
        for cut in (lambda a: a, lambda a: a[1:], lambda a: a.T, lambda a: a[::-1, 1::2]):
            assert_close(model.run([given := Theirs(cut)]), [-cut(x)])
        model.run([x], out={y: (target := Theirs(lambda a: a))})
        assert_close([target.array.numpy()], [-x])
        with pytest.raises(ts.InputError, match="overlaps an input"):
            model.run([target.array], out={y: target})
        with pytest.raises(ts.InputError, match="must be contiguous"):
            model.run([x], out={y: Theirs(lambda a: a.T)})
    """
    _run(script, simulated)


def test_operators_need_only_the_driver(simulated, tmp_path):
    script = f"""
        from pathlib import Path
        from tests.schedules.stages.test_classic import shared_memory_gemm
        from tests.tvmsched.runtime import test_operators
        import schedules, topi_ext
        from tvmsched import te

        old = Path(test_operators.__file__).with_name("version1.tvml")
        test_operators._check_library(ts.load_module(old), "cuda")

        a, scale = te.placeholder((te.var("n"), 5)), te.var("scale", "float32")
        total = topi_ext.sum(a, axis=0)
        b = te.compute(a.shape, lambda i, j: a[i, j] * scale + total[j])
        functions = [ts.lower(schedules.default([b], "cuda"), [a, scale, b], "scaled")]
        functions.append(ts.lower(*shared_memory_gemm(*map(te.var, "mnk")), "gemm"))
        ts.build(functions, "cuda").export_library("{tmp_path}/ops.tvml")
        os.environ["PATH"] = os.environ["CUDA_HOME"] = ""  # the library has its machine code
        module, rng = ts.load_module("{tmp_path}/ops.tvml"), np.random.default_rng(0)
        for n, by in ((3, 2.5), (700, -1.0), (0, 1.0)):
            module["scaled"](x := rng.random((n, 5), np.float32), by, y := np.zeros_like(x))
            assert_close([y], [x * np.float32(by) + x.sum(0)])
        a, b = rng.random((2, 70, 70), np.float32)
        module["gemm"](a, b, c := np.zeros_like(a))
        assert_close([c], [a @ b])
        assert "libcudart" not in Path("/proc/self/maps").read_text()
    """
    _run(script, simulated)


def test_faults_fall_back(simulated):
    script = """
        net = Net()
        x = net.input((64, 64))
        away = net.Neg(net.MatMul(x, x), name="away")
        proto = net.model(away, net.MatMul(x, net.weight(64, 64)))
        options = {"pin": {"*": "cpu", "away": "cuda"}}
        faults = {"SIMULATED_MEMORY": "out of memory", "SIMULATE_FAILURE": "finish its work"}
        for setting, message in faults.items():
            model = net.check(*(x.name for x in proto.graph.output), fallback=None, **options)
            os.environ[setting] = "1"
            with pytest.warns(ts.FallbackWarning, match=message):
                assert_close(ts.compile(proto, **options)(**net.feed), reference(proto, net.feed))
            del os.environ[setting]
    """
    _run(script, simulated)


_LAUNCH = """
        from tvmsched.runtime.devices.base import Call, Place
        from tvmsched.runtime.plan import Kernel

        head = 'extern "C" __global__ void __launch_bounds__(64) k(float* x) {{\\n'
        source = head + {body!r} + "\\n}}\\n"
        stream, x = ts.device("cuda")._stream(), ts.array(np.zeros(64, np.float32), "cuda")
        with pytest.raises(ts.DeviceError, match={message!r}):
            kernel = Kernel("k", source, shared_bytes={shared})
            place = Place(x._memory, 0, 256)
            call = Call(stream.load([kernel], b""), "k", [place], (1, 1, 1), ({threads}, 1, 1))
            stream.record([call], 1, Place(None))([], np.zeros(0))
            stream.finish()
"""
_SHARED = "__shared__ float s[64];\n"


@pytest.mark.parametrize(
    ("body", "threads", "shared", "message"),
    [
        ("*(float4*)(x + 2) = make_float4(1, 2, 3, 4);", 1, 0, "misaligned address"),
        ("x[threadIdx.x + 1] = 1;", 64, 0, "out of bounds"),
        (_SHARED + "s[threadIdx.x + 1] = 1;", 64, 0, "out of bounds"),
        (_SHARED + "s[threadIdx.x] = 1; x[threadIdx.x] = s[63 - threadIdx.x];", 64, 0, "race"),
        ("if (threadIdx.x < 40) __syncthreads();", 64, 0, "not all threads reach a barrier"),
        ("if (threadIdx.x) x[1] = __shfl_xor_sync(~0u, x[0], 1);", 32, 0, "not all 32 lanes"),
        ("", 128, 0, "cannot run its kernels"),
        ("", 64, 100 << 10, "cannot prepare its kernels"),
        ("__shared__ float s[12289];", 64, 0, "too much shared data"),
    ],
    ids=["alignment", "global", "shared", "race", "barrier", "warp", "block", "dynamic", "static"],
)
def test_the_simulator_faults_where_a_gpu_would(body, threads, shared, message, simulated):
    _run(_LAUNCH.format(body=body, threads=threads, shared=shared, message=message), simulated)


@pytest.mark.thorough
def test_shipped_weights_travel_while_the_kernel_before_runs(simulated, tmp_path):
    """The simulator copies as late as it may, so a kernel that didn't wait would read NaN."""
    script = f"""
        from pathlib import Path
        from tests.decoders import Checkpoint
        from tests.tvmsched.llm.test_placement import FAST, SLOW
        from tvmsched import llm
        from tvmsched.runtime.plan import timeline

        model, budget = Checkpoint(Path({str(tmp_path)!r}), layers=3, hidden=128), 450_000
        options = dict(memory=dict(cuda=budget), costs=dict(cuda=FAST, cpu=SLOW), fallback=None)
        lm = llm.load(model.folder, devices=["cuda", "cpu"], **options)
        model.check(lm, steps=(32, 1))
        assert 0 < lm.memory["cuda:0"] <= budget

        plan = lm.placement.prompt._plan
        runs = timeline.runs(plan, str, stepwise=True)
        large = [x for x in runs if x.is_prefetch and plan.buffers[x.leg[0]].size > 30_000]
        assert len(large) >= 5
        for copy in large[1:]:
            (reader,) = (x for x in runs if copy in x.after)
            between = runs[runs.index(copy) : runs.index(reader)]
            assert any(x.device == "cuda:0" and not x.leg for x in between)
    """
    _run(script, simulated)


@pytest.mark.thorough
def test_onnx_runtimes_provider_and_addresses(simulated):
    script = """
        from tvmsched import ort
        cuda = "CUDAExecutionProvider"
        assert (ort.get_device(), ort.get_available_providers()[0]) == ("GPU", cuda)
        net = Net()
        proto, x = net.model(y := net.Exp(net.input((7,)))), net.random(8)
        providers = [(cuda, {"device_id": 1, "cudnn_conv_algo_search": "DEFAULT"})]
        session = ort.InferenceSession(proto.SerializeToString(), providers=providers)
        assert set(devices_of(session.get_model()).values()) == {"cuda:1"}
        given, made = (ort.OrtValue.ortvalue_from_numpy(x, "cuda", 1) for _ in range(2))
        for at in (0, 1):
            binding = session.io_binding()
            binding.bind_input("x0", "cuda", 1, np.float32, (7,), given.data_ptr() + 4 * at)
            binding.bind_output(y, "cuda", 1, np.float32, (7,), made.data_ptr() + 4 * at)
            session.run_with_iobinding(binding)
            assert_close([made.numpy()[at : at + 7]], [np.exp(x[at : at + 7])])
    """
    _run(script, simulated)
