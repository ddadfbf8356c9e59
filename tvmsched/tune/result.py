"""A Result holds what a tuner found."""

from __future__ import annotations

import os
from collections.abc import Sequence

from tvmsched.errors import InputError
from tvmsched.partition import files
from tvmsched.runtime.formats import tuning
from tvmsched.runtime.formats.tuning import Settings, Trial

_WIDTH, _HEIGHT, _MARGIN = 640, 320, 60


class Result:
    def __init__(self, trials: Sequence[Trial] = (), curve: Sequence[float] = ()) -> None:
        self._winners = tuning.winners(trials)
        self.curve = tuple(curve)
        """The curve has the best time in seconds, at the start and after each trial."""

    @property
    def settings(self) -> Settings:
        """Return the knobs of each workload for which a trial beat the default."""
        return {name: trial.config for name, trial in self._winners.items()}

    def __repr__(self) -> str:
        times = (
            f", {self.curve[0] * 1e3:.3f} ms to {self.curve[-1] * 1e3:.3f} ms" if self.curve else ""
        )
        return f"<tvmsched.tune.Result: {len(self._winners)} workloads improved{times}>"

    def serialize(self) -> str:
        """Return the winning trials as the lines of a log."""
        return "".join(trial.line() for trial in self._winners.values())

    def plot(self, path: str | os.PathLike[str]) -> None:
        """Draw the best time against the trials, as SVG."""
        if not self.curve:
            raise InputError("there is nothing to plot, since nothing was timed")
        top, count = max(self.curve) or 1, max(len(self.curve) - 1, 1)
        left, right, high, low = _MARGIN, _WIDTH - _MARGIN, _MARGIN, _HEIGHT - _MARGIN
        points = [
            (left + (right - left) * i / count, low - (low - high) * seconds / top)
            for i, seconds in enumerate(self.curve)
        ]
        steps = "".join(f"H{x:.1f}V{y:.1f}" for x, y in points)
        labels = (
            (left - 6, high + 4, "end", f"{top * 1e3:.3g}"),
            (left - 6, low + 4, "end", "0"),
            (left, high - 16, "start", "Best time, ms"),
            (right + 6, points[-1][1] + 4, "start", f"{self.curve[-1] * 1e3:.3g}"),
            (right, low + 20, "end", f"{len(self.curve) - 1} trials"),
        )
        lines = [
            f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {_WIDTH} {_HEIGHT}" '
            'font-family="sans-serif" font-size="13">',
            '<rect width="100%" height="100%" fill="white"/>',
            f'<path d="M{left} {high}V{low}H{right}" fill="none" stroke="gray"/>',
            f'<path d="M{left} {points[0][1]:.1f}{steps}" fill="none" stroke="teal"/>',
            *(
                f'<text x="{x}" y="{y:.1f}" text-anchor="{end}">{text}</text>'
                for x, y, end, text in labels
            ),
            "</svg>\n",
        ]
        files.write(path, "\n".join(lines))
