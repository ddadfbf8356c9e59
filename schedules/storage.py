"""This module says which tensors of a tensor expression get memory of their own."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Collection, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field

from tvm import ir, te, tirx
from tvm.tirx import Expr

from topi_ext import expr, sizes
from topi_ext.tensors import (
    Key,
    body_of,
    extents,
    is_read,
    is_reduction,
    is_view,
    is_widening,
    key,
    producers_first,
)
from topi_ext.transform import shape_of

# A tensor read in more ways than this is stored, however cheap: inlining would multiply code.
_MOST_COPIES = 4
# Reshapes with transposes between them may not cancel, and each multiplies the length of an index.
_MOST_SHUFFLES = 4
# So does each reflection or look-up, by as often as it names the index.
_MOST_REPEATS = 32
# In elements.
_LARGE = 1 << 16


@dataclass
class _Demand:
    """A demand says how stored tensors downstream read a tensor, once all between is inlined."""

    paths: set[Hashable] = field(default_factory=set)
    """Each path is one way of indexing: the stored reader, and the re-indexings on the way."""
    readers: set[Key] = field(default_factory=set)
    evaluations: int = 0
    conditional: bool = False
    reread: bool = False
    """The tensor is a factor of a reduction, and the same element serves several outputs."""
    gathered: bool = False
    """The tensor's indices come from data."""
    divided: bool = False
    """The tensor's indices come from a division of data, or from one by a symbolic size."""
    shuffles: int = 0
    """The tensor's indices have been divided and then rearranged this many times."""
    reshaped: bool = False
    """The indices have been divided since they were last rearranged."""
    repeats: int = 1
    """Reflections and look-ups have made the indices name one of the reader's this many times."""


@dataclass(frozen=True)
class Storage:
    stored: list[te.Tensor]
    """These tensors are in the order to compute them. Each holds at most one reduction."""
    mentions: Counter[Key]
    summed_axis: dict[Key, int]
    """This maps each operand of a contraction to the axis that the sum runs along."""


def plan_storage(
    outputs: Sequence[te.Tensor],
    forced: Collection[Key] = (),
    *,
    for_gpu: bool = False,
    weights: Collection[Key] = (),
) -> Storage:
    """Inline every tensor that can be inlined without computing it again.

    If it is `for_gpu`, a reader pads and widens what it reads, which there costs less than memory.
    Large `weights` of 16 bits are widened by their readers anywhere, so that they stay small.
    """
    always = {*forced, *map(key, outputs)}
    demands: dict[Key, _Demand] = {}
    reducing: set[Key] = set()
    storage = Storage([], Counter(), {})
    for tensor in reversed(producers_first(outputs)):
        name = key(tensor)
        if not isinstance(tensor.op, te.ComputeOp) or not (name in demands or name in always):
            continue
        size = sizes.typical(math.prod(shape_of(tensor)))
        if name in always or (
            not (size >= _LARGE and _is_narrow_weight(tensor, weights))
            and _needs_memory(tensor, size, demands[name], reducing, for_gpu)
        ):
            storage.stored.insert(0, tensor)
            demands[name] = _Demand({name}, {name}, size)
        if is_reduction(tensor):
            reducing |= demands[name].readers
        _pass_on(tensor, demands, storage)
    return storage


def _is_narrow_weight(tensor: te.Tensor, weights: Collection[Key]) -> bool:
    return is_widening(tensor) and all(
        is_view(x) if isinstance(x.op, te.ComputeOp) else key(x) in weights
        for x in producers_first([tensor])[:-1]
    )


def _needs_memory(
    tensor: te.Tensor, size: int, demand: _Demand, reducing: set[Key], for_gpu: bool
) -> bool:
    if is_reduction(tensor):
        is_epilogue = len(demand.paths) == 1 and demand.evaluations == size
        return not is_epilogue or demand.conditional or bool(demand.readers & reducing)
    if len(demand.paths) > _MOST_COPIES:
        return True
    nodes = list(expr.walk(body_of(tensor)))
    if demand.divided and _divides(nodes, demand):
        return True  # such divisions seldom cancel, and each would repeat all those before it
    if demand.shuffles >= _MOST_SHUFFLES and _divisions(nodes):
        return True
    if demand.repeats > _MOST_REPEATS and any(_repeats(x) > 1 for x in nodes if is_read(x)):
        return True
    if is_view(tensor):
        is_kept = not for_gpu or sum(map(is_read, nodes)) > 1
        return is_kept and demand.reread and any(map(expr.branches, nodes))
    if for_gpu and is_widening(tensor):
        return False
    is_costly = any(
        type(node) is tirx.Div or (type(node) is ir.Call and not is_read(node)) for node in nodes
    )
    return demand.evaluations > size or (is_costly and len(demand.paths) > 1)


def _divisions(nodes: Iterable[Expr]) -> list[Expr]:
    return [x for x in nodes if isinstance(x, tirx.FloorDiv | tirx.FloorMod)]


def _repeats(read: Expr) -> int:
    nodes = list(expr.walk(*read.args[1:]))
    if not any(isinstance(x, ir.Call | tirx.Select | tirx.Min | tirx.Max) for x in nodes):
        return 1
    most = max(Counter(x for x in nodes if type(x) is tirx.Var).values(), default=1)
    # An index that is read is inlined too, with its own tests of range.
    return most * (3 if any(map(is_read, nodes)) else 1)


def _divides(nodes: Iterable[Expr], demand: _Demand) -> bool:
    return any(demand.gathered or sizes.variables(x.b) for x in _divisions(nodes))


def _reads(node: Expr, conditional: bool = False) -> Iterator[tuple[Expr, bool]]:
    """Yield each read of a tensor, and whether the read happens only under a condition."""
    if is_read(node):
        yield node, conditional
    is_choice = expr.branches(node) is not None
    for position, child in enumerate(expr.children(node)):
        yield from _reads(child, conditional or (is_choice and position > 0))


def _pass_on(tensor: te.Tensor, demands: dict[Key, _Demand], storage: Storage) -> None:
    own = demands[key(tensor)]
    steps = _typical_volume(tensor.op.reduce_axis)
    summed = {axis.var for axis in tensor.op.reduce_axis}
    axes = [axis.var for axis in tensor.op.axis if _typical_volume([axis]) > 1]
    named = expr.bound(body_of(tensor))
    for read, conditional in _reads(body_of(tensor)):
        source, *indices = read.args
        demand = demands.setdefault(key(source), _Demand())
        storage.mentions[key(source)] += 1
        lengths = map(sizes.typical, shape_of(source))
        indices = [each for each, length in zip(indices, lengths, strict=True) if length > 1]
        in_step = len(indices) == len(axes) and all(map(Expr.same_as, indices, axes))
        turn = (key(tensor), *map(expr.spelling, indices))
        demand.paths |= own.paths if in_step else {(path, turn) for path in own.paths}
        demand.readers |= own.readers
        demand.evaluations = max(demand.evaluations, own.evaluations * steps)
        nodes = list(expr.walk(*indices))
        demand.gathered |= own.gathered or any(is_read(x) or x in named for x in nodes)
        demand.divided |= own.divided or _divides(nodes, own)
        is_turned = not (in_step or _divisions(nodes))
        demand.shuffles = max(demand.shuffles, own.shuffles + (own.reshaped and is_turned))
        demand.reshaped |= not is_turned and (own.reshaped or not in_step)
        demand.repeats = max(demand.repeats, own.repeats * _repeats(read))
        demand.conditional |= own.conditional or conditional
        stepping = {var for each in indices for var in expr.linear(each).strides}
        is_reread = is_reduction(tensor) and not stepping.issuperset(axes)
        demand.reread |= own.reread or is_reread
        if in_step and key(tensor) in storage.summed_axis and source.ndim == tensor.ndim:
            storage.summed_axis.setdefault(key(source), storage.summed_axis[key(tensor)])
        for axis, position in enumerate(read.args[1:]) if is_reread else ():
            if (steps_by := expr.linear(position).strides.keys()) and steps_by <= summed:
                storage.summed_axis.setdefault(key(source), axis)


def _typical_volume(axes: Iterable[tirx.IterVar]) -> int:
    return math.prod(map(sizes.typical, extents(axes)))
