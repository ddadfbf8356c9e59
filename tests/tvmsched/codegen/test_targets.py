"""Code for every instruction set builds on any machine, and keeps its sums in registers."""

import re
import struct

import pytest
from tvm import te, topi

import schedules.cpu
from schedules import hardware
from schedules.program import Argument
from tests.nets import Net, small_cnn
from topi_ext import nn
from tvmsched.codegen import llvm
from tvmsched.codegen.formulas import Formulas
from tvmsched.compiler import driver, pipeline
from tvmsched.frontends.onnx import program
from tvmsched.graph.graph import placeholder
from tvmsched.partition.placer import Constraints, Placer
from tvmsched.runtime.host import locks
from tvmsched.runtime.plan.signature import CallSignature

ELF_MACHINE = {"x86_64": 62, "aarch64": 183}
MULTIPLY_ADD = {"avx512": r"vfmadd\w+.*%zmm", "avx2": r"vfmadd\w+.*%ymm", "neon": r"fmla\s+v"}
VECTOR_ON_STACK = r"%[yz]mm.*\(%rsp\)|\(%rsp\).*%[yz]mm|\b(ldr|str|ldp|stp)\s+q.*\[sp"


def _transformer_block():
    net = Net()
    x = net.LayerNormalization(net.input((19, 40)), *net.random(2, 40))
    x = net.MatMul(net.Softmax(net.MatMul(x, net.Transpose(x))), x)
    return net, net.model(net.Erf(net.MatMul(x, net.weight(40, 33))))


@pytest.mark.parametrize("isa", hardware.INSTRUCTION_SETS.values(), ids=lambda isa: isa.name)
@pytest.mark.parametrize("make", [small_cnn, _transformer_block])
@pytest.mark.sampled(3)
def test_models_cross_compile(isa, make):
    net, proto = make()
    source = driver.read(proto)
    placer = Placer(Constraints(source.request, source.nodes))
    with locks.TVM.held():
        graph = program.to_graph(source, CallSignature(tuple(x.shape for x in net.feed.values())))
        plan = pipeline.build_plan("", graph, hardware.Cpu(isa), placer, {}, False, lambda *_: None)
    machines = {
        struct.unpack_from("<H", code, 18)[0] for code in (*plan.objects.values(), plan.runner)
    }
    assert machines == {ELF_MACHINE[isa.machine]}


@pytest.mark.parametrize(
    ("name", "instruction"),
    [("avx512vnni", "vpdpbusd.*%zmm"), ("avx512", "vpmaddwd.*%zmm"), ("avx2", "vpmaddwd.*%ymm")],
)
def test_bytes_use_dot_products_and_never_spill(name, instruction):
    a, b = placeholder((128, 384), "uint8"), placeholder((384, 1536), "int8")
    arguments = [Argument(a), Argument(b, constant=True)]
    _assert_in_registers(name, arguments, nn.matmul(a, b, "int32"), instruction, 10)


def _assert_in_registers(name, arguments, out, instruction, count):
    isa = hardware.INSTRUCTION_SETS[name]
    cpu = hardware.Cpu(isa)
    phase = schedules.cpu.schedule(arguments, [out], cpu, free_layout=True, exact=False).phases[-1]
    function = llvm.Function.of(phase, isa, Formulas().slot)
    code = llvm.build({"kernel": function.code}, isa).inspect_source("asm")
    blocks = re.split(r"^\.LBB\w+:|^\s+(?:j\w+|b\.\w+|cbn?z)\s.*$", code, flags=re.MULTILINE)
    inner = [block for block in blocks if len(re.findall(instruction, block)) >= count]
    assert inner
    assert not any(re.search(VECTOR_ON_STACK, block) for block in inner)


def _matmul():
    a, b = placeholder((197, 768), "float32"), placeholder((768, 1000), "float32")
    return a, b, topi.nn.relu(nn.matmul(a, b))


def _convolution(stride):
    x, w = te.placeholder((1, 256, 14, 14)), te.placeholder((512, 256, 3, 3))
    return x, w, topi.nn.conv2d_nchw(x, w, stride, 1, 1)


@pytest.mark.parametrize("name", MULTIPLY_ADD)
@pytest.mark.parametrize("define", [_matmul, lambda: _convolution(1), lambda: _convolution(2)])
def test_inner_loops_use_full_vectors_and_never_spill(name, define):
    x, w, out = define()
    arguments = [Argument(x, (0, 2, 3, 1) if x.ndim == 4 else None), Argument(w, constant=True)]
    _assert_in_registers(name, arguments, out, MULTIPLY_ADD[name], 32)


@pytest.mark.parametrize(
    ("types", "instruction"), [(("uint8", "int8"), "tdpbusd"), (("float32",) * 2, "tdpbf16ps")]
)
def test_amx_multiplies_tiles_and_releases_them(types, instruction):
    a, b = placeholder((128, 384), types[0]), placeholder((384, 96), types[1])
    out = nn.matmul(a, b, "int32" if types[0] == "uint8" else "float32")
    isa, arguments = hardware.INSTRUCTION_SETS["amxbf16"], [Argument(a), Argument(b, constant=True)]
    phase = schedules.cpu.schedule(arguments, [out], hardware.Cpu(isa)).phases[-1]
    function = llvm.Function.of(phase, isa, Formulas().slot)
    code = llvm.build({"kernel": function.code}, isa).inspect_source("asm")
    assert all(x in code for x in ("ldtilecfg", instruction, "tilerelease"))
