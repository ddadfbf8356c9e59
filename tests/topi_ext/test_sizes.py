"""Arithmetic on symbolic sizes, against Python's on numbers."""

import operator
import random

import pytest

from topi_ext import sizes
from topi_ext.sizes.facts import assuming
from tvmsched.codegen.formulas import Formulas

OPERATIONS = [operator.add, operator.sub, operator.mul, operator.floordiv, operator.mod]
OPERATIONS += [sizes.minimum, sizes.maximum, operator.lt, operator.ge, operator.eq]


def _run(steps, *given):
    values = [*given, -3, 1, 2, 4, 7]
    for operation, a, b in steps:
        result = operation(values[a], values[b])
        values.append(int(result) if isinstance(result, bool) else result)
    return values


@pytest.mark.parametrize("seed", range(10))
def test_formulas_are_right_wherever_their_guards_hold(seed):
    rng, served = random.Random(seed), 0
    for _ in range(60):
        steps = [(rng.choice(OPERATIONS), *rng.sample(range(8 + i), 2)) for i in range(8)]
        first = [rng.randint(1, 6) for _ in range(3)]
        with assuming():
            try:
                symbolic = _run(steps, *map(sizes.symbol, "abc", first))
            except ZeroDivisionError:
                continue
            formulas = Formulas()
            names, sizing = list(map(formulas, symbolic)), formulas.sizing("abc")
        assert sizing.match(first) is not None
        for numbers in (first, *([rng.randint(1, 12) for _ in range(3)] for _ in range(30))):
            if (values := sizing.match(numbers)) is not None:
                assert list(map(values, names)) == _run(steps, *numbers)
                served += 1
    assert served > 300


def test_identities_need_no_guard():
    with assuming() as facts:
        a, b = sizes.symbol("a", 1), sizes.symbol("b", 1)
        assert 2 * a * a + a - 1 == (a + 1) * (2 * a - 1)
        assert (a + b) * a * 12 // (3 * a + 3 * b) == 4 * a
        assert (2 * a + 1) // 2 == a
        assert (a - 1) // 2 + 1 > 0
        assert not facts.guards
