"""One operator as a compiled model, ready to run on tensors where they are."""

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
from tvmsched.model.specialiser import CallSignature
from tvmsched.runtime.execution import resident
from tvmsched.runtime.host import memory
from tvmsched.runtime.plan import FaultError, Origin, is_cpu

Stored = tuple[Any, Kind]
_MOST_MODELS, MOST_KERNELS = 512, 2048


class Primitive(NamedTuple):
    name: str
    definition: Callable[..., Any]
    """From a Writer, the list of operands and the attributes to a result, or a list of them."""
    attributes: tuple[Any, ...] = ()
    numbers: tuple[int, ...] = ()
    """They follow the operands as one more, so that other values need no other code."""
    is_general: bool = True
    """Whether the definition is the same for all sizes."""

    def write(self, g: Writer, operands: Sequence[table.Tensor]) -> list[table.Tensor]:
        return table.flattened(self.definition(g, operands, *self.attributes))

    def gradient(self, position: int, heads: int = 1) -> Primitive:
        """It takes the results' gradients, and then the operands."""
        own = self._replace(numbers=()), position, heads
        return self._replace(name=f"gradient of {self.name}", definition=_gradient, attributes=own)


def _gradient(
    g: Writer, given: Sequence[table.Tensor], forward: Primitive, position: int, heads: int
) -> table.Tensor:
    return table.gradient(g, forward.write, given[heads:], given[:heads], position)


def written(
    primitive: Primitive, kinds: Sequence[Kind]
) -> tuple[Writer, list[table.Tensor], list[table.Tensor]]:
    """With its inputs and its results."""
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
        return api.on_one_device(g.source(g.name, sizes, results, [Origin(g.name, g.name)]), device)

    return _models.get(key, make)


class Kernel:
    """A model on operands of certain kinds. Its results are on `device`."""

    def __init__(
        self, model: Model, kinds: Sequence[Kind], device: str, numbers: tuple[int, ...] = ()
    ) -> None:
        self._specialiser, self._device = model._specialiser, device
        self._more = [storage.upload(np.array(numbers, np.int64), device)] if numbers else []
        self._kinds = kinds = [*kinds, *(kind for _, kind in self._more)]
        self._case = case = CallSignature(tuple(kind.shape for kind in kinds), elements=numbers)
        self._resident: resident.Resident | None = None
        self.quick: tuple[Callable[[Sequence[int]], None], Kind, tuple[int, ...]] | None = None
        """For a small one on a CPU: what runs it, its only result, and the addresses after that."""
        if not is_cpu(device) and all(kind.device == device for kind in kinds):
            self._resident = self._stay(model)
        if self._resident is None:
            self._ready = ready = self._specialiser.specialise(case)
            plan = ready.executor.plan
            is_plain = ready.is_small and not (plan.continuation or numbers or plan.results[1:])
            if is_plain and all(map(is_cpu, (device, *(kind.device for kind in kinds)))):
                tables = tuple(map(memory.address, ready.tables))
                self.quick = ready.executor.run_alone, kind_of(*ready.results[0], device), tables

    def _stay(self, model: Model) -> resident.Resident | None:
        """If anything is amiss, the usual path through the host falls back and says why."""
        own, device = self._specialiser, self._device
        try:
            plan, values = own.plan(self._case, [])
            if not (plan.steps and resident.can_stay(plan, device)):
                return None
            weights, machine = model._source.weights, own.constraints.machine
            return resident.Resident(plan, values, device, weights, machine, own.holdings[device])
        except FaultError:
            return None

    def run(self, operands: Sequence[Any]) -> list[Stored]:
        operands = [*operands, *(data for data, _ in self._more)]
        if self._resident:
            try:
                return self._run_resident(self._resident, operands)
            except FaultError:
                self._resident = None
        arrays = list(map(storage.download, operands, self._kinds))
        results, _ = self._specialiser.run(self._case, arrays)
        return [storage.upload(result, self._device) for result in results]

    def _run_resident(self, there: resident.Resident, operands: Sequence[Any]) -> list[Stored]:
        kinds = [kind_of(tuple(x.shape), x.dtype, self._device) for x in there.plan.results]
        results = [(there.allocate(kind.size * kind.dtype.itemsize), kind) for kind in kinds]
        there.run([*operands, *(data for data, _ in results)])
        count = len(results) - len(there.plan.checks)
        for check, result in zip(there.plan.checks, results[count:], strict=True):
            check.verify(int(storage.download(*result)))
        return results[:count]


@functools.lru_cache(MOST_KERNELS)
def kernel(primitive: Primitive, device: str, *kinds: Kind) -> Kernel:
    try:
        return Kernel(_model(primitive, kinds, device), kinds, device, primitive.numbers)
    except NodeError as error:
        raise _misfit(primitive, kinds, error) from None


@functools.lru_cache(MOST_KERNELS)
def traced_kinds(primitive: Primitive, device: str, *kinds: Kind) -> list[Kind]:
    return [kind_of(x.shape, x.dtype, device, True) for x in written(primitive, kinds)[2]]
