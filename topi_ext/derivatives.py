"""This module applies the chain rule to a scalar formula."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence

from tvm import ir, tirx
from tvm.tirx import Add, Div, Expr, Mul, Select, Sub

from topi_ext import expr, tensors

Number = Callable[[float], Expr]

_STEPS = "ceil floor nearbyint round trunc".split()
_SLOPES: dict[str, Callable[[Expr, Expr, Number], Expr]] = {
    # Of the argument, the result, and a maker of constants.
    "acos": lambda x, _, c: Div(c(-1), tirx.sqrt(Sub(c(1), Mul(x, x)))),
    "acosh": lambda x, _, c: Div(c(1), tirx.sqrt(Sub(Mul(x, x), c(1)))),
    "asin": lambda x, _, c: Div(c(1), tirx.sqrt(Sub(c(1), Mul(x, x)))),
    "asinh": lambda x, _, c: Div(c(1), tirx.sqrt(Add(Mul(x, x), c(1)))),
    "atan": lambda x, _, c: Div(c(1), Add(Mul(x, x), c(1))),
    "atanh": lambda x, _, c: Div(c(1), Sub(c(1), Mul(x, x))),
    "cos": lambda x, _, c: Mul(c(-1), tirx.sin(x)),
    "cosh": lambda x, _, c: tirx.sinh(x),
    "erf": lambda x, _, c: Mul(c(2 / math.sqrt(math.pi)), tirx.exp(Mul(Mul(x, x), c(-1)))),
    "erfc": lambda x, y, c: Mul(c(-1), _SLOPES["erf"](x, y, c)),
    "exp": lambda _, y, c: y,
    "exp10": lambda _, y, c: Mul(y, c(math.log(10))),
    "exp2": lambda _, y, c: Mul(y, c(math.log(2))),
    "fabs": lambda x, _, c: Select(x > c(0), c(1), Select(x < c(0), c(-1), c(0))),
    "log": lambda x, _, c: Div(c(1), x),
    "log10": lambda x, _, c: Div(c(1 / math.log(10)), x),
    "log1p": lambda x, _, c: Div(c(1), Add(x, c(1))),
    "log2": lambda x, _, c: Div(c(1 / math.log(2)), x),
    "rsqrt": lambda x, y, c: Div(Mul(y, c(-0.5)), x),
    "sigmoid": lambda _, y, c: Mul(y, Sub(c(1), y)),
    "sin": lambda x, _, c: tirx.cos(x),
    "sinh": lambda x, _, c: tirx.cosh(x),
    "sqrt": lambda _, y, c: Div(c(0.5), y),
    "tan": lambda _, y, c: Add(Mul(y, y), c(1)),
    "tanh": lambda _, y, c: Sub(c(1), Mul(y, y)),
}


def backward(
    node: Expr, head: Expr, matters: Callable[[Expr], bool], conditions: Sequence[Expr] = ()
) -> Iterator[tuple[Expr, Expr, Sequence[Expr]]]:
    """Yield each read that `matters`, `head` times the derivative by it, and its conditions."""
    if not (expr.is_float(node) and any(map(matters, filter(tensors.is_read, expr.walk(node))))):
        return
    if tensors.is_read(node):
        if matters(node):
            yield node, head, conditions
    elif type(node) is tirx.Let:
        yield from backward(
            expr.substitute(node.body, {node.var: node.value}), head, matters, conditions
        )
    elif parts := expr.branches(node):
        yield from backward(parts[1], head, matters, (*conditions, parts[0]))
        yield from backward(parts[2], head, matters, (*conditions, tirx.Not(parts[0])))
    else:
        for child, own in zip(expr.children(node), _heads(node, head), strict=False):
            yield from backward(child, own, matters, conditions)


def _heads(node: Expr, head: Expr) -> Sequence[Expr]:
    def c(number: float) -> Expr:
        return tirx.const(number, expr.dtype_of(node))

    kind, (a, *others) = type(node), expr.children(node)
    name = node.op.name.removeprefix("tirx.") if kind is ir.Call else kind.__name__
    name = "fmod" if kind is tirx.Mod else name
    if kind is tirx.Cast:
        return [head.astype(expr.dtype_of(a))] if expr.is_float(a) else []
    if name == "call_pure_extern":  # its first argument is the function's name
        if a.value not in _SLOPES:
            raise ValueError(f"{a.value} has no derivative")
        return [head, Mul(head, _SLOPES[a.value](others[0], node, c))]
    if name in _STEPS:
        return []
    if name in _SLOPES:
        return [Mul(head, _SLOPES[name](a, node, c))]
    b, minus = others[0] if others else a, Mul(head, c(-1))
    if kind is tirx.Max or kind is tirx.Min:  # a tie is shared, as in PyTorch
        low, high = (b, a) if kind is tirx.Max else (a, b)
        share = Select(tirx.EQ(a, b), Mul(head, c(0.5)), head)
        return [Select(high < low, c(0), share), Select(low < high, c(0), share)]
    rules: dict[str, Callable[[], Sequence[Expr]]] = {
        "Add": lambda: [head, head],
        "Sub": lambda: [head, minus],
        "Mul": lambda: [Mul(head, b), Mul(head, a)],
        "Div": lambda: [Div(head, b), Mul(minus, Div(node, b))],
        "atan2": lambda: [
            Div(Mul(g, x), Add(Mul(a, a), Mul(b, b))) for g, x in ((head, b), (minus, a))
        ],
        "fmod": lambda: [head, Mul(minus, tirx.trunc(Div(a, b)))],
        "hypot": lambda: [Mul(head, Div(x, node)) for x in (a, b)],
        "pow": lambda: [
            Select(tirx.EQ(b, c(0)), c(0), Mul(head, Mul(b, tirx.power(a, Sub(b, c(1)))))),
            Select(tirx.EQ(node, c(0)), c(0), Mul(head, Mul(node, tirx.log(a)))),
        ],
    }
    if name not in rules:
        raise ValueError(f"{name} has no derivative")
    return rules[name]()
