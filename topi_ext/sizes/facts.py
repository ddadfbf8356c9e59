"""Facts are what one compilation knows of its symbolic dimensions, and what it has assumed.

Each size has an example, the value in the call that caused the compilation. A question that can't
be answered for all sizes is answered for the examples, and the answer becomes a guard, which a
later call must pass to use the code. So an operator that can't keep a size symbolic is never wrong:
it only makes the code serve fewer calls.
"""

from __future__ import annotations

import contextlib
import contextvars
import math
import operator
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from topi_ext.sizes import polynomial
from topi_ext.sizes.polynomial import Polynomial

OPERATIONS: dict[str, Callable[[int, int], int]] = {
    "FloorDiv": operator.floordiv,
    "Min": min,
    "Max": max,
}
# Schedules are chosen as if no symbolic dimension were under this, whatever the first call brings.
_TYPICAL = 128

Key = tuple[tuple[polynomial.Monomial, int], ...]


def key(a: Polynomial) -> Key:
    return tuple(sorted(a.items()))


@dataclass
class Atom:
    """An atom is a symbol, or one of `OPERATIONS` on two polynomials."""

    name: str
    operands: tuple[Polynomial, ...]
    example: int
    typical: int
    least: int | None
    equal: Polynomial | None = None
    """The atom has been assumed to equal this polynomial, which replaces it."""


class Facts:
    def __init__(self, may_guard: bool = True) -> None:
        self.may_guard = may_guard
        """This is false for a built operator, which can't be compiled again for other sizes."""
        self.opaque: dict[Any, Polynomial] = {}
        """This maps each TIR extent that is no polynomial to the symbol that stands for it."""
        self.atoms: list[Atom] = []
        self.guards: dict[tuple[str, Key], None] = {}
        """Each guard is `ge`, `eq` or `ne`, and the polynomial that is compared with zero."""
        self.learned = 0
        """This many atoms have been replaced."""
        self.is_settled = False
        """If true, no more atoms may be replaced, since tensors have been made with them."""
        self.variables: dict[Key, Any] = {}
        self.meanings: dict[Any, Polynomial] = {}
        """These two map each polynomial to the TIR variable that stands for it, and back."""
        self._derived: dict[tuple[str, Key, Key], int] = {}
        self._floors: dict[Key, int] = {}

    def symbol(self, name: str, example: int, least: int | None = 1) -> Polynomial:
        """Return a new symbolic dimension, which is at least `least` unless that is None."""
        self.atoms.append(Atom(name, (), example, max(example, _TYPICAL), least))
        return {(len(self.atoms) - 1,): 1}

    def value(self, a: Polynomial, which: str = "example") -> int:
        return sum(c * math.prod(getattr(self.atoms[i], which) for i in m) for m, c in a.items())

    def current(self, a: Polynomial) -> Polynomial:
        """Return `a` with the replacements that have been learned since it was made."""
        return polynomial.substitute(a, self._current) if self.learned else a

    def _current(self, number: int) -> Polynomial:
        atom = self.atoms[number]
        if atom.equal is not None:
            return self.current(atom.equal)
        operands = tuple(map(self.current, atom.operands))
        return {(number,): 1} if operands == atom.operands else self.apply(atom.name, *operands)

    def least(self, a: Polynomial) -> int | None:
        """Return a lower bound of `a`, if one can be shown."""
        found = []
        floors = {i: self.atoms[i].least for i in polynomial.variables(a)}
        if None not in floors.values():
            shifted = polynomial.substitute(a, lambda i: {(i,): 1, (): floors[i] or 0})
            if all(c > 0 for monomial, c in shifted.items() if monomial):
                found.append(shifted.get((), 0))
        if (floor := self._floors.get(key(_varying(a)))) is not None:
            found.append(floor + a.get((), 0))
        return max(found, default=None)

    def shows(self, a: Polynomial, least: int = 0) -> bool:
        bound = self.least(a)
        return bound is not None and bound >= least

    def apply(self, operation: str, a: Polynomial, b: Polynomial) -> Polynomial:
        if operation == "FloorDiv":
            return self._quotient(a, b)
        for low, high in ((a, b), (b, a)):
            if self.shows(polynomial.add(high, low, -1)):
                return low if operation == "Min" else high
        bounds = [x for x in map(self.least, (a, b)) if x is not None]
        a, b = sorted((a, b), key=key)
        if operation == "Max":
            return self._atom(operation, a, b, max(bounds, default=None))
        return self._atom(operation, a, b, min(bounds) if bounds[1:] else None)

    def _quotient(self, a: Polynomial, b: Polynomial) -> Polynomial:
        if not self.is_positive(b):
            if self.is_zero(b):
                raise ZeroDivisionError("a size is divided by zero")
            a, b = polynomial.add({}, a, -1), polynomial.add({}, b, -1)
        whole, rest = polynomial.divide(a, b)
        if b.keys() == {()}:
            carry: Polynomial = {(): rest.get((), 0) // b[()]}
            whole, rest = polynomial.add(whole, carry), polynomial.add(rest, carry, -b[()])
        for more in (0, -1):
            left = polynomial.add(rest, b, -more)
            if not left or (self.shows(left) and self.shows(polynomial.add(b, left, -1), 1)):
                return polynomial.add(whole, {(): more})
        common = math.gcd(*_varying(rest).values(), *b.values())
        rest, b = ({m: c // common for m, c in x.items() if c // common} for x in (rest, b))
        least = self.least(rest)
        if least is not None:
            least = least // b[()] if b.keys() == {()} else min(least, 0)
        return polynomial.add(whole, self._atom("FloorDiv", rest, b, least))

    def _atom(self, name: str, a: Polynomial, b: Polynomial, least: int | None) -> Polynomial:
        number = self._derived.setdefault((name, key(a), key(b)), len(self.atoms))
        if number == len(self.atoms):
            example = OPERATIONS[name](self.value(a), self.value(b))
            other = self.value(b, "typical") or int(name == "FloorDiv")
            typical = OPERATIONS[name](self.value(a, "typical"), other)
            self.atoms.append(Atom(name, (a, b), example, typical, least))
        equal = self.atoms[number].equal
        return {(number,): 1} if equal is None else self.current(equal)

    def is_positive(self, a: Polynomial) -> bool:
        holds = self.value(a) > 0
        claim = polynomial.add(a, {(): -1}) if holds else polynomial.add({}, a, -1)
        if not self.shows(claim):
            self.guards["ge", key(claim)] = None
            varying, floor = _varying(claim), -claim.get((), 0)
            self._floors[key(varying)] = floor
            (monomial, scale), *others = varying.items()
            if not others and len(monomial) == 1 and scale > 0:
                self.atoms[monomial[0]].least = -(-floor // scale)
        return holds

    def is_zero(self, a: Polynomial) -> bool:
        if not a or self.shows(a, 1) or self.shows(polynomial.add({}, a, -1), 1):
            return not a
        holds = self.value(a) == 0
        self.guards["eq" if holds else "ne", key(a)] = None
        if holds and not self.is_settled:
            self._learn(a)
        return holds

    def _learn(self, zero: Polynomial) -> None:
        """Solve for one atom, if that can be done, and prefer a solution with no subtraction."""
        for number in polynomial.variables(zero):
            while all(number in m for m in zero) and self.shows({(number,): 1}, 1):
                zero, _ = polynomial.divide(zero, {(number,): 1})
        solutions = []
        for number in polynomial.variables(zero):
            if scale := zero.get((number,)):
                solved, rest = polynomial.divide(
                    polynomial.add({(number,): scale}, zero, -1), {(): scale}
                )
                if not rest and number not in self.parts(solved):
                    is_sum = all(c > 0 for c in solved.values())
                    solutions.append((bool(self.atoms[number].operands), is_sum, number, solved))
        if solutions:
            *_, number, solved = max(solutions, key=lambda solution: solution[:3])
            self.atoms[number].equal = solved
            self.learned += 1

    def parts(self, a: Polynomial) -> set[int]:
        """Return the atoms of `a`, and those of their operands."""
        found, waiting = set[int](), polynomial.variables(a)
        while waiting:
            found.add(number := waiting.pop())
            waiting |= set().union(*map(polynomial.variables, self.atoms[number].operands)) - found
        return found

    def fix(self, a: Polynomial) -> int:
        """Assume that `a` has its example's value, and return that value."""
        value = self.value(a)
        self.is_zero(polynomial.add(self.current(a), {(): -value}))
        for number in () if self.is_settled else sorted(self.parts(self.current(a))):
            if not (atom := self.atoms[number]).operands:
                self.is_zero(self.current({(number,): 1, (): -atom.example}))
        return value


def _varying(a: Polynomial) -> Polynomial:
    return {monomial: coefficient for monomial, coefficient in a.items() if monomial}


_FACTS = contextvars.ContextVar("facts", default=Facts())  # noqa: B039  (it stays empty)
facts = _FACTS.get


@contextlib.contextmanager
def assuming(*, may_guard: bool = True) -> Iterator[Facts]:
    """Yield new facts. Symbolic dimensions mean something only inside this `with`."""
    token = _FACTS.set(Facts(may_guard))
    try:
        yield facts()
    finally:
        _FACTS.reset(token)
