"""A compilation's symbolic sizes are written as formulas, which a call evaluates with no TVM."""

from __future__ import annotations

import functools
from collections.abc import Sequence

from topi_ext import sizes
from topi_ext.sizes.facts import Key, facts, key
from topi_ext.sizes.polynomial import Polynomial
from tvmsched.runtime.plan.sizes import Size
from tvmsched.runtime.plan.sizing import Sizing


class Formulas:
    def __init__(self) -> None:
        self._names: dict[Key, str] = {}
        self._formulas: dict[str, Size] = {}
        self.table: dict[str, int] = {}

    def __call__(self, size: sizes.Extent) -> Size:
        """Return a fixed size as a number, and a symbolic one as the name of its formula."""
        return self._name(sizes.terms(size))

    def slot(self, size: sizes.Extent) -> int:
        """Return a size's position in the table that kernels read."""
        if not isinstance(name := self(size), str):
            self._formulas[name := str(name)] = size
        return self.table.setdefault(name, len(self.table))

    def sizing(self, pattern: Sequence[int | str]) -> Sizing:
        guards = [(how, self._name(dict(terms))) for how, terms in facts().guards]
        return Sizing(pattern, self._formulas, guards, list(self.table))

    def _name(self, terms: Polynomial) -> Size:
        if not any(terms):
            return terms.get((), 0)
        if (found := self._names.get(key(terms))) is None:
            products = [
                _folded("Mul", [*map(self._atom, monomial), *([] if monomial and c == 1 else [c])])
                for monomial, c in terms.items()
            ]
            found = self._names[key(terms)] = self._define(_folded("Add", products))
        return found

    def _atom(self, number: int) -> str:
        atom, name = facts().atoms[number], f"a{number}"
        if atom.operands and name not in self._formulas:
            self._formulas[name] = [atom.name, *map(self._name, atom.operands)]
        return name if atom.operands else atom.name

    def _define(self, formula: Size) -> str:
        if isinstance(formula, str):
            return formula
        self._formulas[name := f"n{len(self._formulas)}"] = formula
        return name


def _folded(operation: str, operands: Sequence[Size]) -> Size:
    return functools.reduce(lambda a, b: [operation, a, b], operands)
