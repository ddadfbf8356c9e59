"""A kit's models are saved without their weights, which are put back from seeds where they run."""

from __future__ import annotations

import hashlib
import json
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from tvmsched.runtime.formats import saved
from tvmsched.runtime.formats.archive import Spool
from tvmsched.runtime.plan import Plan


def save_without(
    path: Path, source: saved.Source, plans: Sequence[Plan], seeded: Mapping[str, np.ndarray]
) -> None:
    """Save a model with its `seeded` weights left out, and their names and checksums beside it."""
    # The front end renames the weights, so they are recognised by their content.
    names = {hashlib.sha256(x.data).hexdigest(): name for name, x in seeded.items()}
    checksums = {key: hashlib.sha256(x.read()).hexdigest() for key, x in source.weights.items()}
    left_out = {key: (names[x], x) for key, x in checksums.items() if x in names}
    kept = {key: x for key, x in source.weights.items() if key not in left_out}
    saved.save(path, replace(source, weights=kept), plans)
    path.with_suffix(".json").write_text(json.dumps(left_out))


def load_with(path: Path, seeded: Mapping[str, np.ndarray]) -> tuple[saved.Source, list[Plan]]:
    """Return a model that `save_without` wrote, with its weights verified and put back."""
    source, plans = saved.load(path)
    if not plans:
        raise RuntimeError("the kit's plans are for another build of tvmsched: make it again")
    weights, spool = dict(source.weights), Spool([path.parent])
    for key, (name, checksum) in json.loads(path.with_suffix(".json").read_text()).items():
        data = seeded[name].tobytes()
        if hashlib.sha256(data).hexdigest() != checksum:
            raise RuntimeError(f"the seed of {name} gives other values than when the kit was made")
        weights[key] = spool.add(data)
    return replace(source, weights=weights), plans
