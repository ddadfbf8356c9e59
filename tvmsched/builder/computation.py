"""This module prints a finished computation, makes a Source of it, and calls it."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from tvmsched import api
from tvmsched.builder import shapes
from tvmsched.builder.semantics import DEFINITIONS
from tvmsched.builder.shapes import Shape
from tvmsched.errors import InputError
from tvmsched.frontends.ops import table
from tvmsched.frontends.ops.writer import Writer
from tvmsched.model import Model, autograd, foreign
from tvmsched.model.untraced import untraced
from tvmsched.runtime import devices
from tvmsched.runtime.formats.saved import Source
from tvmsched.runtime.plan import Origin


@dataclass(frozen=True, eq=False, repr=False)
class Instruction:
    opcode: str
    number: int
    shape: Shape
    operands: Sequence[Instruction]
    attributes: Mapping[str, Any]

    @property
    def name(self) -> str:
        return f"{self.opcode}.{self.number}"

    def __str__(self) -> str:
        parts = [*(x.name for x in self.operands), *self.listed(self.attributes)]
        return f"{self.name} = {self.shape} {self.opcode}({', '.join(parts)})"

    @staticmethod
    def listed(attributes: Mapping[str, Any]) -> Iterator[str]:
        for key, value in attributes.items():
            if isinstance(value, np.ndarray):
                yield " ".join(np.array2string(value, threshold=12, separator=", ").split())
            elif value is not None:
                yield f"{key}={getattr(value, 'name', value)}"


def stand_in(g: Writer, shape: Shape, name: str = "x") -> Any:
    inputs = (g.input(name, x.sizes, shapes.numpy_name(x.dtype)) for x in shapes.leaves(shape))
    return shapes.nested(shape, inputs, list)


class Computation:
    """A Computation is a finished function of arrays. Call it, or give it to `ts.compile`.

    Get one from `Op.build` or `create_computation`.
    """

    def __init__(self, name: str, parameters: Sequence[Instruction], root: Instruction) -> None:
        self.name, self.result = name, root.shape
        self.parameters = tuple(x.shape for x in parameters)
        needed, waiting = {*parameters, root}, [root]
        while waiting:
            fresh = set(waiting.pop().operands) - needed
            needed |= fresh
            waiting += fresh
        self._instructions, self._root = sorted(needed, key=lambda x: x.number), root
        is_simple = len(parameters) == 2 and set(root.operands) == set(parameters)
        self._only_opcode = root.opcode if is_simple else ""
        self._models: dict[object, Model] = {}

    def __repr__(self) -> str:
        return "\n\n".join(x._text() for x in self._with_callees())

    def _with_callees(self) -> dict[Computation, None]:
        callees = (
            x.attributes["to_apply"] for x in self._instructions if "to_apply" in x.attributes
        )
        return dict.fromkeys([*(x for each in callees for x in each._with_callees()), self])

    def _text(self) -> str:
        lines = (f"  {'ROOT ' * (x is self._root)}{x}\n" for x in self._instructions)
        given = Shape("tuple", (), self.parameters)
        return f"{self.name} {given} -> {self.result} {{\n{''.join(lines)}}}"

    def _write(self, g: Writer, arguments: Sequence[Any], *, is_named: bool = False) -> Any:
        values: dict[Instruction, Any] = {}
        for each in self._instructions:
            g.name = each.name if is_named else g.name
            if each.opcode == "parameter":
                values[each] = arguments[each.attributes["number"]]
            else:
                operands = map(values.get, each.operands)
                values[each] = DEFINITIONS[each.opcode](g, *operands, **each.attributes)
        return values[self._root]

    def _to_source(self) -> Source:
        """Return this computation as a Source, with its tuples flattened."""
        g = Writer()
        given = [stand_in(g, shape, f"p{i}") for i, shape in enumerate(self.parameters)]
        results = table.flattened(self._write(g, given, is_named=True))
        working = (x for x in self._instructions if x.opcode not in ("parameter", "constant"))
        nodes = [Origin(x.name, x.opcode) for x in working] or [Origin(self.name, "copy")]
        return g.source(self.name, {x: x.shape for x in table.flattened(given)}, results, nodes)

    def _gradient_source(self, wanted: Sequence[int]) -> Source:
        g, whole = Writer(), Shape("tuple", (), self.parameters)
        given, heads = (table.flattened(stand_in(g, x)) for x in (whole, self.result))
        g.name = f"gradient of {self.name}"

        def forward(g: Writer, operands: Sequence[table.Tensor]) -> list[table.Tensor]:
            return table.flattened(self._write(g, shapes.nested(whole, iter(operands), list)))

        results = [table.gradient(g, forward, given, heads, position) for position in wanted]
        inputs = {x: x.shape for x in (*given, *heads)}
        return g.source(g.name, inputs, results, [Origin(g.name, "gradient")])

    def _run(self, device: str, wanted: tuple[int, ...], *given: Any) -> tuple[Any, ...]:
        if (model := self._models.get(key := (device, wanted))) is None:
            source = self._gradient_source(wanted) if wanted else self._to_source()
            model = self._models[key] = api.on_one_device(source, device)
        return tuple(foreign.run(model, given, foreign.leader(given)))

    @untraced
    def __call__(self, *arguments: Any, device: Any = None) -> Any:
        """Run where the arguments are, or on `device`, and return arrays of the arguments' kind."""
        if len(arguments) != len(self.parameters):
            raise InputError(f"{self.name} takes {self.parameters}, not {len(arguments)} arguments")
        given = [x for pair in zip(self.parameters, arguments, strict=True) for x in _leaves(*pair)]
        where = str(devices.device(device or foreign.device_of(foreign.leader(given))))
        forward = functools.partial(self._run, where, ())

        def backward(inputs: Sequence[Any], heads: Sequence[Any], needs: Sequence[bool]) -> Any:
            wanted = tuple(i for i, is_needed in enumerate(needs) if is_needed)
            found = iter(self._run(where, wanted, *inputs, *heads))
            return [next(found) if is_needed else None for is_needed in needs]

        if autograd.is_recorded(given):
            results = autograd.record(forward, backward, given, fills=True)
        else:
            results = forward(*given)
        return shapes.nested(self.result, iter(results), tuple)


def _leaves(shape: Shape, value: Any) -> list[Any]:
    if not shape.is_tuple():
        return [value]
    if not isinstance(value, list | tuple) or len(value) != len(shape.shapes):
        raise InputError(f"the parameter {shape} takes a tuple of {len(shape.shapes)}")
    return [x for pair in zip(shape.shapes, value, strict=True) for x in _leaves(*pair)]
