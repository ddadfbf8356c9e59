"""This module finds the type of a late call, by running its definition on examples.

Each unknown size becomes a symbol, with an example that the operator accepts. A size that comes out
differently for small and large examples is `Any()`. Types only inform the user and shape the
weights that have none: the code is compiled from the shapes of real calls.
"""

from __future__ import annotations

import functools
import itertools
import math
import operator
import re
from collections import deque
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from tvm import tirx

from topi_ext import sizes
from topi_ext.sizes.facts import assuming, facts
from tvmsched.errors import Error, ModelError
from tvmsched.frontends.ops.late import Computed, frozen
from tvmsched.frontends.ops.table import OPERATORS, Shortened, Tensor, Writer, flattened
from tvmsched.frontends.relay import types
from tvmsched.frontends.relay.types import TensorType, TupleType

# This example has many divisors, and the large one is a multiple that keeps tensors in bounds.
_SMALL, _MOST_TIMES, _MOST_BITS = 48, 128, 34
_MOST_TRIES = 400
_REFUSALS = Error, ArithmeticError, LookupError, TypeError, ValueError
_FORMULAS: dict[str, Callable[[Any, Any], Any]] = {
    "Add": operator.add,
    "Sub": operator.sub,
    "Mul": operator.mul,
    "Div": operator.floordiv,
    "FloorDiv": operator.floordiv,
    "FloorMod": operator.mod,
    "Min": sizes.minimum,
    "Max": sizes.maximum,
}
_ATOMS = {"FloorDiv": tirx.floordiv, "Min": tirx.min, "Max": tirx.max}


class _Trial:
    """This is one run of a definition. `examples` has the values of its first symbols."""

    def __init__(self, name: str, examples: Sequence[int | None], usual: int) -> None:
        self._g, self._examples, self._usual = Writer(scope="trial"), examples, usual
        self._g.name = name
        self.symbols: dict[object, Any] = {}
        self._variables: dict[int, tirx.Var] = {}
        self.tensors: dict[Tensor, Tensor] = {}

    def _size(self, size: Any, place: object) -> Any:
        if isinstance(size, int | tirx.IntImm):
            return int(size)
        if type(size).__name__ in _FORMULAS:
            parts = (self._size(x, (place, i)) for i, x in enumerate((size.a, size.b)))
            return _FORMULAS[type(size).__name__](*parts)
        if (key := size if isinstance(size, tirx.Var) else place) not in self.symbols:
            given = self._examples[len(self.symbols) :][:1]
            if isinstance(size, tirx.Var):
                self._variables[len(facts().atoms)] = size
            self.symbols[key] = sizes.symbol("size", next(iter(given), None) or self._usual)
        return self.symbols[key]

    def given(self, value: Any, computed: Mapping[Computed, Any]) -> Any:
        """Return an operand or an attribute as the definition takes it."""
        if isinstance(value, list | tuple):
            return type(value)(self.given(x, computed) for x in value)
        if isinstance(value, Tensor) and value not in self.tensors:
            self.tensors[value] = Tensor(self._g.fresh(value.name), value.dtype, None)
            if value.known_shape is not None:
                shape = [self._size(x, (value, i)) for i, x in enumerate(value.shape)]
                self._g.declare(self.tensors[value], shape, value.dtype)
        if isinstance(value, Tensor | Computed):
            return self.tensors[value] if isinstance(value, Tensor) else computed[value]
        return self._size(value, id(value)) if types.is_formula(value) else value

    def run(self, name: str, operands: Any, attributes: Mapping[str, Any]) -> Any:
        return OPERATORS[name](self._g, *operands, **attributes)

    def repairs(self) -> Iterator[list[int | None]]:
        """Yield examples that differ in one symbol, and pass the last equality that failed."""
        known = facts()
        failed = [dict(terms) for kind, terms in known.guards if kind == "ne"][-1:]
        symbols = [min(x.terms)[0] for x in self.symbols.values()]
        for zero, atom in itertools.product(failed, symbols[::-1]):
            rest = known.value({m: c for m, c in zero.items() if atom not in m})
            slope = (known.value(zero) - rest) // known.atoms[atom].example
            if slope and rest % slope == 0 and -rest // slope > 0:
                same = known.current({(atom,): 1})
                examples = [*self._examples, *[None] * len(symbols)][: len(symbols)]
                for place, other in enumerate(symbols):
                    if other == atom or (any(same) and known.current({(other,): 1}) == same):
                        examples[place] = -rest // slope
                yield examples

    def _formula(self, terms: Any) -> Any:
        """Return a polynomial in the user's variables, or raise KeyError if it has another."""

        def atom(number: int) -> Any:
            found = facts().atoms[number]
            if found.operands:
                return _ATOMS[found.name](*map(self._formula, found.operands))
            return self._variables[number]

        products = (math.prod(map(atom, monomial)) * scale for monomial, scale in terms.items())
        return functools.reduce(operator.add, products, 0)

    def type_of(self, value: Any, mentioned: Collection[int]) -> Any:
        """Return a value's type, leaving open the sizes that may be only these examples'."""
        fixed = set(filter(sizes.is_fixed, map(sizes.current, self.symbols.values())))
        is_accidental = not fixed <= {1, *mentioned}

        def shown(size: Any) -> Any:
            size = sizes.current(size)
            if self.symbols and sizes.is_fixed(size) and (is_accidental or size == 0):
                return types.Any()
            try:
                return self._formula(sizes.terms(size))
            except KeyError:
                return types.Any()

        if isinstance(value, list):
            return TupleType(self.type_of(x, mentioned) for x in value)
        if isinstance(value, Shortened):
            return TensorType(
                [types.Any(), *map(shown, value.padded.shape[1:])], value.padded.dtype
            )
        return TensorType(list(map(shown, value.shape)), value.dtype)


def _numbers(value: Any) -> Iterator[int]:
    """Yield the sizes that a call mentions, which an unknown one may have to equal."""
    if isinstance(value, Tensor):
        yield from (x for x in value.known_shape or () if isinstance(x, int))
    elif isinstance(value, list | tuple):
        yield from (x for each in value for x in _numbers(each))
        if all(isinstance(x, int) for x in value):
            yield abs(math.prod(value))
    elif isinstance(value, str):
        yield from map(int, re.findall(r"(\d+)[a-z]", value))
    elif isinstance(value, int):
        yield from (value, value * value)


def _examples(count: int, numbers: Sequence[int]) -> Iterator[Sequence[int | None]]:
    """Yield values for `count` symbols, where None is the usual one. The likelier come first."""
    for changed in range(count + 1):
        for values in itertools.product(numbers, repeat=changed):
            for places in itertools.combinations(range(count), changed):
                chosen = dict(zip(places, values, strict=True))
                yield list(map(chosen.get, range(count)))
        if changed == 1:
            yield from ([x] * count for x in numbers)


def _values(attribute: Computed, operands: Sequence[Any]) -> list[Any]:
    """Return values that a computed attribute might have, of which an operator will take some."""
    tensor, first = attribute.tensor, next(iter(flattened(list(operands))), None)
    if not types.is_fixed(tensor.shape):
        raise ModelError(f"an attribute must have a fixed shape, not {tensor.shape}")
    ones = np.ones(tensor.shape, "float64" if "float" in tensor.dtype else "int64")
    found = [ones, ones - 1, ones * _SMALL]
    if tensor.rank == 1 and ones.size and first:
        own = [x if isinstance(x, int) else _SMALL for x in first.shape]
        found += [np.r_[-1, ones[1:]], np.r_[ones, own][-ones.size :].astype(ones.dtype)]
    return [frozen(x.tolist()) for x in found]


def _merged(a: Any, b: Any, is_open: bool) -> Any:
    if isinstance(a, TupleType):
        return TupleType(_merged(*pair, is_open) for pair in zip(a.fields, b.fields, strict=True))
    pairs = zip(a.shape, b.shape if len(a.shape) == len(b.shape) else a.shape, strict=True)
    same = (
        x if not is_open and TensorType([x]) == TensorType([y]) else types.Any() for x, y in pairs
    )
    return TensorType(list(same), a.dtype)


def result_type(g: Writer, name: str, operands: list[Any], attributes: Mapping[str, Any]) -> Any:
    """Return a call's type, having declared in `g` the weights whose shapes it implies."""
    unknown = [x for x in attributes.values() if isinstance(x, Computed)]
    mentioned = {x for x in _numbers([operands, list(attributes.values())]) if x > 1}
    count, repairs = 0, deque[tuple[Any, Any]]()

    def attempt(examples: Any, values: Any, usual: int) -> tuple[Any, dict[Tensor, Any]]:
        nonlocal count
        with assuming():
            trial, computed = (
                _Trial(g.name, examples, usual),
                dict(zip(unknown, values, strict=True)),
            )
            given = trial.given(operands, computed)
            named = {key: trial.given(x, computed) for key, x in attributes.items()}
            count = len(trial.symbols)
            try:
                made = trial.run(name, given, named)
            except _REFUSALS:
                repairs.extend((x, values) for x in trial.repairs())
                raise
            weights = (
                x for x, own in trial.tensors.items() if x.known_shape is None and own.known_shape
            )
            return trial.type_of(made, mentioned), {
                x: trial.type_of(trial.tensors[x], mentioned) for x in weights
            }

    def guesses() -> Iterator[tuple[Any, Any]]:
        values = list(itertools.product(*(_values(x, operands) for x in unknown)))
        yield from (((), each) for each in values)
        for examples in _examples(count, [*sorted(mentioned), *sorted({2, 3} - mentioned), 1]):
            yield from ((examples, each) for each in values if any(examples))

    def choices() -> Iterator[tuple[Any, Any]]:
        seen = set()
        for guess in guesses():
            repairs.append(guess)
            while repairs:
                if repr(choice := repairs.popleft()) not in seen:
                    seen.add(repr(choice))
                    yield choice

    failures: list[Exception] = []
    for choice in itertools.islice(choices(), _MOST_TRIES):
        try:
            found, weights = attempt(*choice, _SMALL)
        except _REFUSALS as error:
            failures.append(error)
            continue
        times = min(int(2 ** (_MOST_BITS / max(count, 1))) // _SMALL, _MOST_TIMES)
        try:
            other, _ = attempt(*choice, _SMALL * max(times, 2))
        except _REFUSALS:
            other = found
        for weight, kind in weights.items():
            weight.is_late = not types.is_fixed(kind.shape)
            g.declare(weight, kind.shape, kind.dtype)
        return _merged(found, other, bool(unknown))
    if count and isinstance(failures[0], Error):
        raise ModelError(f"{failures[0]} ({_SMALL} stands for a size that is not known)")
    raise failures[0]
