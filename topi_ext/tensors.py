"""These functions walk and classify the graph of a tensor expression."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from tvm import te, tirx
from tvm.tirx import Expr

from topi_ext import expr, narrow, sizes
from topi_ext.transform import shape_of

Key = tuple[te.tensor.Operation, int]


def key(tensor: te.Tensor) -> Key:
    """Return a dictionary key for a tensor, since tensors of rank 0 refuse to be compared."""
    return tensor.op, tensor.value_index


def body_of(tensor: te.Tensor) -> Expr:
    return expr.items(tensor.op.body)[tensor.value_index]


def is_empty(tensor: te.Tensor) -> bool:
    return any(sizes.same(extent, 0) for extent in shape_of(tensor))


def extents(axes: Iterable[tirx.IterVar]) -> tuple[sizes.Extent, ...]:
    """Return the axes' extents. One that is read from data or varies by element is opaque."""
    return sizes.of_shape((axis.dom.extent for axis in expr.items(axes)), may_vary=True)


def is_read(node: Expr) -> bool:
    return expr.is_call(node, "te.tensor_load")


def is_reduction(tensor: te.Tensor) -> bool:
    return isinstance(tensor.op, te.ComputeOp) and type(body_of(tensor)) is tirx.Reduce


def inlined(tensor: te.Tensor, at: Sequence[Expr]) -> Expr:
    """Return a tensor's element as one formula that reads no tensor."""
    if not isinstance(tensor.op, te.ComputeOp) or is_reduction(tensor):
        raise ValueError(f"{tensor.op.name} is no formula of single elements")

    def rule(node: Expr) -> Expr | None:
        if not is_read(node):
            return None
        return inlined(node.args[0], [expr.rewrite(x, rule) for x in node.args[1:]])

    places = {
        x.var: i.astype(expr.dtype_of(x.var)) for x, i in zip(tensor.op.axis, at, strict=True)
    }
    return expr.rewrite(expr.substitute(body_of(tensor), places), rule)


def producers_first(outputs: Sequence[te.Tensor]) -> list[te.Tensor]:
    """Return every tensor that `outputs` depend on, each after its inputs."""
    order: dict[Key, te.Tensor] = {}
    stack = [(tensor, False) for tensor in reversed(outputs)]
    while stack:
        tensor, inputs_done = stack.pop()
        if inputs_done:
            order.setdefault(key(tensor), tensor)
        elif key(tensor) not in order:
            stack.append((tensor, True))
            stack.extend((each, False) for each in reversed(inputs_of(tensor.op)))
    return list(order.values())


def is_pure(outputs: Sequence[te.Tensor]) -> bool:
    """Return whether every tensor is a formula of its indices, with no hand-written loops."""
    return all(
        isinstance(tensor.op, te.PlaceholderOp | te.ComputeOp)
        and not (is_reduction(tensor) and body_of(tensor).init)
        for tensor in producers_first(outputs)
    )


def symbolic_sizes(outputs: Sequence[te.Tensor]) -> list[tirx.Var]:
    return sizes.variables(*(part for x in producers_first(outputs) for part in (x.op, x.shape)))


def formulas(op: te.tensor.Operation) -> list[Expr]:
    """Return all that a compute op evaluates: its bodies, and the bounds of its reduction."""
    return [*op.body, *(x for axis in op.reduce_axis for x in (axis.dom.min, axis.dom.extent))]


def inputs_of(op: te.tensor.Operation) -> list[te.Tensor]:
    """Return TVM's `input_tensors` of an op, and the tensors that only bound its reduction.

    A scan's inputs are its first values, and whatever its cell reads from outside.
    """
    if isinstance(op, te.ScanOp):
        cell = cell_of(op)
        inside = {x.op for x in (*cell, *op.state_placeholder)}
        return [*op.init, *(x for each in cell for x in inputs_of(each.op) if x.op not in inside)]
    return [*expr.items(op.input_tensors), *bounding(op)]


def cell_of(op: te.ScanOp) -> list[te.Tensor]:
    """Return the tensors that a scan computes at each step, each after its inputs."""
    inside, cell = {x.op for x in op.state_placeholder}, []
    updates = set(map(key, op.update))
    for tensor in producers_first(list(op.update)):
        if key(tensor) in updates or any(x.op in inside for x in inputs_of(tensor.op)):
            inside.add(tensor.op)
            cell.append(tensor)
    return cell


def bounding(op: te.tensor.Operation) -> list[te.Tensor]:
    """Return the tensors that the bounds of an operation's reduction read."""
    axes = expr.items(op.reduce_axis) if isinstance(op, te.ComputeOp) else ()
    bounds = (x for axis in axes for x in (axis.dom.min, axis.dom.extent))
    return [node.args[0] for node in expr.walk(*bounds) if is_read(node)]


def is_widening(tensor: te.Tensor) -> bool:
    """Return whether a tensor is 16-bit floats as float32, which a reader can convert itself."""
    found = narrow.before_widening(body_of(tensor))
    return found is not None and is_read(found)


def is_view(tensor: te.Tensor) -> bool:
    """Return whether a tensor only moves data: a reshape, slice, pad, concatenation or constant."""

    def moves(node: Expr) -> bool:
        if parts := expr.branches(node):
            return not any(map(is_read, expr.walk(parts[0]))) and all(map(moves, parts[1:]))
        if is_read(node):
            return not any(map(is_read, expr.walk(*node.args[1:])))
        return isinstance(node, tirx.IntImm | tirx.FloatImm)

    return moves(body_of(tensor))
