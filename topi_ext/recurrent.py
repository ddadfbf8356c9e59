"""One kernel runs all the steps of an RNN, GRU or LSTM. A task takes a few sequences one way."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from tvm import te, tirx
from tvm.script.ir_builder import tirx as T
from tvm.tirx import Expr

from topi_ext.serial import by_loops, cells, each, when
from topi_ext.transform import shape_of

Activation = Callable[[Expr], Expr]
_LANES = 16


@dataclass(frozen=True)
class Direction:
    is_reversed: bool
    activations: Sequence[Activation]
    """Each activation includes its clipping, if it has any."""


@dataclass(frozen=True)
class Cell:
    kind: str
    directions: Sequence[Direction]
    rows: int
    """This many sequences share each pass over the weights."""
    resets_late: bool = False
    """If true, a GRU's reset gate acts after the matmul."""
    couples: bool = False
    """If true, an LSTM's forget gate is one minus its input gate."""

    @property
    def width(self) -> int:
        """Return the width of a weight panel, whose `rows` of sums fill eight AVX2 registers."""
        return 64 // self.rows


def recur(
    cell: Cell,
    inputs: te.Tensor,
    weights: te.Tensor,
    extras: te.Tensor,
    lengths: te.Tensor,
    start: te.Tensor,
) -> list[te.Tensor]:
    """Return every hidden state, `[step, direction, sequence, unit]`, and the last state.

    Units come in whole panels, and sequences in whole groups of `cell.rows`, but for `inputs`.

    inputs: `[step, sequence, direction, gate, unit]`, already multiplied by their weights.
    weights: `[direction, gate, panel, hidden unit, column]`.
    extras: `[direction, 3, unit]`: an LSTM's peepholes; or last, a GRU's bias under its reset gate.
    start: `[2, direction, sequence, unit]`: the hidden state, and an LSTM's cell.
    """
    steps, _, directions, gates, units = shape_of(inputs)
    panels, hidden, (sequences,) = *shape_of(weights)[2:4], shape_of(lengths)
    groups, rows, width = sequences // cell.rows, cell.rows, cell.width
    zero, one = (tirx.const(x, str(inputs.dtype)) for x in (0, 1))

    def write(
        x: Any, r: Any, extra: Any, length: Any, first: Any, y: Any, state: Any, g: Any
    ) -> None:
        def lanes() -> Iterator[Expr]:
            with each(units // _LANES) as vector, each(_LANES, T.vectorized) as lane:
                yield vector * _LANES + lane

        def multiply(d: Expr, top: Expr, chosen: range, by: Callable[[Expr, Expr], Expr]) -> None:
            with each(len(chosen)) as number, each(panels) as panel:
                gate, sums = number + chosen.start, cells(rows * width, inputs.dtype)
                for i in range(rows):
                    with each(width, T.vectorized) as j:
                        sums[i * width + j] = zero
                with each(hidden) as k:
                    for i in range(rows):
                        with each(width, T.vectorized) as j:
                            sums[i * width + j] += by(top + i, k) * r[d, gate, panel, k, j]
                for i in range(rows):
                    with each(width, T.vectorized) as j:
                        g[d, top + i, gate, panel * width + j] = sums[i * width + j]

        def step(d: Expr, top: Expr, number: Expr, way: Direction) -> None:
            def alive() -> Iterator[tuple[Expr, Expr, Expr]]:
                with each(rows) as i, when(number < length[top + i]):
                    t = length[top + i] - 1 - number if way.is_reversed else number
                    for j in lanes():
                        yield top + i, t, j

            def total(gate: int) -> Expr:
                return x[t, n, d, gate, j] + g[d, n, gate, j]

            f, *later = way.activations
            is_split = cell.kind == "GRU" and not cell.resets_late
            multiply(d, top, range(gates - is_split), lambda n, k: state[0, d, n, k])
            if is_split:
                for n, t, j in alive():  # noqa: B007  (`total` reads them)
                    g[d, n, 1, j] = f(total(1)) * state[0, d, n, j]
                multiply(d, top, range(2, 3), lambda n, k: g[d, n, 1, k])
            for n, t, j in alive():
                h, c = state[0, d, n, j], state[1, d, n, j]
                if cell.kind == "RNN":
                    new = f(total(0))
                elif cell.kind == "GRU":
                    kept = g[d, n, 2, j]
                    kept = kept if is_split else f(total(1)) * (kept + extra[d, 2, j])
                    g[d, n, 0, j] = f(total(0))
                    new = (one - g[d, n, 0, j]) * later[0](x[t, n, d, 2, j] + kept) + g[
                        d, n, 0, j
                    ] * h
                else:  # the gates are input, output, forget and cell
                    g[d, n, 0, j] = f(total(0) + extra[d, 0, j] * c)
                    keeps = (
                        one - g[d, n, 0, j] if cell.couples else f(total(2) + extra[d, 2, j] * c)
                    )
                    state[1, d, n, j] = keeps * c + g[d, n, 0, j] * later[0](total(3))
                    new = f(total(1) + extra[d, 1, j] * c) * later[1](c)
                state[0, d, n, j] = new
                y[t, d, n, j] = h

        with each(directions * groups, T.parallel) as task:
            d, top = task // groups, task % groups * rows
            with each(rows) as i, each(2) as part:
                for j in lanes():
                    state[part, d, top + i, j] = first[part, d, top + i, j]
            with each(steps) as t, each(rows) as i:
                for j in lanes():
                    y[t, d, top + i, j] = zero
            for which, way in enumerate(cell.directions):
                with when(tirx.EQ(d, tirx.const(which, "int64"))), each(steps) as number:
                    step(d, top, number, way)

    shapes = (
        (steps, directions, sequences, units),
        shape_of(start),
        (directions, sequences, gates, units),
    )
    operands = [inputs, weights, extras, lengths, start]
    return by_loops(write, operands, [(shape, inputs.dtype) for shape in shapes])
