"""Classic programs around Relay: modules, passes, annotation, executors and dynamic shapes."""

import importlib
import pickle
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from tvmsched.classic.relay.expr_functor import ExprMutator, ExprVisitor

import tvmsched as ts
from tests.nets import assert_close, devices_of, reference, small_cnn
from tests.operators import random
from tvmsched import classic as tvm
from tvmsched.classic import relay, te
from tvmsched.classic.contrib import graph_executor

A, B = random(2, 3), random(2, 3, seed=1)
x, y = (relay.var(name, shape=(2, 3)) for name in "xy")


def _typed(value):
    return relay.transform.InferType()(tvm.IRModule.from_expr(value))["main"].body.checked_type


def _compiled(params, body, **options):
    return relay.create_executor(**options).evaluate(relay.Function(params, body))


def test_the_installed_tvm_is_left_as_it_was():
    program = """if True:
        import tvm, tvm.topi
        homes = tvm, tvm.te, tvm.tirx, tvm.topi, tvm.topi.nn, tvm.te.Tensor, tvm.tirx.Var
        before = [dict(vars(x)) for x in homes]
        import tvmsched.classic
        for old, home in zip(before, homes):
            assert all(vars(home)[name] is value for name, value in old.items())
            assert all(type(x) is type(tvm) for name, x in vars(home).items() if name not in old)
    """
    subprocess.run([sys.executable, "-c", program], check=True)


def test_a_library_is_exported_and_loaded(tmp_path):
    weights = {"w": tvm.nd.array(B), "unused": A}
    body = relay.nn.dense(x, relay.var("w"))
    with tvm.transform.PassContext(opt_level=3):
        graph, lib, params = relay.build(tvm.IRModule.from_expr(body), "llvm", params=weights)
    lib.export_library(tmp_path / "net.so")
    loaded = tvm.runtime.load_module(tmp_path / "net.so")
    for module in (
        graph_executor.GraphModule(loaded["default"](tvm.cpu())),
        graph_executor.create(graph, lib, tvm.cpu()),
    ):
        module.load_params(relay.save_param_dict(params))
        module.set_input("x", A.astype("float64"))
        module.run()
        assert_close([module.get_output(0).asnumpy()], [A @ B.T])
        assert (module.get_input_index("x"), module.get_input_index("w")) == (0, -1)
        assert len(module.module.time_evaluator("run", tvm.cpu(), 1, 2)().results) == 2


def test_parameters_are_kept_in_tvms_format():
    loaded = relay.load_param_dict(relay.save_param_dict({"a": tvm.nd.array(A)}))
    np.testing.assert_array_equal(loaded["a"].numpy(), A)
    with pytest.raises(ts.InputError, match="not parameters"):
        relay.load_param_dict(b"nothing of the kind")


def test_an_onnx_model_is_imported():
    net, proto = small_cnn(batch="n")
    mod, params = relay.frontend.from_onnx(proto, {"image": (1, 3, 32, 32)})
    mod = tvm.transform.Sequential([relay.transform.InferType(), relay.transform.FoldConstant()])(
        mod
    )
    assert mod["main"].params[0].checked_type == relay.TensorType((1, 3, 32, 32))
    result = relay.create_executor("graph", mod, tvm.cpu(), "llvm", params).evaluate()(**net.feed)
    assert_close([result.numpy()], reference(proto, net.feed))
    changed = relay.Function(mod["main"].params, relay.nn.softmax(mod["main"].body))
    with pytest.raises(ts.ModelError, match=r"from_onnx.*whole"):
        relay.build(changed)


@pytest.mark.requires_device("opencl")
@pytest.mark.parametrize("is_rewritten", [False, True])
def test_annotations_and_the_fallback_device_place_operators(is_rewritten):
    mod = tvm.IRModule.from_expr(relay.exp(relay.annotation.on_device(x + y, tvm.cpu())))
    if is_rewritten:
        mod = relay.transform.RewriteAnnotatedOps(tvm.opencl().device_type)(mod)
        copied = relay.device_copy(x + y, tvm.cpu(), tvm.opencl())
        assert tvm.ir.structural_equal(mod["main"], relay.Function([x, y], relay.exp(copied)))
    with tvm.transform.PassContext(config={"relay.fallback_device_type": 4}):
        lib = relay.build(mod, {tvm.cpu(): tvm.target.Target("llvm"), "opencl": "opencl"})
        machine = tvm.runtime.vm.VirtualMachine(relay.vm.compile(mod, {1: "llvm", 4: "opencl"}), [])
    assert sorted(devices_of(lib.model).values()) == ["cpu:0", "opencl:0"]
    assert_close([machine.invoke("main", A, y=B).numpy()], [np.exp(A + B)])


def test_one_build_serves_every_size():
    data, n = relay.var("data", shape=(relay.Any(), 2, relay.Any(), 4)), relay.var("n", "int32")
    conv = relay.nn.conv2d(data, w := relay.var("w"), channels=3, kernel_size=1)
    flat = relay.reshape(relay.nn.relu(conv), (0, -1))
    mod = tvm.IRModule.from_expr(relay.Tuple([flat, relay.topk(flat, n, ret_type="values")]))
    assert _typed(conv) == relay.TensorType((relay.Any(), 3, relay.Any(), 4))
    assert w.checked_type.concrete_shape == (3, 2, 1, 1)
    run = relay.create_executor("vm", mod, params={"w": A.T[..., None, None]}).evaluate()
    plans = []
    for batch, height, k in ((2, 3, 2), (5, 7, 4), (3, 2, 6)):
        given = random(batch, 2, height, 4)
        due = np.maximum(np.einsum("nchw,co->nohw", given, A), 0).reshape(batch, -1)
        assert_close([each.numpy() for each in run(given, k)], [due, -np.sort(-due)[:, :k]])
        plans.append(len(run.module.model._specialiser.plans()))
    assert len(set(plans)) == 1


def test_a_saved_model_with_dynamic_shapes_compiles_in_a_new_process(tmp_path):
    data = relay.var("data", shape=(te.var("n"), 3))
    relay.build(relay.argwhere(relay.tile(data, (2, 1)) > 0)).export_library(tmp_path / "m.so")
    program = "import sys, tvmsched as ts; print(ts.load(sys.argv[1])([[0., 1, 0]])[0].tolist())"
    printed = subprocess.check_output([sys.executable, "-c", program, tmp_path / "m.so"], text=True)
    assert printed == "[[0, 1], [1, 1]]\n"


def test_sizes_are_formulas_of_variables():
    n, h = te.size_var("n"), te.var("h")
    data = relay.var("data", shape=(n, 3, h, 8))
    pooled = relay.nn.max_pool2d(relay.nn.pad(data, [(0, 0), (0, 1), (1, 1), (0, 0)]), 2, 2)
    assert _typed(pooled) == relay.TensorType((n, 4, h // 2 + 1, 4))
    assert _typed(relay.nn.batch_flatten(data)) == relay.TensorType((n, h * 24))
    assert _typed(relay.nn.batch_flatten(data)) != relay.TensorType((h, h * 24))
    with pytest.raises(tvm.TVMError, match="add_0"):
        _typed(data + relay.var("other", shape=(7,)))


def test_a_call_whose_sizes_do_not_fit_is_refused():
    n = te.var("n")
    a, b, c = (
        relay.var(name, shape=(size,))
        for name, size in zip("abc", (n, n, relay.Any()), strict=True)
    )
    run = _compiled([a, b, c], a + b + c)
    assert run([1, 2], [3, 4], [5]).numpy().tolist() == [9, 11]
    with pytest.raises(ts.InputError, match="add_1"):
        run([1, 2], [3, 4], [5, 6, 7])


def test_attributes_may_be_computed():
    data, shape = (
        relay.var("data", shape=(relay.Any(), 3)),
        relay.var("shape", shape=(2,), dtype="int64"),
    )
    count = relay.take(relay.shape_of(data), relay.const(0))
    body = [relay.reshape(data, shape), relay.full(2.0, shape), relay.arange(count, dtype="int32")]
    run = _compiled([data, shape], body)
    for given in ((3, 2), (1, 6)):
        due = [A.reshape(given), np.full(given, 2, "float32"), np.int32([0, 1])]
        assert_close([each.numpy() for each in run(A, given)], due)


def test_lets_ifs_functions_and_tuples():
    mod, double = tvm.IRModule(), relay.GlobalVar("double")
    mod[double] = relay.Function([p := relay.var("p")], p + p)
    pair = relay.var("pair", relay.TupleType([x.type_annotation, relay.scalar_type("bool")]))
    builder = relay.ScopeBuilder()
    first = builder.let("first", double(relay.TupleGetItem(pair, 0)))
    add = builder.let("add", relay.Function([q := relay.var("q")], q + first))
    with builder.if_scope(relay.TupleGetItem(pair, 1)):
        builder.ret(relay.Tuple([add(y), relay.Tuple([first])]))
    with builder.else_scope():
        builder.ret(relay.Tuple([double(add(add(y))), relay.Tuple([y])]))
    mod["main"] = relay.Function([pair, y], builder.get())
    assert relay.transform.InferType()(mod)["main"].ret_type.fields[0] == x.type_annotation
    run = relay.create_executor("debug", mod).evaluate()
    for flag, due in ((True, [B + 2 * A, 2 * A]), (False, [2 * (B + 4 * A), B])):
        result, (inner,) = run((A, flag), B)
        assert_close([result.numpy(), inner.numpy()], due)


def test_a_variable_means_the_innermost_of_its_name():
    shared = x * x.checked_type.shape[1]
    result = _compiled([x, y], shared - relay.Function([x], shared)(y))(A, B)
    assert_close([result.numpy()], [3 * (A - B)])
    with pytest.raises(ts.ModelError, match="'x' has two meanings"):
        _compiled([x, y], shared + relay.Let(x, y, shared))


def test_a_kept_model_with_late_calls_opens():
    """It is argwhere(reshape(x, shape) > 0), after a reorg, and was saved with no plans."""
    model = ts.load(Path(__file__).with_name("late_version2.tvms"))
    (found,) = model(np.float32([0, 1, 0, 0]).repeat(4).reshape(1, 4, 2, 2), np.int64([2, 8]))
    assert found.tolist() == [[1, 0], [1, 1], [1, 4], [1, 5]]


def test_an_expression_is_evaluated_with_its_variables_bound():
    result = relay.create_executor().evaluate(x - y, {x: relay.const(A), y: B})
    assert_close([result.numpy()], [A - B])


def test_passes_rewrite_and_are_watched():
    @relay.transform.function_pass(opt_level=1)
    class Swap(ExprMutator):
        def visit_call(self, call):
            op = relay.op.get("subtract") if call.op.name == "add" else call.op
            return relay.Call(op, list(map(self.visit, call.args)), call.attrs, call.type_args)

        def transform_function(self, func, mod, ctx):
            return self.visit(func)

    @tvm.instrument.pass_instrument
    class Watch(list):
        def run_after_pass(self, mod, info):
            self.append(info.name)

    class Count(ExprVisitor):
        calls = 0

        def visit_call(self, call):
            self.calls += 1
            super().visit_call(call)

    mod = tvm.IRModule.from_expr(relay.exp(x) * relay.exp(x) + relay.const(B) * relay.const(2.0))
    own = relay.transform
    passes = [Swap(), own.FoldConstant(), own.EliminateCommonSubexpr(), own.FuseOps()]
    with tvm.transform.PassContext(3, disabled_pass=["FuseOps"], instruments=[seen := Watch()]):
        function = tvm.transform.Sequential(passes)(mod)["main"]
    assert seen == ["Swap", "FoldConstant", "EliminateCommonSubexpr", "sequential"]
    due = relay.Function([x], relay.exp(x) * relay.exp(x) - relay.const(B * 2))
    tvm.ir.assert_structural_equal(function, due)
    (count := Count()).visit(function)
    assert (count.calls, mod["main"].body.op.name) == (3, "add")
    np.testing.assert_array_equal(function.body.args[1].data.numpy(), B * 2)


def test_values_are_converted_only_if_they_survive():
    run = _compiled([i := relay.var("i", "int")], i)
    assert (run(2.0).dtype, relay.const(np.ones(2)).data.dtype) == ("int32", "float32")
    for call in (lambda: run(2.5), lambda: run(1 << 40), lambda: relay.const(1 << 40)):
        with pytest.raises(ts.Error, match="int32"):
            call()


def test_a_device_that_we_lack_does_not_exist():
    assert not any(tvm.device(name).exist for name in ("vulkan", "metal", "rocm -mcpu=gfx900"))
    assert tvm.nd.array(A).device == tvm.cpu(0) == tvm.device(tvm.target.Target("llvm").kind.name)
    with pytest.raises(ts.DeviceError, match=r"vulkan\(0\) doesn't exist"):
        tvm.nd.array(A, tvm.vulkan())


def _recursion():
    loop = relay.var("loop")
    return relay.build(relay.Let(loop, relay.Function([y], loop(y)), loop(x)))


@pytest.mark.parametrize(
    ("use", "message"),
    [
        (lambda: tvm.autotvm.task.create("name"), "autotvm.*tvmsched.tune"),
        (lambda: importlib.import_module("tvmsched.classic.autotvm.tuner"), "autotvm"),
        (lambda: tvm.micro.Session(), "micro.*x86-64"),
        (lambda: relay.Match(x, []), "relay.Match.*tuples"),
        (lambda: relay.qnn.op.add(x, y), "qnn.*ONNX"),
        (_recursion, "calls itself"),
    ],
)
def test_what_is_left_out_is_named(use, message):
    assert pickle.whichmodule(object(), "template") == "__main__"  # it looks at every module
    with pytest.raises(ts.ModelError, match=message):
        use()
