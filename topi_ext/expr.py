"""These functions read and rewrite TVM's scalar expressions."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import tvm_ffi
from tvm import ir, sym, te, tirx
from tvm.tirx import Expr, Var

from topi_ext import sizes
from topi_ext.sizes import Extent

# Otherwise Ctrl-C in a function that TVM calls back comes out as a RuntimeError.
tvm_ffi.register_error("KeyboardInterrupt", KeyboardInterrupt)

INDEX = "int64"
COMPARISONS = (tirx.LT, tirx.LE, tirx.GT, tirx.GE, tirx.EQ, tirx.NE)
DIVISIONS = (tirx.FloorDiv, tirx.FloorMod, tirx.Div, tirx.Mod)
ARITHMETIC = (tirx.Add, tirx.Sub, tirx.Mul, tirx.Min, tirx.Max, *DIVISIONS)
_BITWISE = (tirx.LShift, tirx.RShift, tirx.BitwiseAnd, tirx.BitwiseOr, tirx.BitwiseXor)
_BINARY = frozenset((*ARITHMETIC, *COMPARISONS, *_BITWISE, tirx.And, tirx.Or))
_LEAVES = frozenset((Var, tirx.IntImm, tirx.FloatImm))
_UNARY = frozenset((tirx.Not, tirx.BitwiseNot))

Index = Any
"""An index is an int, a symbolic size or an int64 expression."""

index, items = sizes.to_tir, sizes.items


def analyzer(ranges: Mapping[Var, tuple[Index, Index]]) -> sym.Analyzer:
    """Return an analyser that knows where each variable starts and stops."""
    made = sym.Analyzer()
    for var, (start, stop) in ranges.items():
        made.bind(var, ir.Range(index(start), index(stop)))
    return made


def index_var(name: str) -> Var:
    return Var(name, INDEX)


def dtype_of(value: Expr) -> str:
    """Return a value's dtype, or "" for what is no number, such as a C function's name."""
    return str(getattr(value.ty, "dtype", ""))


@functools.cache
def element_bytes(dtype: str) -> int:
    return max(1, int(ir.PrimType(dtype).dtype.bits) // 8)


def is_zero(node: Expr) -> bool:
    return isinstance(node, tirx.IntImm | tirx.FloatImm) and node.value == 0


def is_float(value: Expr) -> bool:
    return "float" in dtype_of(value)


def is_call(node: Expr, name: str) -> bool:
    return type(node) is ir.Call and node.op.name == name


def buffer(name: str, size: Index, dtype: str, scope: str = "global") -> Var:
    """Declare a flat buffer. All the schedules' loops address memory by flat offsets."""
    return tirx.decl_buffer((index(size),), dtype, name, scope=scope, layout=None)


def size_of(flat: Var) -> Extent:
    return sizes.of_shape(flat.shape)[0]


def typical_size(flat: Var) -> int:
    return sizes.typical(size_of(flat))


def load(flat: Var, offset: Index) -> Expr:
    return tirx.BufferLoad(flat, [index(offset)])


def children(node: Expr) -> Sequence[Expr]:
    kind = type(node)
    if kind in _BINARY:
        return (node.a, node.b)
    if kind is ir.TensorLoad:
        return items(node.indices)
    if kind is ir.Call:
        return items(node.args)
    if kind is tirx.Cast:
        return (node.value,)
    if kind is tirx.Select:
        return (node.condition, node.true_value, node.false_value)
    if kind is tirx.Let:
        return (node.value, node.body)
    if kind in _UNARY:
        return (node.a,)
    if kind is tirx.Reduce:
        return (*node.source, node.condition, *node.init)
    return ()


def rebuild(node: Expr, parts: Sequence[Expr]) -> Expr:
    """Return `node` with other children, and fold no constants."""
    kind = type(node)
    if not parts:
        return node
    if kind is ir.TensorLoad:
        return tirx.BufferLoad(node.source, list(parts))
    if kind is ir.Call:
        return ir.Call(node.op, list(parts), ret_ty=node.ty)
    if kind is tirx.Cast:
        return tirx.Cast(node.ty, *parts)
    if kind is tirx.Let:
        return tirx.Let(node.var, *parts)
    if kind is tirx.Reduce:
        sources, (condition, *init) = list(parts[: len(node.source)]), parts[len(node.source) :]
        return tirx.Reduce(node.combiner, sources, node.axis, condition, node.value_index, init)
    return kind(*parts)


def walk(*roots: Expr) -> list[Expr]:
    """Return the nodes of these expressions, each before its children."""
    nodes, stack = [], list(roots[::-1])
    while stack:
        nodes.append(node := stack.pop())
        if type(node) not in _LEAVES:
            stack += children(node)[::-1]
    return nodes


def spelling(node: Expr) -> Hashable:
    """Return a key that is equal for expressions that are written the same."""
    kind = type(node)
    if parts := children(node):
        head: Any = hash(node.source) if kind is ir.TensorLoad else getattr(node, "op", kind)
        return (head, *map(spelling, parts))
    if isinstance(node, te.Tensor):
        return node.op, node.value_index
    return node.value if isinstance(node, tirx.IntImm | tirx.FloatImm) else hash(node)


def loads(*roots: Expr) -> list[Expr]:
    return [node for node in walk(*roots) if type(node) is ir.TensorLoad]


def variables(*roots: Expr) -> set[Var]:
    return {node for node in walk(*roots) if type(node) is Var}


def bound(*roots: Expr) -> set[Var]:
    """Return the variables that Lets define."""
    return {node.var for node in walk(*roots) if type(node) is tirx.Let}


def rewrite(root: Expr, rule: Callable[[Expr], Expr | None]) -> Expr:
    """Replace the outermost nodes for which `rule` returns something."""
    replacement = rule(root)
    if replacement is not None:
        return replacement
    if type(root) in _LEAVES:
        return root
    old = children(root)
    new = [rewrite(child, rule) for child in old]
    return root if all(map(operator.is_, old, new)) else rebuild(root, new)


def substitute(root: Expr, values: Mapping[Var, Index]) -> Expr:
    """Replace variables. Let variables are renewed, so the copy can stand beside the original."""
    names = {var: index(value) for var, value in values.items()}

    def rule(node: Expr) -> Expr | None:
        if type(node) is Var:
            return names.get(node, node)
        if type(node) is tirx.Let:
            value = rewrite(node.value, rule)
            fresh = names[node.var] = Var(node.var.name, node.var.ty)
            return tirx.Let(fresh, value, rewrite(node.body, rule))
        return None

    return rewrite(root, rule)


def branches(node: Expr) -> Sequence[Expr] | None:
    """Return the condition and both values of a Select or an `if_then_else`, or else None."""
    if type(node) is tirx.Select or is_call(node, "prim.if_then_else"):
        return children(node)
    return None


def is_positional(root: Expr) -> bool:
    """Return whether `root` is arithmetic on loop indices alone, which is safe to simplify."""
    return all(
        type(node) is not ir.TensorLoad
        and (dtype_of(node) == INDEX or (dtype_of(node) == "bool" and type(node) is not Var))
        for node in walk(root)
    )


def guards(*roots: Expr) -> list[Expr]:
    """Return the conditions that choose a value by position: padding, concatenation, masks."""
    found = (branches(node) for node in walk(*roots))
    return [parts[0] for parts in found if parts and is_positional(parts[0])]


def simplify(root: Expr, analyzer: Any, *, offsets: bool = True) -> Expr:
    """Decide the guards that can be and tidy the offsets, but leave arithmetic on data alone."""

    def rule(node: Expr) -> Expr | None:
        if type(node) is ir.TensorLoad and is_positional(node.indices[0]):
            return load(node.source, analyzer.simplify(node.indices[0], 3)) if offsets else node
        parts = branches(node)
        if parts is None or not is_positional(parts[0]):
            return None
        condition = analyzer.simplify(parts[0])
        if type(condition) is tirx.IntImm:
            return rewrite(parts[1 if condition.value else 2], rule)
        return rebuild(node, [condition, rewrite(parts[1], rule), rewrite(parts[2], rule)])

    return rewrite(root, rule)


@dataclass
class Linear:
    """This reads an index as `constant + sum(stride * variable)` plus terms that aren't linear."""

    strides: dict[Var, Extent] = field(default_factory=dict)
    constant: Extent = 0
    others: list[Expr] = field(default_factory=list)

    def stride(self, var: Var) -> int | None:
        """Return how far the index typically moves per step of `var`, or None if that varies."""
        return None if var in variables(*self.others) else sizes.typical(self.strides.get(var, 0))


def linear(root: Expr) -> Linear:
    result = Linear()
    terms = [(root, 1)]
    while terms:
        node, scale = terms.pop()
        kind = type(node)
        if (size := sizes.from_tir(node)) is not None:
            result.constant += scale * size
        elif kind is Var:
            result.strides[node] = result.strides.get(node, 0) + scale
        elif kind is tirx.Add or kind is tirx.Sub:
            terms += [(node.a, scale), (node.b, scale if kind is tirx.Add else -scale)]
        elif kind is tirx.Mul and (size := sizes.from_tir(node.b)) is not None:
            terms.append((node.a, scale * size))
        elif kind is tirx.Mul and (size := sizes.from_tir(node.a)) is not None:
            terms.append((node.b, scale * size))
        elif kind is tirx.Cast and (dtype_of(node.value), dtype_of(node)) == ("int32", INDEX):
            terms.append((node.value, scale))
        else:
            result.others.append(node)
    return result


def stride(access: Expr, var: Var) -> int | None:
    """Return how many elements a load typically moves per step of `var`, or None if that varies."""
    return linear(access.indices[0]).stride(var)


def ravel(indices: Sequence[Index], extents: Sequence[Index]) -> Expr:
    flat = index(0)
    for position, extent in zip(indices, extents, strict=True):
        flat = flat * index(extent) + index(position)
    return flat


def unravel(flat: Index, extents: Sequence[Extent]) -> list[Expr]:
    indices = []
    rest = index(flat)
    for extent in reversed(extents[1:]):
        indices.append(rest % index(extent))
        rest = rest // index(extent)
    return [rest, *reversed(indices)] if extents else []


def constant(value: Index) -> int | None:
    return int(value) if isinstance(value, int | tirx.IntImm) else None


def conjunction(terms: Sequence[Expr]) -> Expr:
    return functools.reduce(tirx.And, terms) if terms else tirx.const(True)


def never_negative(condition: Expr) -> list[Expr]:
    """Return indices that are at least zero wherever the condition holds."""
    found = []
    for term in filter(is_positional, conjuncts(condition)):
        if isinstance(term, tirx.LT | tirx.LE | tirx.GT | tirx.GE):
            gap = term.b - term.a if isinstance(term, tirx.LT | tirx.LE) else term.a - term.b
            found.append(gap - int(isinstance(term, tirx.LT | tirx.GT)))
    return found


def conjuncts(condition: Expr) -> list[Expr]:
    if type(condition) is tirx.And:
        return conjuncts(condition.a) + conjuncts(condition.b)
    return [condition]


def under(conditions: Sequence[Expr], value: Expr) -> Expr:
    """Return `value` if all conditions hold, else zero. Testing stops at the first that fails."""
    for condition in reversed(conditions):
        value = tirx.if_then_else(condition, value, tirx.const(0, dtype_of(value)))
    return value


def ceil_div(a: Extent, b: Extent) -> Extent:
    return (a + b - 1) // b
