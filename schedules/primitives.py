"""These functions find the primitives in a kernel, for the schedules that are written for them."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any

from tvm import te

from schedules.inline import Memory
from schedules.loops import Phase
from schedules.nest import Nest
from schedules.packed import Product
from schedules.program import Argument, Program, Scheduled, allocate, stored_operands
from topi_ext import cached, expr, primitives, tensors
from topi_ext.packed import WeightType

Schedule = Callable[[dict[str, Memory], Memory, dict[str, Any]], list[Phase]]
"""This is given a primitive's operands, its result and its parameters."""


def whole(
    arguments: Sequence[Argument], outputs: Sequence[te.Tensor], schedules: dict[str, Schedule]
) -> Scheduled | None:
    """Schedule a kernel that is just one of these primitives, on row-major arguments."""
    found = primitives.match(outputs[0])
    if not found or found.name not in schedules or outputs[1:]:
        return None
    inputs = {
        tensors.key(each.tensor): allocate(f"in{i}", each.tensor, each.order)
        for i, each in enumerate(arguments)
    }
    if not (operands := stored_operands(found, inputs)):
        return None
    out = allocate("out", outputs[0])
    phases = schedules[found.name](operands, out, found.parameters)
    work = cached.operations(outputs[0], found) if found.name == cached.ATTENTION else 0
    return Scheduled(list(inputs.values()), [out], phases, work)


def around_products(
    program: Program,
    others: Callable[[Program], Iterable[Phase]],
    exact: Callable[[Nest], Nest],
    product: Callable[[Product], Iterable[Phase]],
) -> Iterator[Phase]:
    """Yield a program's phases. `exact` rewrites the arithmetic of a product's epilogue."""
    done = 0
    for is_product, run in itertools.groupby(program.nests, lambda x: x.buffer in program.products):
        nests = list(run)
        done += len(nests)
        for nest in nests if is_product else ():
            parameters, operands = program.products[nest.buffer]
            yield from product(Product(exact(nest), WeightType(**parameters), operands))
        if not is_product:
            later = expr.loads(*(x for nest in program.nests[done:] for x in nest.expressions))
            read = program.read_later.union(access.source for access in later)
            yield from others(replace(program, nests=nests, read_later=read))
