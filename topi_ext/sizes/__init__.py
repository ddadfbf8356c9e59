"""Symbolic sizes, which only a call decides, compute and compare like integers.

`==`, `<`, `bool` and `int` always give the right answer, at the price of a guard if it is not the
same for all sizes. `same`, `at_least` and `typical` never add one.

TVM's own expressions don't serve, since they have no normal form: `(a + b) * c` and `a * c + b * c`
would be different shapes, and a reshape would leave divisions in its reader's inner loop. TVM
sees each size as one variable.
"""

from __future__ import annotations

import itertools
import operator
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeAlias

import tvm_ffi
from tvm import ir, tirx
from tvm.tirx import Expr, Var

from topi_ext.sizes import polynomial
from topi_ext.sizes.facts import facts, key
from topi_ext.sizes.polynomial import Polynomial

Extent: TypeAlias = Any
"""An extent is an int or a Size."""


def terms(value: Extent) -> Polynomial:
    if isinstance(value, Size):
        return facts().current(value.terms)
    return {(): operator.index(value)} if value else {}


def _made(result: Polynomial) -> Extent:
    return Size(result) if any(result) else result.get((), 0)


def _binary(
    on_terms: Callable[[Polynomial, Polynomial], Any], on_tir: Callable[[Any, Any], Any]
) -> tuple[Callable[[Any, Any], Any], Callable[[Any, Any], Any]]:
    def apply(a: Any, b: Any) -> Any:
        if isinstance(a, ir.Expr) or isinstance(b, ir.Expr):
            return on_tir(to_tir(a), to_tir(b))
        if not (hasattr(a, "__index__") and hasattr(b, "__index__")):
            return NotImplemented
        result = on_terms(terms(a), terms(b))
        return result if isinstance(result, bool) else _made(result)

    return apply, lambda a, b: apply(b, a)


def _difference(a: Polynomial, b: Polynomial) -> Polynomial:
    return polynomial.add(a, b, -1)


def _quotient(a: Polynomial, b: Polynomial) -> Polynomial:
    return facts().apply("FloorDiv", a, b)


def _remainder(a: Polynomial, b: Polynomial) -> Polynomial:
    return _difference(a, polynomial.multiply(_quotient(a, b), b))


class Size:
    __array_ufunc__ = None

    def __init__(self, terms: Polynomial) -> None:
        self.terms = terms

    __add__, __radd__ = _binary(polynomial.add, operator.add)
    __sub__, __rsub__ = _binary(_difference, operator.sub)
    __mul__, __rmul__ = _binary(polynomial.multiply, operator.mul)
    __floordiv__, __rfloordiv__ = _binary(_quotient, operator.floordiv)
    __mod__, __rmod__ = _binary(_remainder, operator.mod)
    __gt__, __lt__ = _binary(lambda a, b: facts().is_positive(_difference(a, b)), operator.gt)
    __le__, __ge__ = _binary(lambda a, b: not facts().is_positive(_difference(a, b)), operator.le)
    __eq__, _ = _binary(lambda a, b: facts().is_zero(_difference(a, b)), tirx.EQ)

    def __hash__(self) -> int:
        return hash(key(self.terms))

    def __neg__(self) -> Extent:
        return 0 - self

    def __abs__(self) -> Extent:
        return maximum(self, -self)

    def __divmod__(self, other: Extent) -> tuple[Extent, Extent]:
        return self // other, self % other

    def __bool__(self) -> bool:
        return not facts().is_zero(terms(self))

    def __index__(self) -> int:
        return facts().fix(self.terms)

    def __repr__(self) -> str:
        """Return the value in the call at hand, which is what messages speak of."""
        return str(example(self))

    def __tvm_ffi_object__(self) -> Expr:
        return to_tir(self)


def symbol(name: str, value: int) -> Extent:
    return Size(facts().symbol(name, value))


def current(value: Extent) -> Extent:
    return _made(terms(value)) if isinstance(value, Size) else value


def is_fixed(*values: Extent) -> bool:
    return not any(isinstance(value, Size) for value in values)


def example(value: Extent) -> int:
    return facts().value(value.terms) if isinstance(value, Size) else value


def examples(values: Iterable[Extent]) -> tuple[int, ...]:
    return tuple(map(example, values))


def typical(value: Extent) -> int:
    """Return a value for choices that affect only speed: never 0 or 1 unless the size always is."""
    if not isinstance(value := current(value), Size):
        return value
    found, sign = facts().value(value.terms, "typical"), -1 if example(value) < 0 else 1
    return found if found * sign > 1 else sign * max(abs(example(value)), 2)


def same(a: Extent, b: Extent) -> bool:
    """Return whether `a` and `b` are equal for all sizes."""
    return a == b if is_fixed(a, b) else terms(a) == terms(b)


def at_least(a: Extent, b: Extent) -> bool:
    """Return whether `a >= b` can be shown for all sizes."""
    return a >= b if is_fixed(a, b) else facts().shows(_difference(terms(a), terms(b)))


def is_divisor(value: Extent) -> bool:
    """Return whether `value` is positive wherever it is divided by, which rules out 0."""
    return at_least(value, 0) and not same(value, 0)


def exact_quotient(a: Extent, b: Extent) -> Extent | None:
    """Return `a / b` if that is whole for all sizes, or else None."""
    quotient, rest = polynomial.divide(terms(a), terms(b))
    return None if rest else _made(quotient)


def minimum(a: Extent, b: Extent) -> Extent:
    return min(a, b) if is_fixed(a, b) else _made(facts().apply("Min", terms(a), terms(b)))


def maximum(a: Extent, b: Extent) -> Extent:
    return max(a, b) if is_fixed(a, b) else _made(facts().apply("Max", terms(a), terms(b)))


def broadcast(*shapes: Sequence[Extent]) -> tuple[Extent, ...]:
    """Return the shape that NumPy's `broadcast_shapes` would."""
    result = []
    for extents in itertools.zip_longest(*(shape[::-1] for shape in shapes), fillvalue=1):
        widest = max(extents, key=lambda x: (example(x) != 1, not same(x, 1)))
        for extent in extents:
            is_stretched = same(extent, 1) or example(extent) != example(widest)
            if extent != (1 if is_stretched else widest):
                raise ValueError(f"shapes {', '.join(map(str, shapes))} don't broadcast")
        result.append(current(widest))
    return tuple(result[::-1])


def _quick(name: str) -> Callable[..., Any]:
    """Return one of TVM's functions that is too short to be worth releasing the GIL for."""
    function = tvm_ffi.get_global_func(name)
    function.release_gil = False
    return function


_INTEGER, _ARRAY_ITEM, _ARRAY_SIZE = map(_quick, ("ir.IntImm", "ffi.ArrayGetItem", "ffi.ArraySize"))


def to_tir(value: Any) -> Expr:
    """Return a size as an int64 expression. An expression is returned as it is."""
    if type(value) is int:
        return _INTEGER("int64", value, None)
    if isinstance(value, ir.Expr):
        return value
    if not isinstance(value := current(value), Size):
        return tirx.IntImm("int64", value)
    known = facts()
    if (name := key(value.terms)) not in known.variables:
        known.variables[name] = Var(f"n{len(known.variables)}", "int64")
        known.meanings[known.variables[name]] = value.terms
    return known.variables[name]


_FROM_TIR: dict[type, Callable[[Extent, Extent], Extent]] = {
    tirx.Add: operator.add,
    tirx.Sub: operator.sub,
    tirx.Mul: operator.mul,
    tirx.FloorDiv: operator.floordiv,
    tirx.FloorMod: operator.mod,
    tirx.Min: minimum,
    tirx.Max: maximum,
}


def from_tir(node: Expr) -> Extent | None:
    """Return the size that `node` computes, or None unless it is arithmetic on sizes alone."""
    kind, meanings = type(node), facts().meanings
    if kind is tirx.IntImm:
        return node.value
    if kind is Var and node in meanings:
        return current(Size(meanings[node]))
    if meanings and kind is tirx.Cast and (str(node.value.ty), str(node.ty)) == ("int32", "int64"):
        return from_tir(node.value)
    if meanings and kind in _FROM_TIR and (a := from_tir(node.a)) is not None:
        b, divides = from_tir(node.b), kind in (tirx.FloorDiv, tirx.FloorMod)
        if b is not None and (facts().may_guard or not divides or at_least(b, 1)):
            return _FROM_TIR[kind](a, b)
    return None


def opaque(extent: Expr) -> Extent:
    """Return a symbol for `max(extent, 0)`, of which nothing else is known."""
    if extent not in (known := facts()).opaque:
        known.opaque[extent] = known.symbol("opaque", 1, least=0)
    return Size(known.opaque[extent])


def items(array: Iterable[Any]) -> Sequence[Any]:
    """Return what is in one of TVM's arrays, in a quarter of the time that its iterator takes."""
    if type(array) is tvm_ffi.Array:
        return [_ARRAY_ITEM(array, i) for i in range(_ARRAY_SIZE(array))]
    return list(array)


def of_shape(shape: Iterable[Expr], *, may_vary: bool = False) -> tuple[Extent, ...]:
    extents = items(shape)
    if len(fixed := [x.value for x in extents if type(x) is tirx.IntImm]) == len(extents):
        return tuple(fixed if facts().may_guard else [max(x, 0) for x in fixed])
    found = [(x, from_tir(x)) for x in extents]
    if facts().may_guard:
        unknown = opaque if may_vary else int
        return tuple(unknown(x) if size is None else size for x, size in found)
    # No guard keeps an extent such as `n - 2` from going below zero.
    return tuple(opaque(x) if size is None else maximum(size, 0) for x, size in found)


def variables(*roots: Any) -> list[Var]:
    """Return the variables that stand for sizes, in any of TVM's objects but tensors."""
    found: dict[Var, None] = {}
    if meanings := facts().meanings:
        tvm_ffi.structural_walk(list(roots), (Var, lambda var: found.update({var: None})))
    return [var for var in found if var in meanings]
