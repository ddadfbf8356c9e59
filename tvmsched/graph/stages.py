"""A tensor expression becomes a Graph whose stages are kept together, to be scheduled as one."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence

from tvm import ir, relax, te
from tvm.te import _ffi_api
from tvm.tirx import Expr

from topi_ext import expr, nn, tensors, transform
from tvmsched.graph.graph import Graph, GraphBuilder, tensor_type
from tvmsched.runtime.plan import Check, Origin

# Bounds the depth of a kernel's expression, in nodes.
_MOST_DEPTH = 150


def to_graph(
    inputs: Sequence[te.Tensor],
    outputs: Sequence[te.Tensor],
    checks: Sequence[tuple[te.Tensor, Check]],
    origin: Origin,
) -> Graph:
    """Return a graph of fixed sizes. Each check is of all the elements of an int64 tensor."""
    shapes = list(map(transform.shape_of, inputs))
    known: dict[tensors.Key, relax.Expr] = {
        tensors.key(x): relax.Var("input", tensor_type(shape, str(x.dtype)))
        for x, shape in zip(inputs, shapes, strict=True)
    }
    parameters, builder = list(known.values()), GraphBuilder()
    outliers = [nn.outlier(x, check.low, check.high) for x, check in checks]
    groups = _groups([*outputs, *outliers])
    for position, group in enumerate(groups):
        later = (x for each in groups[position + 1 :] for t in each for x in t.op.input_tensors)
        needed = set(map(tensors.key, (*outputs, *outliers, *later)))
        read = {tensors.key(x): x for tensor in group for x in tensor.op.input_tensors}
        operands = [x for name, x in read.items() if name in known]
        results = [x for x in group if tensors.key(x) in needed]
        with builder.converting(origin):
            define = functools.partial(_again, group, operands, results)
            made = builder.emit_te(define, *(known[tensors.key(x)] for x in operands))
            for i, result in enumerate(results):
                each = builder.emit(ir.TupleGetItem(made, i)) if results[1:] else made
                known[tensors.key(result)] = each
    return Graph(
        parameters,
        {},
        builder.bindings,
        [known[tensors.key(x)] for x in outputs],
        [(known[tensors.key(x)], check) for x, (_, check) in zip(outliers, checks, strict=True)],
        builder.origins,
        builder.expressions,
        pattern := [*map(len, shapes), *(size for shape in shapes for size in shape)],
        pattern,
        is_fused=True,
    )


def _groups(outputs: Sequence[te.Tensor]) -> list[list[te.Tensor]]:
    """Divide the stages into kernels, in which one that is written as loops stands alone."""

    def depth(node: Expr) -> int:
        return 1 + max(map(depth, expr.children(node)), default=0)

    groups: list[list[te.Tensor]] = [[]]
    depths: dict[tensors.Key, int] = {}
    for tensor in tensors.producers_first(outputs):
        if isinstance(tensor.op, te.ExternOp):
            groups, depths = [*groups, [tensor], []], {}
        elif isinstance(tensor.op, te.ComputeOp):
            own = depth(tensors.body_of(tensor))
            below = max((depths.get(tensors.key(x), 0) for x in tensor.op.input_tensors), default=0)
            if below + own > _MOST_DEPTH:
                groups, depths, below = [*groups, []], {}, 0
            groups[-1].append(tensor)
            depths[tensors.key(tensor)] = below + own
    return list(filter(None, groups))


def _again(
    group: Sequence[te.Tensor],
    operands: Sequence[te.Tensor],
    results: Sequence[te.Tensor],
    *given: te.Tensor,
) -> list[te.Tensor]:
    """Return the results, computed from `given` in place of the operands."""
    new = dict(zip(map(tensors.key, operands), given, strict=True))

    def rule(node: Expr) -> Expr | None:
        return new[tensors.key(node)] if isinstance(node, te.Tensor) else None

    for tensor in group:
        op = tensor.op
        if isinstance(op, te.ExternOp):
            parts = op.input_placeholders, op.output_placeholders, op.body
            # TVM wants the very same objects for their sizes.
            inputs = [te.compute(x.shape, _reader(new[tensors.key(x)])) for x in op.inputs]
            copy = _ffi_api.ExternOp(op.name, "", None, inputs, *parts)
        else:
            bodies = [expr.rewrite(body, rule) for body in op.body]
            copy = _ffi_api.ComputeOp(op.name, "", None, list(op.axis), bodies)
        new[tensors.key(tensor)] = copy.output(tensor.value_index)
    return [new[tensors.key(x)] for x in results]


def _reader(tensor: te.Tensor) -> Callable[..., Expr]:
    return lambda *at: tensor(*at)
