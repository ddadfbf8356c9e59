"""What the drivers' documentation asks of a client, with stand-ins for hardware that has limits."""

import sys
import types

import pytest

import tvmsched as ts
from tests import simulator
from tests.nets import Net, devices_of, small_cnn
from tvmsched.runtime.devices import cuda, cuda_compiler, opencl

pytestmark = pytest.mark.filterwarnings("error::tvmsched.FallbackWarning")
needs_opencl = pytest.mark.requires_device("opencl")


@pytest.fixture
def nvrtc(monkeypatch):
    """The simulator's nvcc, which is 13.0 and doesn't know sm_120, and an NVRTC 12 if it is set."""
    monkeypatch.setattr(cuda_compiler, "_nvcc", lambda: str(simulator.SOURCE / "nvcc"))
    monkeypatch.setattr(cuda_compiler, "_has_nvrtc", lambda: False)

    def install():
        library = types.SimpleNamespace(
            nvrtcVersion=lambda: (0, 12, 8),
            nvrtcCreateProgram=lambda *_: (0, None),
            nvrtcCompileProgram=lambda *_: (0,),
            nvrtcGetCUBINSize=lambda _: (0, 5),
            nvrtcGetCUBIN=lambda *_: None,
            nvrtcDestroyProgram=lambda _: None,
        )
        monkeypatch.setitem(sys.modules, "cuda.bindings", types.SimpleNamespace(nvrtc=library))
        monkeypatch.setattr(cuda_compiler, "_has_nvrtc", lambda: True)

    return install


@pytest.mark.parametrize(
    ("arch", "driver", "message"),
    [
        (
            "sm_120",
            13000,
            r"nvcc doesn't know sm_120: sm_120 on this driver needs CUDA 12\.8 to 13",
        ),
        ("sm_86", 12040, r"nvcc 13 needs driver 580, and this one is for CUDA 12\.4.* 11\.1 to 12"),
    ],
)
def test_a_compiler_that_does_not_suit_gives_way_or_is_explained(arch, driver, message, nvrtc):
    with pytest.raises(ts.DeviceError, match=message):
        cuda_compiler.compile_source("", arch, driver)
    nvrtc()
    assert cuda_compiler.compile_source("", arch, driver) == bytes(5)


@needs_opencl
def test_a_card_that_both_drivers_list_is_counted_once(monkeypatch):
    card = types.SimpleNamespace(name="A card", slot="PCI 0:7")
    monkeypatch.setattr(cuda, "card", lambda index: [card][index])
    assert {ts.device("cuda"), ts.device("opencl")} <= set(ts.devices())
    monkeypatch.setattr(opencl.OpenCL, "_processor_id", card.slot)
    assert list(map(str, ts.devices())) == ["cpu:0", "cuda:0"]
    assert ts.device("opencl").exist


@needs_opencl
def test_a_kernel_with_a_limit_of_its_own_gets_smaller_blocks(monkeypatch):
    import pyopencl

    class Hungry(pyopencl.Kernel):
        def get_work_group_info(self, what, device):
            is_limit = what == pyopencl.kernel_work_group_info.WORK_GROUP_SIZE
            return 64 if is_limit else super().get_work_group_info(what, device)

    monkeypatch.setattr(pyopencl, "Kernel", Hungry)
    net, proto = small_cnn()
    model = net.check(proto.graph.output[0].name, devices="opencl", fallback=None)
    assert max(kernel.block[0] for kernel in model.placement._plan.kernels.values()) == 64


@needs_opencl
def test_sub_buffers_have_the_alignment_that_the_device_asks(monkeypatch):
    import pyopencl

    stream, offsets = ts.device("opencl")._stream(), []
    assert stream.alignment * 8 == ts.device("opencl")._hardware.mem_base_addr_align
    monkeypatch.setattr(stream, "alignment", 4096)
    copy = pyopencl.enqueue_copy
    monkeypatch.setattr(
        pyopencl,
        "enqueue_copy",
        lambda *x, **k: offsets.append(k.get("dst_offset", 0)) or copy(*x, **k),
    )
    net = Net()
    net.check(net.Sum(*(net.input((3,)) for _ in range(3))), devices="opencl")
    assert max(offsets) > 0
    assert not any(offset % 4096 for offset in offsets)


@needs_opencl
def test_a_kernel_with_more_arguments_than_the_device_takes_falls_back():
    hardware, net = ts.device("opencl")._hardware, Net()
    most = hardware.max_parameter_size * 8 // hardware.address_bits
    y = net.Concat(*(net.input((1,)) for _ in range(most)), axis=0, name="wide")
    with pytest.warns(ts.FallbackWarning, match=f"{most + 1} arguments: its limit is {most}"):
        assert devices_of(net.check(y, devices="opencl")) == {"wide": "cpu:0"}
