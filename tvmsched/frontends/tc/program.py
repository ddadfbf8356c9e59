"""This module makes a def, or its gradient, into a Source that compiles like any model's."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, replace

from topi_ext import gradient, transform
from tvmsched.errors import ModelError
from tvmsched.frontends.tc import lowering, syntax
from tvmsched.graph import stages
from tvmsched.graph.graph import Graph, placeholder
from tvmsched.runtime.formats.saved import Source
from tvmsched.runtime.plan import Origin, Shape
from tvmsched.runtime.plan.signature import Input


@dataclass(frozen=True)
class Program:
    text: str
    name: str
    steers: Mapping[str, int]
    heads: Sequence[tuple[int, str]] = ()
    """A gradient's last inputs are the gradients of these outputs, each a position and a dtype."""
    wanted: Sequence[int] = ()
    """A gradient is taken by the inputs at these positions."""

    @property
    def definition(self) -> syntax.Definition:
        return syntax.parse(self.text)[self.name]

    def source(self) -> Source:
        given, made = self.definition.inputs, self.definition.outputs
        inputs = [Input(str(x.name), str(x.dtype), (None,) * len(x.shape or ())) for x in given]
        inputs += [Input(f"gradient of {made[i].name}", dtype, None) for i, dtype in self.heads]
        outputs = tuple(str(x.name) for x in [given[i] for i in self.wanted] or made)
        program, nodes = json.dumps(asdict(self)).encode(), (Origin(self.name, "def"),)
        return Source(self.name, "tc", program, tuple(inputs), outputs, {}, nodes)


def to_graph(source: Source, shapes: Sequence[Shape]) -> Graph:
    program = Program(**json.loads(source.program))
    definition, count = program.definition, len(program.definition.inputs)
    inputs = [placeholder(shape, x.dtype) for x, shape in zip(source.inputs, shapes, strict=True)]
    scope = lowering.lower(definition, inputs[:count], program.steers)
    outputs = [scope.tensors[each.name] for each in definition.outputs]
    if program.wanted:
        for (i, dtype), shape in zip(program.heads, shapes[count:], strict=True):
            due = str(outputs[i].dtype), transform.shape_of(outputs[i])
            if (dtype, shape) != due:
                why = f"its gradient is {dtype}{list(shape)}, but it is {due[0]}{list(due[1])}"
                raise definition.misfit(definition.outputs[i].name, why)
        roots, leaves = [outputs[i] for i, _ in program.heads], [inputs[i] for i in program.wanted]
        try:
            outputs = gradient.gradients(roots, inputs[count:], leaves)
        except ValueError as error:
            raise ModelError(
                f"{program.name}: {error}: write one, and name it in backward="
            ) from None
    graph = stages.to_graph(inputs, outputs, scope.checks, source.nodes[0])
    return replace(graph, input_names=[x.name for x in source.inputs], output_names=source.outputs)
