"""A language model has two placements over one set of weights: for decoding, and for prompts."""

from __future__ import annotations

import itertools
import re
from collections.abc import Iterator

from tvmsched.partition import costs, table
from tvmsched.partition.placement import Placement
from tvmsched.partition.steps import PlacedStep, verdict

_LAYER = re.compile(r"layers\.(\d+)")


class Placements(Placement):
    """This is the placement for decoding a token. It prints both, a line for each run of layers."""

    decoding: Placement
    prompt: Placement

    def __init__(self, decoding: Placement, prompt: Placement, tokens: int) -> None:
        vars(self).update(vars(decoding))
        self.decoding, self.prompt, self._tokens = decoding, prompt, tokens

    def _parts(self) -> dict[str, Placement]:
        return {
            f"a prompt of {self._tokens} tokens": self.prompt,
            "decoding a token": self.decoding,
        }

    def __repr__(self) -> str:
        return table.wrapped(line for pair in self._parts().items() for line in _summary(*pair))


def _summary(what: str, placement: Placement) -> Iterator[str]:
    copied = sum(step.bytes_copied for step in placement)
    yield f"{what}: predicted {costs.duration(placement.seconds)}, with {copied:,} bytes copied"
    layers: dict[int, list[PlacedStep]] = {}
    for step in (step for step in placement if step.nodes):
        found = _LAYER.search(" ".join(step.nodes))
        layers.setdefault(int(found[1]) if found else -1, []).append(step)
    rest = layers.pop(-1, [])
    for said, run in itertools.groupby(sorted(layers), lambda x: verdict(layers[x])):
        first, *others = run
        yield f"  {f'layers {first} to {others[-1]}' if others else f'layer {first}'}: {said}"
    yield f"  the rest: {verdict(rest)}"
    yield from (f"  {remark}" for remark in placement._plan.remarks)
