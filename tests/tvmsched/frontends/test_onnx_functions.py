import numpy as np
import onnx.parser
import pytest

import tvmsched as ts
from tests.nets import Net, assert_close, devices_of, reference

X = np.float32([-2, 0.5, 3])


def _model(body, functions, opset=18):
    imports = f'<domain: "own", opset_import: ["": {opset}, "own": 1]>'
    graph = f"main (float[3] x) => (float[3] y) {{ {body} }}"
    header = '<ir_version: 10, opset_import: ["": 18, "own": 1]>'
    return onnx.parser.parse_model(header + graph + "".join(imports + each for each in functions))


LEAKY = """Leaky <slope: float = 0.25> (a) => (t, u) {
    t = LeakyRelu <alpha: float = @slope> (a)
    u = Neg (t)
}"""
TWICE = "Twice <s> (x, top) => (y) { t = own.Leaky <slope: float = @s> (x) y = Clip (t, , top) }"


def test_calls_keep_their_tensors_attributes_and_names_apart():
    body = """
        [first] t, u = own.Leaky (x)
        top = Constant <value_float = 1.0> ()
        [second] a = own.Twice <s = 0.5> (u, top)
        [third] b = own.Twice <s = 2.0> (t)
        y = Add (a, b)
    """
    model = ts.compile(_model(body, [LEAKY, TWICE]), pin={"*": "cpu", "second/*": "cpu:1"})
    t = np.where(X > 0, X, X / 4)
    assert_close(model(X), [np.where(t < 0, -t, -t / 2).clip(None, 1) + np.where(t > 0, t, 2 * t)])
    moved = [name for name, device in devices_of(model).items() if device == "cpu:1"]
    assert moved == ["second/Leaky_0/LeakyRelu_0", "second/Clip_1"]


def test_a_branch_in_a_function():
    function = """Pick <which> (a) => (b) {
        c = Constant <value: tensor = @which> ()
        b = If (c) <then_branch = yes () => (r) { r = own.Leaky (a) },
                    else_branch = no () => (r) { r = Exp (a) }>
    }"""
    body = "t = own.Pick <which = bool {1}> (x)  y = own.Pick <which = bool {0}> (t)"
    assert_close(
        ts.compile(_model(body, [LEAKY, function]))(X), [np.exp(np.where(X > 0, X, X / 4))]
    )


def _doubling(depth, calls):
    bodies = ["b = own.F{0} (a)", "t = own.F{0} (a) b = own.F{0} (t)"]
    nested = [f"F{i} (a) => (b) {{ {bodies[calls - 1].format(i + 1)} }}" for i in range(depth)]
    return [*nested, f"F{depth} (a) => (b) {{ b = Neg (a) }}"]


@pytest.mark.parametrize(
    ("call", "functions", "opset", "message"),
    [
        ("F0 (x)", ["F0 (a) => (b) { b = own.F0 (a) }"], 18, "F0 calls itself"),
        ("F0 (x)", _doubling(40, 2), 18, "over 1,000,000 nodes"),
        ("F0 (x)", _doubling(200, 1), 18, "over 100 deep"),
        ("F0 (x)", ["F0 (a) => (b) { b = Softmax (a) }"], 11, "Softmax of opset 11"),
        (
            "F0 (x)",
            ["F0 (a) => (b) { b = RegexFullMatch (a) }"],
            18,
            r"RegexFullMatch \(node 'F0_0/RegexFullMatch_0'\)",
        ),
        ("Leaky <slop = 1.0> (x)", [LEAKY], 18, "Leaky has no 'slop'"),
        ("Leaky (x, x)", [LEAKY], 18, "more inputs or outputs"),
        ("Missing (x)", [LEAKY], 18, "own.Missing"),
    ],
)
def test_bad_functions_are_refused(call, functions, opset, message):
    with pytest.raises(ts.ModelError, match=message):
        ts.compile(_model(f"y = own.{call}", functions, opset))


def test_an_operator_that_onnx_defines_is_one_node(ts_device):
    net = Net(opset=23)
    q, k, v = (net.input((2, 4, 9, 8)) for _ in range(3))
    y = net.Neg(net.Attention(q, k, v, is_causal=1, name="attention"), name="neg")
    model = ts.compile(net.model(y), pin={"*": "cpu:1", "op:Attention": ts_device}, fallback=None)
    assert_close(model(**net.feed), reference(net.model(y), net.feed))
    assert devices_of(model) == {"attention": str(ts_device), "neg": "cpu:1"}


def test_a_fault_inside_a_definition_names_the_node():
    net = Net()
    y = net.NegativeLogLikelihoodLoss(net.input((2, 3)), net.input(np.int64([0, 7])), name="loss")
    with pytest.raises(ts.InputError, match=r"index 7.*'loss'.*'x1'"):
        net.run(y)
