"""This pass folds batch norm into the convolution before it, or else into a multiply and add."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable
from dataclasses import replace

from tvm import ir, relax

from topi_ext import sizes
from tvmsched.graph.graph import Graph, GraphBuilder, dtype_of, shape_of
from tvmsched.runtime.plan import Origin

_CONVOLUTIONS = ("relax.nn.conv1d", "relax.nn.conv2d", "relax.nn.conv3d")


def fold_batch_norm(graph: Graph, device_of: Callable[[Origin], object]) -> Graph:
    """Return the folded graph. The arithmetic on its weights runs once, like any constant's."""
    folder = _Folder(graph, device_of)
    builder = folder.builder
    for binding in graph.bindings:
        value = binding.value
        norm = None
        if isinstance(value, ir.TupleGetItem) and value.index == 0:
            norm = folder.call(value.tuple_value, "relax.nn.batch_norm")
        if norm is not None and not norm.attrs.training:
            binding = relax.VarBinding(binding.var, folder.rewrite(binding.var, norm))
        builder.bindings.append(binding)
    controls = {
        name: replace(x, bodies=[fold_batch_norm(body, device_of) for body in x.bodies])
        for name, x in graph.controls.items()
    }
    origins = {**graph.origins, **builder.origins}
    return replace(graph, bindings=builder.bindings, origins=origins, controls=controls)


class _Folder:
    def __init__(self, graph: Graph, device_of: Callable[[Origin], object]) -> None:
        self.builder, self._device_of = GraphBuilder(), device_of
        self._origins = graph.origins
        self._values = {binding.var: binding.value for binding in graph.bindings}
        self._uses = Counter(graph.outputs)
        self._varying = set(graph.inputs)
        for binding in graph.bindings:
            operands = list(relax.analysis.free_vars(binding.value))
            self._uses.update(operands)
            if self._varying.intersection(operands):
                self._varying.add(binding.var)

    def call(self, var: relax.Expr, *operators: str) -> ir.Call | None:
        value = self._values.get(var)
        if isinstance(value, relax.Var) and self._uses[value] == 1:
            return self.call(value, *operators)
        return value if isinstance(value, ir.Call) and value.op.name in operators else None

    def _origins_of(self, var: relax.Var) -> tuple[Origin, ...]:
        return self._origins.get(var) or self._origins_of(self._values[var])

    def _absorbs(self, var: relax.Expr, *operators: str) -> ir.Call | None:
        """Return the call that makes `var`, if it has one reader and a constant second operand."""
        call = self.call(var, *operators)
        is_free = call is not None and self._uses[var] == 1 and call.args[1] not in self._varying
        return call if is_free else None

    def rewrite(self, result: relax.Var, norm: ir.Call) -> relax.Var:
        x, gamma, beta, mean, variance = norm.args
        rank = len(shape_of(x))
        axis = norm.attrs.axis % rank
        biased = self._absorbs(x, "relax.add")
        convolved = x if biased is None else biased.args[0]
        conv = self._absorbs(convolved, *_CONVOLUTIONS)
        folds = (
            conv is not None
            and conv.attrs.out_layout.index("C") == axis
            and self._varying.isdisjoint(norm.args[1:])
            and all(map(sizes.same, shape_of(convolved), shape_of(x)))
            and len(shape_of(convolved)) == rank
        )
        origins = [o for var in ((convolved, x) if folds else ()) for o in self._origins_of(var)]
        if len(set(map(self._device_of, (*origins, *self._origins[result])))) > 1:
            folds, origins = False, []

        op, emit = relax.op, self.builder.emit

        def along(vector: relax.Expr, axis: int) -> relax.Expr:
            return op.reshape(emit(vector), [-1 if i == axis else 1 for i in range(rank)])

        with self.builder.converting(*origins, *self._origins[result]):
            deviation = op.sqrt(op.add(variance, relax.const(norm.attrs.epsilon, dtype_of(x))))
            one = relax.const(1, dtype_of(x))
            scale = emit(op.divide(gamma if norm.attrs.scale else one, deviation))
            shift = op.negative(op.multiply(mean, scale))
            shift = along(op.add(beta, shift) if norm.attrs.center else shift, axis)
            if conv is None or not folds:
                return emit(op.add(op.multiply(x, along(scale, axis)), shift))
            if biased is not None:
                shift = op.add(op.multiply(biased.args[1], along(scale, axis)), shift)
            weights = op.multiply(conv.args[1], along(scale, conv.attrs.kernel_layout.index("O")))
            return emit(op.add(ir.Call(conv.op, [conv.args[0], weights], conv.attrs), shift))
