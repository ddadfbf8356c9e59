"""This module translates the expressions of one statement.

Each is translated twice: first to collect its subscripts, and then, with the ranges known, to make
the subscripts safe.
"""

from __future__ import annotations

import contextlib
import difflib
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from tvm import te, tirx
from tvm.tirx import Expr, Var

from topi_ext import expr, transform
from tvmsched.frontends.tc import values
from tvmsched.frontends.tc.ranges import Bounds, Subscript
from tvmsched.frontends.tc.syntax import TYPES, Definition, Node
from tvmsched.frontends.tc.values import Value
from tvmsched.runtime.plan import OUT_OF_RANGE, Check

_MOST_TERMS, _MOST_DEPTH = 5000, 120


@dataclass
class Scope:
    """A Scope holds what the statements of a def share."""

    definition: Definition
    numbers: dict[str, Value] = field(default_factory=dict)
    """These are the sizes, and the scalars that ranges depend on."""
    tensors: dict[str, te.Tensor] = field(default_factory=dict)
    checks: list[tuple[te.Tensor, Check]] = field(default_factory=list)

    def has(self, name: str) -> bool:
        return name in self.numbers or name in self.tensors or name in values.CONSTANTS


class Formulas:
    def __init__(
        self,
        scope: Scope,
        indices: Mapping[str, Var] | None = None,
        lets: Mapping[str, Node] | None = None,
        ranges: Mapping[Var, range] | None = None,
    ) -> None:
        self._scope, self._indices, self._lets = scope, indices or {}, lets or {}
        self._mistake, self._misfit = scope.definition.mistake, scope.definition.misfit
        # Where a range is empty nothing is evaluated, so nothing can be out of bounds.
        self._ranges = ranges if ranges is not None and all(ranges.values()) else None
        self._bounds = Bounds(self._ranges or {})
        self._conditions: list[Expr] = []
        self._terms = self._depth = 0
        self.subscripts: list[Subscript] = []

    def value(self, node: Node) -> Value:
        self._terms, self._depth = self._terms + 1, self._depth + 1
        if self._terms > _MOST_TERMS or self._depth > _MOST_DEPTH:
            raise self._mistake(node, "it is too large or refers to itself: use more statements")
        result = getattr(self, f"_{node.data}")(*node.children)
        self._depth -= 1
        return result

    def integer(self, node: Node, what: str) -> int:
        value = self.value(node)
        if type(value.expr) is not tirx.IntImm or value.dtype == "bool":
            raise self._mistake(node, f"{what} must be a whole number, made of sizes and literals")
        return int(value.expr.value)

    def _number(self, token: Node) -> Value:
        if not token.isdecimal():
            return values.weak(float(token.removesuffix("f")))
        if len(token) > 19 or int(token) >= 1 << 63:
            raise self._mistake(token, "this integer doesn't fit in 64 bits")
        return values.weak(int(token))

    def _name(self, name: Node) -> Value:
        if name in self._lets:
            return self.value(self._lets[name])
        if name in self._indices:
            return Value(self._indices[name], True)
        if name in self._scope.numbers:
            return self._scope.numbers[name]
        if name in self._scope.tensors:
            return self.read(name, ())
        if name not in values.CONSTANTS:
            raise self._mistake(name, f"{name} is not defined")
        return values.CONSTANTS[name]

    def _unary(self, sign: Node, operand: Node) -> Value:
        value = self.value(operand)
        if sign == "!":
            return Value(tirx.Not(value.to("bool")))
        if sign == "-" and not value.is_float:
            return values.arithmetic("-", values.weak(0), value)
        return values.arithmetic("*", value, values.weak(-1)) if sign == "-" else value

    @contextlib.contextmanager
    def _assuming(self, condition: Expr) -> Iterator[None]:
        self._conditions.append(condition)
        yield
        self._conditions.pop()

    def _choice(self, test: Node, first: Node, second: Node) -> Value:
        condition = self.value(test).to("bool")
        with self._assuming(condition):
            a = self.value(first)
        with self._assuming(_negated(condition)):
            b = self.value(second)
        a, b = (a, b) if a.dtype == b.dtype == "bool" else values.alike(a, b)
        return Value(tirx.if_then_else(condition, a.expr, b.expr), a.is_weak)

    def _binary(self, left: Node, sign: Node, right: Node) -> Value:
        a = self.value(left)
        if sign in ("&&", "||"):
            first, is_or = a.to("bool"), sign == "||"
            with self._assuming(_negated(first) if is_or else first):
                second = self.value(right).to("bool")
            if expr.is_positional(second) and not any(
                isinstance(x, expr.DIVISIONS) for x in expr.walk(second)
            ):
                return Value((tirx.Or if is_or else tirx.And)(first, second))
            arms = (tirx.const(True), second) if is_or else (second, tirx.const(False))
            return Value(tirx.if_then_else(first, *arms))
        a, b = values.alike(a, self.value(right))
        if sign in values.COMPARISONS:
            return Value(values.COMPARISONS[sign](a.expr, b.expr))
        if sign in "/%" and not a.is_float:
            return Value(self._divided(a.expr, sign, b.expr), a.is_weak)
        return values.arithmetic(sign, a, b)

    def _divided(self, a: Expr, sign: Node, b: Expr) -> Expr:
        """Divide integers, or take the remainder, rounding toward zero as C does.

        The CPU would stop the process on a divisor of 0, and on the least integer divided by -1.
        """
        divide, by = tirx.truncdiv if sign == "/" else tirx.truncmod, expr.constant(b)
        if by == 0:
            raise self._misfit(sign, "it divides an integer by zero")
        if by is not None and by > 0:
            if expr.is_positional(a) and self._bounds.of(a, self._conditions)[0] >= 0:
                return a // b if sign == "/" else a % b
            return divide(a, b)
        zero, one = (tirx.const(x, expr.dtype_of(a)) for x in (0, 1))
        is_zero = tirx.EQ(b, zero)
        self._check(sign, is_zero.astype(expr.INDEX), 0, "an integer is divided by zero")
        negates = tirx.And(b < zero, tirx.EQ(tirx.Add(b, one), zero))
        result = divide(a, tirx.Select(tirx.Or(is_zero, negates), one, b))
        return tirx.Select(negates, tirx.Sub(zero, a), result) if sign == "/" else result

    def _call(self, name: Node, arguments: Node) -> Value:
        given = arguments.children
        if name in self._scope.tensors:
            return self.read(name, given)
        if name == "pad":
            return self._padded(name, given)
        cast = (1, lambda x: Value(x[0].to(TYPES[name]))) if name in TYPES else None
        if (function := cast or values.function(name)) is None:
            if any(name == x.target for x in self._scope.definition.statements):
                raise self._mistake(name, f"{name} is read before it is written")
            near = difflib.get_close_matches(name, [*self._scope.tensors, *values.NAMES], 1)
            hint = f": did you mean {near[0]}?" if near else ""
            raise self._mistake(name, f"{name} is neither a tensor nor a function{hint}")
        count, apply = function
        if len(given) != count:
            raise self._mistake(name, f"{name} takes {count} argument(s), not {len(given)}")
        return apply(list(map(self.value, given)))

    def _positions(self, name: Node, given: Sequence[Node]) -> list[tuple[Node, Expr, int]]:
        if name not in self._scope.tensors:
            raise self._mistake(name, f"{name} is not a tensor")
        shape = transform.shape_of(self._scope.tensors[name])
        if len(given) != len(shape):
            raise self._mistake(name, f"{name} takes {len(shape)} subscripts, not {len(given)}")
        found = []
        for node, extent in zip(given, shape, strict=True):
            if (value := self.value(node)).is_float:
                raise self._mistake(node, "a subscript must be an integer: cast it, as by int32()")
            found.append((node, value.to(expr.INDEX), extent))
        return found

    def read(self, name: Node, given: Sequence[Node]) -> Value:
        tested = expr.variables(*filter(expr.is_positional, _terms(self._conditions)))
        at = []
        for node, index, extent in self._positions(name, given):
            is_guarded = not tested.isdisjoint(expr.variables(index))
            self.subscripts.append(Subscript(index, extent, is_guarded))
            if self._ranges is not None and not expr.is_positional(index):
                if not extent:
                    raise self._misfit(node, f"{name} is empty, so no index into it is valid")
                self._check(node, index, extent - 1, OUT_OF_RANGE)
                index = transform.clamp(index, extent)
            elif self._ranges is not None:
                low, high = self._bounds.of(index, self._conditions)
                if low <= high and not (low >= 0 and high < extent):
                    raise self._misfit(
                        node,
                        f"this may run from {low} to {high}, but that axis of {name} has size "
                        f"{extent}: narrow it with where, or read zeros by pad({name}(...))",
                    )
            at.append(index)
        return Value(self._scope.tensors[name](*at))

    def _padded(self, pad: Node, given: Sequence[Node]) -> Value:
        """Read from a padded tensor of its own, so that a contraction's inner loop has no test."""
        if len(given) != 1 or given[0].data != "call":
            raise self._mistake(pad, "pad takes an element of a tensor, as in pad(A(i - 1))")
        name, arguments = given[0].children
        found, tensor = self._positions(name, arguments.children), self._scope.tensors[name]
        at, margins = [], []
        for _, index, extent in found:
            if type(index) is Var:
                self.subscripts.append(Subscript(index, extent, is_guarded=True))
            is_known = self._ranges is not None and expr.is_positional(index)
            low, high = self._bounds.of(index) if is_known else (-math.inf, math.inf)
            if high - low > 2 * extent + 64:
                low, high, index = -1, extent, transform.clamp(index + 1, extent + 2) - 1
            margins.append((max(-low, 0), max(high + 1 - extent, 0)))
            at.append(index + margins[-1][0])
        return Value(transform.pad(tensor, margins, tirx.const(0, str(tensor.dtype)))(*at))

    def _check(self, node: Node, value: Expr, most: int, fault: str) -> None:
        """Add a check that refuses a call in which `value` is ever outside `0..most`."""
        if self._ranges is None:
            return
        value = expr.under(self._conditions, value)
        used = {var: span for var, span in self._ranges.items() if var in expr.variables(value)}
        check = Check(0, most, fault, self._scope.definition.where(node).replace("\n", "\n "))
        self._scope.checks.append((tabulated(value, used), check))


def _terms(conditions: Sequence[Expr]) -> list[Expr]:
    return [term for condition in conditions for term in expr.conjuncts(condition)]


def _negated(condition: Expr) -> Expr:
    if type(condition) is tirx.Or:
        return tirx.And(_negated(condition.a), _negated(condition.b))
    return tirx.Not(condition)


def tabulated(value: Expr, ranges: Mapping[Var, range], name: str = "table") -> te.Tensor:
    """Return a tensor of `value` over `ranges`, each axis counted from its range's start."""

    def element(*at: Expr) -> Expr:
        pairs = zip(ranges.items(), at, strict=True)
        return expr.substitute(value, {var: i + span.start for (var, span), i in pairs})

    return transform.compute(list(map(len, ranges.values())), element, name)
