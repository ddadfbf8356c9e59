"""A Search proposes settings for one workload's knobs, by a cost model of the trials so far."""

from __future__ import annotations

import math
import random
from collections.abc import Sequence

import numpy as np

from schedules import knobs
from tvmsched.runtime.formats.tuning import Trial, winners

_FEWEST_TO_FIT, _CANDIDATES = 6, 200
# How often to try any setting at all. Some knobs gain only together, which small steps never find.
_CURIOSITY = 0.3
# What a failure counts as, in times the default's time.
_WORST = 8.0


class Search:
    def __init__(
        self, space: knobs.Space, seconds: float, history: Sequence[Trial], is_guided: bool
    ) -> None:
        self._space, self._seconds, self._is_guided = space, seconds, is_guided
        self._trials, self._random = list(history), random.Random(len(history))
        self._seen = {self._key(config) for config in ({}, *(x.config for x in history))}
        self.is_exhausted = False

    @property
    def ratio(self) -> float:
        """Return the best time so far, divided by the default's time."""
        return min((trial.ratio for trial in winners(self._trials).values()), default=1.0)

    @property
    def seconds(self) -> float:
        return self._seconds * self.ratio

    def learn(self, trial: Trial) -> None:
        self._trials.append(trial)

    def propose(self) -> knobs.Config | None:
        is_curious = not self._is_guided or self._random.random() < _CURIOSITY
        draw = self._anywhere if is_curious else self._near_the_best
        drawn = [draw() for _ in range(_CANDIDATES)] + [self._anywhere() for _ in range(50)]
        fresh = [x for x in drawn if self._key(x) not in self._seen]
        if not fresh:
            self.is_exhausted = True
            return None
        is_advised = not is_curious and len(self._trials) >= _FEWEST_TO_FIT
        chosen = fresh[int(self._predicted(fresh).argmin()) if is_advised else 0]
        self._seen.add(self._key(chosen))
        return chosen

    def _key(self, config: knobs.Config) -> tuple[int, ...]:
        """Return each knob's place among its options, or -1 where the knob is left to the rules."""
        return tuple(
            options.index(config[name]) if name in config and config[name] in options else -1
            for name, options in self._space.items()
        )

    def _anywhere(self) -> knobs.Config:
        return {name: self._random.choice(options) for name, options in self._space.items()}

    def _near_the_best(self) -> knobs.Config:
        ranked = sorted(self._trials, key=lambda trial: trial.ratio)
        config = dict(self._random.choice([{}, *(x.config for x in ranked[:3] if x.ratio < 1)]))
        count = min(self._random.choice((1, 1, 2, 3)), len(self._space))
        for name in self._random.sample(list(self._space), count):
            config[name] = self._random.choice(self._space[name])
        return config

    def _predicted(self, configs: Sequence[knobs.Config]) -> np.ndarray:
        import xgboost

        def matrix(rows: Sequence[knobs.Config], labels: Sequence[float] | None = None) -> object:
            return xgboost.DMatrix(
                np.array(list(map(self._key, rows)), "f"), labels, missing=-1, nthread=1
            )

        labels = [0.0, *(math.log(min(x.ratio, _WORST)) for x in self._trials)]
        known = matrix([{}, *(x.config for x in self._trials)], labels)
        settings = {"max_depth": 4, "eta": 0.3, "lambda": 0.1, "tree_method": "exact", "nthread": 1}
        return xgboost.train(settings, known, 30).predict(matrix(configs))
