"""`jit` runs a function on tensors that have no values, and compiles what it did as one model."""

from __future__ import annotations

import contextvars
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from tvmsched import api
from tvmsched.eager import kernels, tape, values
from tvmsched.eager.storage import Kind, kind_of
from tvmsched.eager.tensor import Tensor, as_tensor, filled
from tvmsched.errors import InputError
from tvmsched.frontends.ops.writer import Writer
from tvmsched.model import Model
from tvmsched.model.recent import Recent
from tvmsched.model.untraced import untraced
from tvmsched.partition.placement import Placement
from tvmsched.runtime.plan import HOST, Origin

_MOST_TRACES = 64


def _flattened(value: Any, tensors: list[Tensor]) -> Any:
    """Return a value's structure, and add the arrays in it to `tensors`."""
    if isinstance(value, Tensor | np.ndarray):
        tensors.append(as_tensor(value))
        return Tensor, None
    if type(value) in (list, tuple):
        return type(value), tuple(_flattened(x, tensors) for x in value)
    if type(value) is dict:
        return dict, tuple((name, _flattened(x, tensors)) for name, x in value.items())
    # 1, 1.0 and True are equal, and so are 0.0 and -0.0.
    return repr(value) if np.isscalar(value) else None, value


def _rebuilt(structure: Any, tensors: Iterator[Tensor]) -> Any:
    how, parts = structure
    if how is dict:
        return {name: _rebuilt(x, tensors) for name, x in parts}
    if how in (list, tuple):
        return how(_rebuilt(x, tensors) for x in parts)
    return next(tensors) if how is Tensor else parts


def _stand_in(kind: Kind) -> Tensor:
    return values.made(Tensor, None, kind_of(kind.shape, kind.dtype, kind.device, True))


def _operands(tensor: Tensor) -> Sequence[Tensor]:
    return tensor._data[1] if tensor._kind.is_traced and tensor._data else ()


class _Trace:
    """A trace is a function as a model. Tensors that it read from elsewhere are its constants."""

    def __init__(
        self,
        name: str,
        inputs: Sequence[Tensor],
        outputs: Sequence[Tensor],
        options: Mapping[str, Any],
    ) -> None:
        self._name, self._inputs, self._outputs, self._options = name, inputs, outputs, options
        order = tape.ordered(outputs, _operands)
        self._constants = [x for x in order if not x._kind.is_traced]
        self.model = self._compiled(order)
        kinds = [kind_of(x.shape, x.dtype, x._kind.device) for x in inputs]
        found = {x._kind.device for x in outputs}
        self._kernel = kernels.Kernel(self.model, kinds, found.pop() if len(found) == 1 else HOST)
        self._gradients: dict[object, _Trace] = {}

    def _compiled(self, order: Sequence[Tensor]) -> Model:
        g, nodes, pins = Writer(), list[Origin](), []
        written = {id(x): g.input("x", x.shape, x.dtype.name) for x in self._inputs}
        inputs = {x: x.shape for x in written.values()}
        for tensor in (x for x in order if id(x) not in written):
            if not tensor._kind.is_traced:
                written[id(tensor)] = g.constant(values.on_host(tensor))
                continue
            if tensor._data is None:
                raise InputError(f"{self._name} uses a tensor that was kept from another trace")
            primitive, operands = tensor._data[0], [written[id(x)] for x in _operands(tensor)]
            if primitive is not None:
                nodes.append(Origin(f"{primitive.name}_{len(nodes)}", primitive.name))
                g.name = nodes[-1].name
                pins += [(g.name, tensor._kind.device)] * (tensor._kind.device != HOST)
                operands += [g.constant(np.array(primitive.numbers))] if primitive.numbers else []
                operands = primitive.write(g, operands)
            written[id(tensor)] = operands[0]
        results = [written[id(x)] for x in self._outputs]
        return api.compile(g.source(self._name, inputs, results, nodes, pins), **self._options)

    def __call__(self, given: Sequence[Tensor]) -> list[Tensor]:
        if any(x._kind.is_traced for x in given):
            raise InputError(f"in a trace, call {self._name} there too before taking its gradient")
        operands, results = (*given, *self._constants), []
        for i, stored in enumerate(self._kernel.run([x._data for x in given])):
            result = values.made(Tensor, *stored, (functools.partial(self._backward, i), operands))
            results.append(values.moved(result, self._outputs[i]._kind.device))
        return results

    def _backward(
        self, output: int, head: Tensor, operands: Sequence[Tensor], positions: Sequence[int]
    ) -> list[Tensor]:
        """Return the gradients, from a trace that computes again what it needs of the function."""
        root = self._outputs[output]
        if (trace := self._gradients.get(key := (output, *positions))) is None:
            stand_in = _stand_in(root._kind)
            leaves = [(*self._inputs, *self._constants)[i] for i in positions]
            with tape.recording(True):
                found = tape.gradients(root, stand_in, leaves, only_traced=True)
            pairs = zip(found, leaves, strict=True)
            results = [filled(leaf, 0) if x is None else x for x, leaf in pairs]
            options = {k: v for k, v in self._options.items() if k not in ("memory", "pin")}
            name, inputs = f"the gradient of {self._name}", [stand_in, *self._inputs]
            trace = self._gradients[key] = _Trace(name, inputs, results, options)
        return trace([values.moved(head, root._kind.device), *operands[: len(self._inputs)]])


class Jitted:
    def __init__(self, function: Callable[..., Any], options: Mapping[str, Any]) -> None:
        functools.update_wrapper(self, function, updated=())
        self._function, self._options = function, options
        self._name = getattr(function, "__name__", "the function")
        self._traces = Recent[tuple[_Trace, Any]](_MOST_TRACES)
        self._latest: _Trace | None = None

    def __get__(self, instance: Any, _: Any = None) -> Any:
        return self if instance is None else functools.partial(self, instance)

    @property
    def placement(self) -> Placement:
        """Return the placement of the latest call."""
        if self._latest is None:
            raise InputError(f"{self._name} is placed when it is first called")
        return self._latest.model.placement

    @untraced
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        structure = _flattened((args, kwargs), given := list[Tensor]())
        if _is_tracing.get():
            args, kwargs = _rebuilt(structure, iter(given))
            return self._function(*args, **kwargs)
        try:
            hash(key := (structure, *(x._kind for x in given)))
        except TypeError as error:
            raise InputError(f"{self._name} takes arrays, and hashable values: {error}") from None
        found = self._traces.get(key, lambda: self._trace(structure, given))
        self._latest, shape_of_result = found
        return _rebuilt(shape_of_result, iter(found[0](given)))

    def _trace(self, structure: Any, given: Sequence[Tensor]) -> tuple[_Trace, Any]:
        inputs, outputs = [_stand_in(x._kind) for x in given], list[Tensor]()
        args, kwargs = _rebuilt(structure, iter(inputs))
        token = _is_tracing.set(True)
        try:
            with tape.recording(True):
                result = _flattened(self._function(*args, **kwargs), outputs)
        finally:
            _is_tracing.reset(token)
        if not outputs:
            raise InputError(f"{self._name} must return a tensor, or a tuple, list or dict of them")
        return _Trace(self._name, inputs, outputs, self._options), result


_is_tracing = contextvars.ContextVar("tracing", default=False)


def jit(function: Callable[..., Any] | None = None, /, **options: Any) -> Any:
    """Compile `function` once for each set of shapes. `options` are those of `ts.compile`."""
    api.check_options("jit", options)
    if function is None:
        return functools.partial(jit, **options)
    if not callable(function):
        raise InputError(f"jit takes a function of tensors, not {type(function).__name__}")
    return Jitted(function, options)
