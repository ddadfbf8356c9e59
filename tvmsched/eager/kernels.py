"""This module compiles one operator as a model, ready to run on tensors where they are."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from tvmsched import api
from tvmsched.eager import storage
from tvmsched.eager.storage import Kind, kind_of
from tvmsched.errors import InputError, NodeError
from tvmsched.frontends.ops import table
from tvmsched.frontends.ops.writer import Writer
from tvmsched.model import Model
from tvmsched.model.recent import Recent
from tvmsched.runtime.host import memory
from tvmsched.runtime.plan import Origin, Result, is_cpu
from tvmsched.runtime.plan.signature import CallSignature

Stored = tuple[Any, Kind]
_MOST_MODELS, MOST_KERNELS = 512, 2048


class Primitive(NamedTuple):
    name: str
    definition: Callable[..., Any]
    """This takes a Writer, the list of operands and the attributes, and returns the results."""
    attributes: tuple[Any, ...] = ()
    numbers: tuple[int, ...] = ()
    """These follow the operands as one more, so that other values need no other code."""
    is_general: bool = True
    """If so, the definition is the same for all sizes."""
    threads: int | None = None

    def write(self, g: Writer, operands: Sequence[table.Tensor]) -> list[table.Tensor]:
        return table.flattened(self.definition(g, operands, *self.attributes))

    def gradient(self, position: int, heads: int = 1) -> Primitive:
        """Return the gradient's primitive, which takes the results' gradients, then operands."""
        own = self._replace(numbers=()), position, heads
        return self._replace(name=f"gradient of {self.name}", definition=_gradient, attributes=own)


def _gradient(
    g: Writer, given: Sequence[table.Tensor], forward: Primitive, position: int, heads: int
) -> table.Tensor:
    return table.gradient(g, forward.write, given[heads:], given[:heads], position)


def written(
    primitive: Primitive, kinds: Sequence[Kind]
) -> tuple[Writer, list[table.Tensor], list[table.Tensor]]:
    """Write a primitive, and return the writer with its inputs and its results."""
    g = Writer()
    g.name = primitive.name
    inputs = [g.input("x", kind.shape, kind.dtype.name) for kind in kinds]
    if primitive.numbers:
        numbers = np.array(primitive.numbers, np.int64)
        inputs.append(g.input("numbers", numbers.shape, "int64", numbers))
    try:
        return g, inputs, primitive.write(g, inputs)
    except NodeError as error:
        raise _misfit(primitive, kinds, error) from None


def _misfit(primitive: Primitive, kinds: Sequence[Kind], error: Exception) -> InputError:
    return InputError(f"{primitive.name} can't take {', '.join(map(str, kinds))}: {error}")


_models = Recent[Model](_MOST_MODELS)


def _model(primitive: Primitive, kinds: Sequence[Kind], device: str) -> Model:
    shapes = [(None,) * len(x.shape) if primitive.is_general else x.shape for x in kinds]
    dtypes = [kind.dtype for kind in kinds]
    key = primitive._replace(numbers=()), len(primitive.numbers), device, *shapes, *dtypes

    def make() -> Model:
        g, inputs, results = written(primitive, kinds)
        sizes = dict(zip(inputs, [*shapes, (None,)], strict=False))
        source = g.source(g.name, sizes, results, [Origin(g.name, g.name)])
        return api.on_one_device(source, device, primitive.threads)

    return _models.get(key, make)


class Kernel:
    """A kernel is a model for operands of certain kinds. Its results are on `device`."""

    def __init__(
        self, model: Model, kinds: Sequence[Kind], device: str, numbers: tuple[int, ...] = ()
    ) -> None:
        self._specialiser, self._device = model._specialiser, device
        self._more = [storage.copied(np.array(numbers, np.int64), device)[0]] if numbers else []
        shapes = (*(kind.shape for kind in kinds), *(each.shape for each in self._more))
        self._call = CallSignature(shapes, elements=numbers)
        ready = self._specialiser.specialise(self._call)
        self.quick: tuple[Callable[[Sequence[int]], None], Kind, int] | None = None
        """A small kernel on a CPU has here its runner, its one result and its table's address."""
        plan = ready.executor.plan
        is_plain = ready.is_small and not (plan.continuation or numbers or plan.results[1:])
        if is_plain and all(map(is_cpu, (device, *(kind.device for kind in kinds)))):
            kind = kind_of(tuple(ready.results[0].shape), ready.results[0].dtype, device)
            self.quick = ready.run_inline, kind, memory.address(ready.table)

    def _allocate(self, result: Result, is_whole: bool) -> Any:
        return storage.allocate(result.shape, result.dtype, self._device)

    def run(self, operands: Sequence[Any]) -> list[Stored]:
        results, _ = self._specialiser.run(self._call, [*operands, *self._more], self._allocate)
        return [storage.stored(result, self._device) for result in results]


@functools.lru_cache(MOST_KERNELS)
def kernel(primitive: Primitive, device: str, *kinds: Kind) -> Kernel:
    try:
        return Kernel(_model(primitive, kinds, device), kinds, device, primitive.numbers)
    except NodeError as error:
        raise _misfit(primitive, kinds, error) from None


@functools.lru_cache(MOST_KERNELS)
def traced_kinds(primitive: Primitive, device: str, *kinds: Kind) -> list[Kind]:
    return [kind_of(x.shape, x.dtype, device, True) for x in written(primitive, kinds)[2]]
