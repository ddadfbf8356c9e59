"""An Operator is a def as a function of arrays."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from tvmsched import api
from tvmsched.errors import InputError
from tvmsched.frontends.tc import lowering
from tvmsched.frontends.tc.program import Program
from tvmsched.frontends.tc.syntax import Definition
from tvmsched.model import Model, arguments, autograd, foreign
from tvmsched.model.recent import Recent
from tvmsched.model.untraced import untraced
from tvmsched.runtime import devices
from tvmsched.runtime.devices import arrays
from tvmsched.runtime.devices.arrays import Tensor
from tvmsched.runtime.formats.tuning import Settings
from tvmsched.runtime.plan import HOST
from tvmsched.tc.options import Factory, budget, settings
from tvmsched.tune import Result, models, session

_MOST_MODELS = 64


class Operator:
    """An operator compiles once for each new set of sizes. Get one from `tc.define`."""

    def __init__(
        self,
        definition: Definition,
        options: Any,
        device: Any,
        is_training: bool = False,
        backward: Operator | None = None,
    ) -> None:
        self._definition, self._is_training, self._backward = definition, is_training, backward
        self._device = None if device is None else str(devices.device(device))
        self._settings, self._factory = settings(options), options
        self._steering = lowering.steering(definition)
        self._specs = Program(definition.source, str(definition.name), {}).source().inputs
        self._models = Recent[Model](_MOST_MODELS)
        self._tuned: set[object] = set()

    def __repr__(self) -> str:
        inputs, outputs = (
            ", ".join(x.name for x in each) for each in (self._specs, self._definition.outputs)
        )
        return f"<tvmsched.tc.Operator {self._definition.name}({inputs}) -> ({outputs})>"

    @untraced
    def __call__(
        self,
        *inputs: Any,
        outputs: Any = None,
        options: Any = None,
        device: Any = None,
        cache: Any = None,
        reorder_function: Callable[[Any], Any] | None = None,
    ) -> Any:
        """Return one array of the inputs' kind, or a tuple of several. `cache` is a tuning log."""
        chosen = settings(options)
        if cache:
            chosen = session.winning(session.log_path(cache)) | chosen
        if not (self._is_training and autograd.is_recorded(inputs)):
            return self._forward(chosen, device, outputs, *inputs)
        if outputs is not None:
            raise InputError("outputs= can't be given where gradients are recorded")
        derived: autograd.Backward = functools.partial(self._derived, chosen, device)
        if self._backward:
            gradient = functools.partial(
                self._backward._forward, self._settings | chosen, device, None
            )
            derived = autograd.by_hand(gradient, reorder_function)
        forward = functools.partial(self._forward, chosen, device, None)
        return autograd.record(forward, derived, inputs, fills=self._backward is not None)

    def gradient(self, *values: Any, device: Any = None) -> tuple[Any, ...]:
        """Return the derived gradient by each input, given the inputs and then the outputs'.

        None stands for an output that has none, and for an input that is not of floats.
        """
        count = len(self._specs)
        if len(values) != count + len(self._definition.outputs):
            raise InputError(f"gradient takes the inputs of {self!r}, and one more for each output")
        return tuple(self._derived({}, device, values[:count], values[count:], [True] * count))

    def autotune(
        self,
        *inputs: Any,
        cache: Any = None,
        seconds: float = 60,
        trials: int | None = None,
        device: Any = None,
        search: str = "xgboost",
        options: Any = None,
        **others: Any,
    ) -> Result:
        """Tune for these arrays or shapes, its gradient too if it trains, and use what is found."""
        limit, where = budget(seconds, trials, others), device or self._where(None, inputs)
        given = self._bound(models.inputs_for(self._specs, list(map(foreign.to_numpy, inputs))))
        calls = [(self._model(given, {}, HOST), given)]
        if self._is_training and limit.trials != 0:
            heads = [np.ones_like(x) for x in calls[0][0](*given)]
            if self._backward:
                more = self._backward._bound([*given, *heads][: len(self._backward._specs)])
                calls.append((self._backward._model(more, {}, HOST), more))
            elif found := self._gradient_call({}, HOST, given, heads, [True] * len(given)):
                calls.append(found[:2])
        result = models.run(calls, where, limit, cache, search)
        self._settings = self._settings | settings(options) | result.settings
        return result

    def _where(self, device: Any, inputs: Sequence[Any]) -> str:
        if device is None:
            return self._device or foreign.device_of(foreign.leader(inputs))
        return str(devices.device(device))

    def _bound(self, inputs: Sequence[Any]) -> list[Tensor]:
        if len(inputs) != len(self._specs):
            raise InputError(f"{self!r} takes {len(self._specs)} inputs, not {len(inputs)}")
        return arguments.bind(self._specs, list(map(foreign.shared, inputs)), {})

    def _model(self, given: Sequence[Tensor], chosen: Settings, device: str, *more: Any) -> Model:
        named = zip(self._specs, given, strict=False)
        steers = {
            x.name: int(foreign.to_numpy(value))
            for x, value in named
            if x.name in self._steering and not value.shape
        }
        chosen = self._settings | chosen

        def make() -> Model:
            program = Program(self._definition.source, str(self._definition.name), steers, *more)
            return api.on_one_device(program.source(), device, tuning=chosen)

        return self._models.get(repr((steers, chosen, device, more)), make)

    def _forward(self, chosen: Settings, device: Any, outputs: Any, *inputs: Any) -> Any:
        given, where = self._bound(inputs), self._where(device, inputs)
        if isinstance(self._factory, Factory):
            if (key := (where, *(x.shape for x in given))) not in self._tuned:
                self.autotune(*given, device=where, **self._factory.arguments)
            self._tuned.add(key)
        model = self._model(given, chosen, where)
        if outputs is None:
            results = foreign.run(model, given, foreign.leader(inputs))
        else:
            results = foreign.run_into(model, given, outputs)
        return tuple(results) if results[1:] else results[0]

    def _gradient_call(
        self,
        chosen: Settings,
        device: str,
        given: Sequence[Tensor],
        heads: Sequence[Any],
        needs: Sequence[bool],
    ) -> tuple[Model, list[Tensor], list[int]] | None:
        known = {
            i: arrays.as_tensor(foreign.shared(x)) for i, x in enumerate(heads) if x is not None
        }
        known = {i: x for i, x in known.items() if np.dtype(x.dtype).kind == "f"}
        wanted = [i for i, x in enumerate(given) if needs[i] and np.dtype(x.dtype).kind == "f"]
        if not wanted:
            return None
        types = [(i, arrays.dtype_of(x)) for i, x in known.items()]
        return self._model(given, chosen, device, types, wanted), [*given, *known.values()], wanted

    def _derived(
        self,
        chosen: Settings,
        device: Any,
        inputs: Sequence[Any],
        heads: Sequence[Any],
        needs: Sequence[bool],
    ) -> list[Any]:
        where, found = self._where(device, inputs), {}
        if call := self._gradient_call(chosen, where, self._bound(inputs), heads, needs):
            model, given, wanted = call
            found = dict(
                zip(wanted, foreign.run(model, given, foreign.leader(inputs)), strict=True)
            )
        return [found.get(i) for i in range(len(inputs))]
