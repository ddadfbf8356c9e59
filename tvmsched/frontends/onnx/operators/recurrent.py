"""This module converts RNN, GRU and LSTM. The inputs of all steps go through one matmul first."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence

from tvm import relax, te, tirx
from tvm.relax import op
from tvm.tirx import Expr, Select

from topi_ext import nn, recurrent, sizes, transform
from topi_ext.math import extremum, shared
from topi_ext.transform import Span
from tvmsched.frontends.onnx.node import Node, converts
from tvmsched.frontends.onnx.operators.shapes import along

_GATES = {"RNN": 1, "GRU": 3, "LSTM": 4}
_USUAL = {"RNN": ["Tanh"], "GRU": ["Sigmoid", "Tanh"], "LSTM": ["Sigmoid", "Tanh", "Tanh"]}


def _between(x: Expr, low: float, high: float) -> Expr:
    bounds = [tirx.const(bound, str(x.ty)) for bound in (low, high)]
    return extremum(tirx.Min, extremum(tirx.Max, x, bounds[0]), bounds[1])


# Each with the defaults of the alpha and beta that it takes.
_ACTIVATIONS: dict[str, tuple[Callable[..., Expr], Sequence[float]]] = {
    "relu": (lambda x: _between(x, 0, float("inf")), ()),
    "tanh": (tirx.tanh, ()),
    "sigmoid": (tirx.sigmoid, ()),
    "affine": (lambda x, a, b: tirx.Mul(x, a) + b, (1, 0)),
    "leakyrelu": (lambda x, a: Select(x < 0, tirx.Mul(x, a), x), (0.01,)),
    "thresholdedrelu": (lambda x, a: Select(x <= a, a - a, x), (1,)),
    "scaledtanh": (lambda x, a, b: tirx.Mul(a, tirx.tanh(tirx.Mul(x, b))), (1, 1)),
    "hardsigmoid": (lambda x, a, b: _between(tirx.Mul(x, a) + b, 0, 1), (0.2, 0.5)),
    "elu": (lambda x, a: Select(x < 0, tirx.Mul(a, tirx.exp(x) - 1), x), (1,)),
    "softsign": (lambda x: x / (tirx.abs(x) + 1), ()),
    "softplus": (lambda x: _between(x, 0, float("inf")) + tirx.log(tirx.exp(-tirx.abs(x)) + 1), ()),
}


def _directions(node: Node) -> Iterator[recurrent.Direction]:
    ways = {"forward": [False], "reverse": [True], "bidirectional": [False, True]}
    reversals, usual = ways.get(node.get("direction", "forward"), []), _USUAL[node.operator]
    names = [x.lower() for x in node.get("activations") or usual * len(reversals)]
    is_known = set(names) <= _ACTIVATIONS.keys() and len(names) >= len(usual) * len(reversals) > 0
    node.require(is_known, "its direction or its activations are malformed")
    given = [iter(node.get(f"activation_{name}", ())) for name in ("alpha", "beta")]

    def activation(name: str, clip: float | None) -> recurrent.Activation:
        function, defaults = _ACTIVATIONS[name]
        numbers = [
            tirx.const(next(x, y), node.dtype()) for x, y in zip(given, defaults, strict=False)
        ]
        return lambda x: shared(
            x if clip is None else _between(x, -clip, clip), lambda x: function(x, *numbers)
        )

    for number, is_reversed in enumerate(reversals):
        # As in ONNX Runtime, the gates are clipped, but an LSTM's cell is not.
        own, clips = names[number * len(usual) :][: len(usual)], [node.get("clip")] * 2 + [None]
        yield recurrent.Direction(is_reversed, list(map(activation, own, clips)))


@converts(*_GATES)
def _recurrent(node: Node) -> list[relax.Expr]:
    is_batch_first, kind = node.get("layout", 0), node.operator

    def by_time(x: relax.Expr) -> relax.Expr:
        return op.permute_dims(x, [1, 0, 2]) if is_batch_first else x

    *outer, features = node.shape()
    steps, batch = outer[::-1] if is_batch_first else outer
    ways, gates, hidden = list(_directions(node)), _GATES[kind], int(node.shape(2)[-1])
    count, state = (
        len(ways),
        (batch, len(ways), hidden) if is_batch_first else (len(ways), batch, hidden),
    )
    due: list[tuple[object, ...]] = [(count, gates * hidden, n) for n in (features, hidden)]
    due += [(count, 2 * gates * hidden), (batch,), state, state, (count, 3 * hidden)]
    for i, shape in enumerate(due, 1):
        if node[i] is not None:
            node.require(
                node.shape(i) == shape, f"its input {i} has shape {node.shape(i)}, not {shape}"
            )
    node.require(node.get("hidden_size", hidden) == hidden > 0, "hidden_size isn't its weights'")

    options = bool(node.get("linear_before_reset", 0)), bool(node.get("input_forget", 0))
    cell = recurrent.Cell(kind, ways, 1 if sizes.example(batch) < 3 else 4, *options)
    units = -(-hidden // cell.width) * cell.width
    spare, zero = (batch + cell.rows - 1) // cell.rows * cell.rows - batch, node.scalar(0)

    def padded(
        x: relax.Expr | None, shape: Sequence[sizes.Extent], *more: sizes.Extent
    ) -> relax.Expr:
        """Reshape `x`, or zeros if it is None, and add `more` zeros after its last axes."""
        x = node.formula(shape, lambda z, *_: z(), zero) if x is None else node.reshape(x, shape)
        margins = [(0, 0)] * (len(shape) - len(more)) + [(0, n) for n in more]
        return node.te(transform.pad, x, margins, zero)

    extra = units - hidden
    w = padded(node[1], [count, gates, hidden, features], extra, 0)
    w = op.permute_dims(node.reshape(w, [count * gates * units, features]))
    inputs = node.reshape(
        node.te(nn.matmul, by_time(node[0]), w), [steps, batch, count, gates, units]
    )
    biases = padded(node[3], [count, 2, gates, hidden], extra)

    def bias(b: te.Tensor, d: Expr, gate: Expr, j: Expr) -> Expr:
        both = b(d, 0, gate, j) + b(d, 1, gate, j)
        return Select(gate < 2, both, b(d, 0, gate, j)) if cell.resets_late else both

    inputs = op.add(inputs, node.formula([count, gates, units], bias, biases))
    r = padded(node[2], [count, gates, hidden, hidden], extra, 0)
    r = node.reshape(r, [count, gates, units // cell.width, cell.width, hidden])
    extras = padded(node[7], [count, 3, hidden], extra)
    if kind == "GRU":
        extras = node.reshape(along(node, biases, {1: Span(1, 1)}), [count, 3, units])
    starts = [
        padded(
            None if node[i] is None else by_time(node[i]), [1, count, batch, hidden], spare, extra
        )
        for i in (5, 6)
    ]
    operands = op.permute_dims(r, [0, 1, 2, 4, 3]), extras, _lengths(node, steps, batch, spare)
    y, last, _ = node.te(
        recurrent.recur, cell, inputs, *operands, node.te(transform.concatenate, starts, 0)
    )

    real = {2: Span(batch), 3: Span(hidden)}
    ends = [
        node.reshape(along(node, last, real | {0: Span(1, i)}), [count, batch, hidden])
        for i in (0, 1)
    ]
    if node[4] is not None:  # an empty sequence has no state, as in ONNX Runtime
        is_empty = node.reshape(op.equal(node[4], node.scalar(0, node.dtype(4))), [batch, 1])
        ends = [op.where(is_empty, zero, end) for end in ends]
    y = along(node, y, real)
    return [op.permute_dims(y, [2, 0, 1, 3]) if is_batch_first else y, *map(by_time, ends)]


def _lengths(
    node: Node, steps: sizes.Extent, batch: sizes.Extent, spare: sizes.Extent
) -> relax.Expr:
    if node[4] is None:
        lengths = node.formula([batch], lambda _: transform.size(steps))
    else:
        node.check_range(4, node[4], 0, steps, "a sequence can't have the length {value}")
        wide = node.cast(node[4], "int64")
        lengths = node.te(transform.elementwise, lambda n: transform.clamp(n, steps + 1), wide)
    return node.te(transform.pad, lengths, [(0, spare)], transform.size(0))
