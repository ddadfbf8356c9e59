"""A language model has two placements over one set of weights: for decoding, and for prompts."""

from __future__ import annotations

import collections
import itertools
import re
from collections.abc import Iterator

from tvmsched.partition import costs, picture
from tvmsched.partition.placement import PlacedStep, Placement

_LAYER = re.compile(r"layers\.(\d+)")
_TIME = re.compile(r" by .*| the [\d.,]+ .s that")


class Placements(Placement):
    """This is the placement for decoding a token. It prints both, a line for each run of layers."""

    decoding: Placement
    prompt: Placement

    def __init__(self, decoding: Placement, prompt: Placement, tokens: int) -> None:
        vars(self).update(vars(decoding))
        self.decoding, self.prompt, self._tokens = decoding, prompt, tokens

    def __repr__(self) -> str:
        both = {
            f"a prompt of {self._tokens} tokens": self.prompt,
            "decoding a token": self.decoding,
        }
        return "\n".join(line for pair in both.items() for line in _summary(*pair))


def _summary(what: str, placement: Placement) -> Iterator[str]:
    copied = sum(step.bytes_copied for step in placement)
    yield f"{what}: predicted {costs.duration(placement.seconds)}, with {copied:,} bytes copied"
    layers: dict[int, list[PlacedStep]] = {}
    for step in (step for step in placement if step.nodes):
        found = _LAYER.search(" ".join(step.nodes))
        layers.setdefault(int(found[1]) if found else -1, []).append(step)
    rest = layers.pop(-1, [])
    for verdict, run in itertools.groupby(sorted(layers), lambda x: _verdict(layers[x])):
        first, *others = run
        yield f"  {f'layers {first} to {others[-1]}' if others else f'layer {first}'}: {verdict}"
    yield f"  the rest: {_verdict(rest)}"
    yield from (f"  {remark}" for remark in placement._plan.remarks)


def _verdict(steps: list[PlacedStep]) -> str:
    """Say where some steps run, and for each device the reason that covers most of its time."""
    reasons: dict[str, collections.Counter[str]] = {}
    for step in steps:
        seconds = reasons.setdefault(str(step.device), collections.Counter())
        seconds[_TIME.sub("", step.reason)] += round(step.seconds * 1e9)
    found = (f"{device} ({x.most_common(1)[0][0]})" for device, x in sorted(reasons.items()))
    return picture.printable(" and ".join(found))
