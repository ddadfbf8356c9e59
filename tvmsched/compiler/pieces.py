"""This module cuts a graph into the trial kernels that the solver places."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence

from topi_ext import sizes
from tvmsched.graph.graph import Graph
from tvmsched.graph.operators import Dataflow, Operator
from tvmsched.graph.passes.fusion import AtOnce, Kernel, fuse
from tvmsched.graph.passes.linearise import Store, linearise
from tvmsched.partition.automatic import Piece
from tvmsched.partition.placer import Placer
from tvmsched.runtime.plan import Work, layout

# State that is appended to is placed as if it were this many times larger, which it soon is.
_GROWTH = 64


def at_once_of(placer: Placer, options: Mapping[Operator, Sequence[str]]) -> AtOnce:
    processor = placer.constraints.machine.processor
    return lambda a, b: len({processor(x) for x in (*options[a], *options[b])}) > 1


def pieces_of(graph: Graph, flow: Dataflow, placer: Placer) -> list[Piece]:
    """Return the inputs, and then the kernels that operators of the same options fuse into."""
    choices = {operator: placer.choose(operator.origins[0]) for operator in flow.computed()}
    # State is neither brought from the host nor returned to it.
    resident = {update.input for update in graph.state.values()}
    named = zip(graph.input_names, flow.inputs, strict=True)
    pieces = [Piece(sizes.example(x.nbytes) * (name not in resident)) for name, x in named]
    returned = {
        x
        for name, x in zip(graph.output_names, flow.results, strict=False)
        if name not in graph.state
    }
    returned.update(flow.results[len(graph.outputs) :])
    makers = {value: i for i, value in enumerate(flow.inputs)}
    labels = {operator: (x.options, x.is_pinned) for operator, x in choices.items()}
    at_once = at_once_of(placer, {operator: x.options for operator, x in choices.items()})
    for each, within in linearise(flow, lambda body: fuse(body, labels, at_once)).items():
        if not isinstance(each, Kernel):
            pairs = {each.variable: each.source} if isinstance(each, Store) else each.defines
            makers |= {value: makers[source] for value, source in pairs.items() if source in makers}
        elif each.anchor in choices:
            repeats = math.prod(x.control.trips for x in within if x.control)
            size = sizes.example(sum(value.nbytes for value in each.results))
            constants = [value.nbytes for value in each.operands if value.constant]
            is_cache = each.anchor.start is not None
            piece = Piece(
                size,
                each.origins,
                each.anchor.origins[0],
                Work(*sizes.examples(each.work)),
                layout.state_capacity(size) if is_cache else sum(constants),
                [makers[value] for value in each.operands if value in makers],
                not returned.isdisjoint(each.results),
                repeats,
                _GROWTH if each.anchor.extends and not is_cache else repeats,
                len(constants) * (not is_cache),
                not sizes.is_fixed(each.work.contractions),
            )
            makers |= dict.fromkeys(each.results, len(pieces))
            pieces.append(piece)
    return pieces
