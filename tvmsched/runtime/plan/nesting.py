"""Loops and branches nest in a plan as ranges of steps between markers.

    enter(count)  loop(count, trips)  [while(flag)]  ...body...  repeat  end
    if(flag)  ...first branch...  else  ...second branch...  end

`enter` sets the count to zero. `loop` leaves for the end once the count has reached the trips, and
otherwise adds one. `while` and `if` jump when their flag is false, and `repeat` and `else` always.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from tvmsched.runtime.plan import Step


def regions(steps: Sequence[Step]) -> Iterator[dict[str, int]]:
    """Yield the positions of the markers of each loop and branch, inner ones first."""
    unfinished: list[dict[str, int]] = []
    for number, step in enumerate(steps):
        if step.marker in ("enter", "if"):
            unfinished.append({})
        if step.marker:
            unfinished[-1][step.marker] = number
        if step.marker == "end":
            yield unfinished.pop()


def span(region: dict[str, int]) -> range:
    return range(min(region.values()), region["end"] + 1)


def targets(steps: Sequence[Step]) -> dict[int, int]:
    """Map each marker that may jump to the marker that execution then resumes after."""
    ends = {"loop": "end", "while": "end", "repeat": "enter", "if": "else", "else": "end"}
    return {at: x[ends[name]] for x in regions(steps) for name, at in x.items() if name in ends}
