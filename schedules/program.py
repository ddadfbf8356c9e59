"""A program is a tensor expression as a sequence of loop nests, with a layout for each buffer."""

from __future__ import annotations

import math
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from tvm import te
from tvm.tirx import Var

from schedules.contractions import few_rows
from schedules.inline import Inliner, Memory
from schedules.loops import Phase
from schedules.nest import Axis, Nest, split_at_divisions
from schedules.storage import plan_storage
from topi_ext import expr, packed, primitives, sizes, tensors
from topi_ext.sizes import Extent
from topi_ext.transform import shape_of


@dataclass(frozen=True)
class Argument:
    """An argument is an input of a kernel."""

    tensor: te.Tensor
    order: tuple[int, ...] | None = None
    """This lists the axes from slowest to fastest in memory. The default is row-major."""
    constant: bool = False
    """If true, the input is the same in every call, so that repacking it pays."""


@dataclass(frozen=True)
class Scheduled:
    """A kernel runs these phases in order, and owns every buffer but its inputs and outputs."""

    inputs: list[Memory]
    outputs: list[Memory]
    phases: list[Phase]
    operations: Extent = 0


@dataclass(frozen=True)
class Program:
    inputs: list[Memory]
    outputs: list[Memory]
    constants: frozenset[Var]
    nests: list[Nest]
    read_later: frozenset[Var] = frozenset()
    """These buffers must be stored whole, as the outputs are, for nests that run afterwards."""
    products: Mapping[Var, tuple[dict[str, Any], dict[str, Memory]]] = field(default_factory=dict)
    """The nests of these buffers multiply by a packed matrix, of this type and these operands."""

    def unchanging(self) -> set[Var]:
        """Return the constants, and the buffers that are computed from constants alone."""
        found = set(self.constants)
        for nest in self.nests:
            if nest.is_fixed and all(x.source in found for x in expr.loads(*nest.expressions)):
                found.add(nest.buffer)
        return found

    def scheduled(self, phases: Iterable[Phase]) -> Scheduled:
        operations = sum(nest.operations for nest in self.nests)
        return Scheduled(self.inputs, self.outputs, list(phases), operations)


def allocate(name: str, tensor: te.Tensor, order: Sequence[int] | None = None) -> Memory:
    shape = shape_of(tensor)
    flat = expr.buffer(name, math.prod(shape), str(tensor.dtype.dtype))
    return Memory(flat, shape, tuple(range(len(shape)) if order is None else order))


def to_nests(
    arguments: Sequence[Argument],
    outputs: Sequence[te.Tensor],
    *,
    free_layout: bool,
    pack_rows: bool = False,
    for_gpu: bool = False,
    placed: Mapping[tensors.Key, Memory] | None = None,
) -> Program:
    """Inline what can be inlined. With `free_layout`, outputs need not be row-major.

    With `pack_rows`, a contraction of `few_rows` has those rows last in memory. `placed` has the
    inputs and outputs whose memory the caller has chosen.
    """
    placed = placed or {}
    inputs = [
        placed.get(tensors.key(each.tensor)) or allocate(f"in{i}", each.tensor, each.order)
        for i, each in enumerate(arguments)
    ]
    given = {tensors.key(each.tensor): at for each, at in zip(arguments, inputs, strict=True)}
    constants = frozenset(
        at.buffer for each, at in zip(arguments, inputs, strict=True) if each.constant
    )
    weights = {tensors.key(each.tensor) for each in arguments if each.constant}
    row_major = set() if free_layout else set(map(tensors.key, outputs))
    forced: set[tensors.Key] = set()
    while True:
        memory = dict(given)
        nests: list[Nest] = []
        products: dict[Var, Any] = {}
        storage = plan_storage(outputs, forced, for_gpu=for_gpu, weights=weights)
        for tensor in storage.stored:
            name = tensors.key(tensor)
            if tensors.is_empty(tensor):
                memory[name] = placed.get(name) or allocate("empty", tensor)
                continue
            formula = Inliner(tensor, memory, storage.mentions)
            reduced = formula.reduced
            if reduced is not None and (product := _product(reduced, memory)):
                if not _is_in_step(formula, reduced):
                    forced.add(tensors.key(reduced))
                    break
                memory[name] = at = allocate(f"t{len(nests)}", tensor)
                offset, axes = at.offset([axis.var for axis in formula.axes]), tuple(formula.axes)
                nests.append(Nest(axes, at.buffer, offset, formula.value, formula.reduction))
                products[at.buffer] = product
                continue
            if name in row_major:
                fastest = None
            elif name in storage.summed_axis and tensors.is_view(tensor):
                fastest = storage.summed_axis[name]  # it is copied anyway, so suit its reader
            else:
                fastest = _fastest_axis(formula, constants, pack_rows)
            order = sorted(range(tensor.ndim), key=lambda i: i == fastest)
            memory[name] = at = placed.get(name) or allocate(f"t{len(nests)}", tensor, order)
            nests.append(_nest(formula, at))
            if reduced is not None and tensors.key(reduced) != name and _is_scrambled(nests[-1]):
                forced.add(tensors.key(reduced))
                break
        else:
            results = [memory[tensors.key(t)] for t in outputs]
            return Program(inputs, results, constants, nests, products=products)


def _product(
    tensor: te.Tensor, memory: Mapping[tensors.Key, Memory]
) -> tuple[dict[str, Any], dict[str, Memory]] | None:
    """Return the type and the operands of a product with a packed matrix, if they are row-major."""
    if not (found := primitives.match(tensor)) or found.name != packed.MATMUL:
        return None
    return (found.parameters, operands) if (operands := stored_operands(found, memory)) else None


def stored_operands(
    found: primitives.Primitive, memory: Mapping[tensors.Key, Memory]
) -> dict[str, Memory] | None:
    """Return where a primitive's operands lie, or None unless all are stored and row-major."""
    given = {role: memory.get(tensors.key(x)) for role, x in found.operands.items()}
    operands = {role: x for role, x in given.items() if x and x.is_row_major}
    return operands if len(operands) == len(given) else None


def _is_in_step(formula: Inliner, reduced: te.Tensor) -> bool:
    """Return whether each element of a formula reads the same element of its reduction."""
    triples = zip(formula.axes, formula.reduced_at, shape_of(reduced), strict=False)
    return len(formula.axes) == reduced.ndim and all(
        sizes.same(axis.extent, extent) and (axis.is_single or at.same_as(axis.var))
        for axis, at, extent in triples
    )


def _nest(formula: Inliner, at: Memory) -> Nest:
    offset = at.offset([expr.index(0) if axis.is_single else axis.var for axis in formula.axes])
    axes = tuple(formula.axes[i] for i in at.order if not formula.axes[i].is_single)
    return split_at_divisions(Nest(axes, at.buffer, offset, formula.value, formula.reduction))


def _is_scrambled(nest: Nest) -> bool:
    """Return whether a reshape in the epilogue has mixed up a contraction's rows and columns."""
    if not (nest.reduction and nest.reduction.factors):
        return False
    offsets = [expr.linear(access.indices[0]) for access in expr.loads(*nest.sources)]
    return any(offset.stride(axis.var) is None for offset in offsets for axis in nest.axes)


def _fastest_axis(formula: Inliner, constants: Collection[Var], pack_rows: bool) -> int | None:
    """Return the axis that is best to vectorise. It goes last in memory; others keep their order.

    A contraction with weights wants the axis that only the weights step through, and everything
    else follows its largest input. So a convolution turns a network channels-last, and it stays so.
    """
    axes = [axis for axis in formula.axes if not axis.is_single]
    factors = formula.reduction.factors if formula.reduction else None
    best: Axis | None = None
    for weights, data in (factors, factors[::-1]) if factors else ():
        if all(access.source in constants for access in expr.loads(weights)):
            used, in_data = expr.variables(weights), expr.variables(data)
            stepped = {v for x in expr.loads(data) for v in expr.linear(x.indices[0]).strides}
            free = [axis for axis in axes if axis.var in used and axis.var not in stepped]
            # In a grouped convolution the data depends on the channel too, but only by its group.
            best = next((a for a in free[::-1] if a.var not in in_data), free[0] if free else best)
    if best is None and axes:
        sources = formula.reduction.sources if formula.reduction else (formula.value,)
        # What is gathered from a table is as much data as an input is.
        accesses = [
            x for x in expr.loads(*sources) if x.source not in constants or expr.loads(x)[1:]
        ]
        if expr.dtype_of(formula.value) != expr.INDEX:  # a gather's indices say nothing
            accesses = [x for x in accesses if expr.dtype_of(x) != expr.INDEX]
        is_contraction_of_data = factors and len(set(map(expr.spelling, accesses))) > 1
        if accesses and not is_contraction_of_data:
            main = max(accesses, key=lambda access: expr.typical_size(access.source))
            best = min(axes[::-1], key=lambda axis: _distance(expr.stride(main, axis.var)))
        elif pack_rows:
            best = few_rows(formula.reduction, axes)
    return formula.axes.index(best) if best else None


def _distance(stride: int | None) -> float:
    """Rank a stride: contiguous first, then irregular, then strided, and broadcast last."""
    return 1.5 if stride is None else abs(stride) or math.inf
