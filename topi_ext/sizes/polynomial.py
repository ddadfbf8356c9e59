"""A polynomial is a dictionary of integer coefficients. A variable is named by its number."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Mapping

Monomial = tuple[int, ...]
Polynomial = Mapping[Monomial, int]


def add(a: Polynomial, b: Polynomial, scale: int = 1) -> Polynomial:
    total = dict(a)
    for monomial, coefficient in b.items():
        total[monomial] = total.get(monomial, 0) + scale * coefficient
    return {monomial: coefficient for monomial, coefficient in total.items() if coefficient}


def multiply(a: Polynomial, b: Polynomial) -> Polynomial:
    total: Polynomial = {}
    for left, scale in a.items():
        total = add(total, {tuple(sorted(left + right)): c for right, c in b.items()}, scale)
    return total


def _rank(monomial: Monomial) -> tuple[int, Monomial]:
    return len(monomial), monomial[::-1]


def divide(a: Polynomial, b: Polynomial) -> tuple[Polynomial, Polynomial]:
    """Return `quotient` and `rest` with `a = quotient * b + rest`, by long division.

    The quotient takes each term that the highest term of `b` goes into.
    """
    highest = max(b, key=_rank)
    quotient: dict[Monomial, int] = {}
    rest: dict[Monomial, int] = {}
    while a:
        monomial = max(a, key=_rank)
        if Counter(highest) - Counter(monomial) or a[monomial] % b[highest]:
            rest[monomial] = a[monomial]
            a = add(a, {monomial: a[monomial]}, -1)
        else:
            factor = tuple(sorted((Counter(monomial) - Counter(highest)).elements()))
            quotient[factor] = a[monomial] // b[highest]
            a = add(a, multiply({factor: quotient[factor]}, b), -1)
    return quotient, rest


def substitute(a: Polynomial, value: Callable[[int], Polynomial]) -> Polynomial:
    total: Polynomial = {}
    for monomial, coefficient in a.items():
        term: Polynomial = {(): coefficient}
        for variable in monomial:
            term = multiply(term, value(variable))
        total = add(total, term)
    return total


def variables(a: Polynomial) -> set[int]:
    return {variable for monomial in a for variable in monomial}
