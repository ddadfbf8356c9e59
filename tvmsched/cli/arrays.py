"""This module reads and writes the command line's `.npy` and `.npz` files, and makes up inputs."""

from __future__ import annotations

import math
import os
import zipfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from tvmsched.errors import InputError, reason
from tvmsched.runtime.formats import archive
from tvmsched.runtime.plan.dtypes import NARROW
from tvmsched.runtime.plan.signature import SEQUENCE, Input, unknown_name

_MAGIC = (b"\x93NUMPY", b"PK")


def _load(path: Path) -> np.ndarray | dict[str, np.ndarray]:
    try:
        with path.open("rb") as stream:
            if not stream.peek(6).startswith(_MAGIC):
                raise InputError(f"{path} is not a .npy or .npz file: write one with numpy.save")
            loaded = np.load(stream, allow_pickle=False)
            return loaded if isinstance(loaded, np.ndarray) else dict(loaded)
    except InputError:
        raise
    except Exception as error:  # NumPy lets through those of zipfile, zlib and its header parser
        raise InputError(f"cannot read {path}: {reason(error)}") from None


def read_inputs(words: Sequence[str], specs: Sequence[Input]) -> dict[str, np.ndarray]:
    for spec in (x for x in specs if SEQUENCE in getattr(x, "layers", ())):
        raise InputError(f"input {spec.name!r} is a sequence: call this model from Python")
    names = [spec.name for spec in specs]
    named: list[tuple[str, np.ndarray]] = []
    unnamed: list[np.ndarray] = []
    for word in words:
        name = next((name for name in names if word.startswith(name + "=")), None)
        if name is None and "=" in word and not Path(word).exists():
            raise unknown_name(word.partition("=")[0], names)
        path = Path(os.path.expanduser(word if name is None else word[len(name) + 1 :]))
        loaded = _load(path)
        if isinstance(loaded, np.ndarray):
            loaded = {"arr_0": loaded}
        if name is not None:
            if name not in loaded and len(loaded) != 1:
                raise InputError(f"{path} has no array {name!r}, but {', '.join(loaded) or 'none'}")
            named.append((name, loaded[name] if name in loaded else loaded.popitem()[1]))
        elif all(key == f"arr_{i}" and key not in names for i, key in enumerate(loaded)):
            unnamed += loaded.values()  # numpy.savez's names for arrays given none
        else:
            # A file of test data may hold more than the inputs, but not instead of them.
            if (extra := loaded.keys() - names) and not loaded.keys() >= set(names):
                raise InputError(f"{path}: {unknown_name(min(extra), names)}")
            named += [pair for pair in loaded.items() if pair[0] in names]
    feed = dict(named)
    if len(feed) < len(named):
        twice = next(name for name, value in named if feed[name] is not value)
        raise InputError(f"input {twice!r} is given twice")
    free = [name for name in names if name not in feed]
    if len(unnamed) > len(free):
        raise InputError(f"got {len(feed) + len(unnamed)} inputs, but the model takes {len(names)}")
    return feed | dict(zip(free, unnamed, strict=False))


def as_arrays(names: Sequence[str], results: Sequence[Any]) -> dict[str, np.ndarray]:
    """Return outputs as plain arrays. A sequence gives one for each element, and a map each key."""
    found: dict[str, np.ndarray] = {}
    for name, result in zip(names, results, strict=True):
        if isinstance(result, list) and result and isinstance(result[0], dict):
            found |= {f"{name}[{key}]": np.array([x[key] for x in result]) for key in result[0]}
        elif isinstance(result, list):
            found |= as_arrays([f"{name}[{i}]" for i in range(len(result))], result)
        elif result is not None:
            kind = result.dtype.name
            wide = "float32" if "float" in kind else "int8"
            found[name] = result.astype(
                str if kind == "object" else wide if kind in NARROW else kind, copy=False
            )
    return found


def check_destination(path: Path, outputs: Sequence[str]) -> None:
    if path.suffix.lower() not in (".npy", ".npz"):
        raise InputError(f"the output file {path} must end in .npy or .npz")
    if path.suffix.lower() == ".npy" and len(outputs) != 1:
        raise InputError(f"{path} can hold one output, and the model has {len(outputs)}: use .npz")


def write_outputs(path: Path, outputs: Mapping[str, np.ndarray]) -> None:
    try:
        with archive.replacing(path) as stream:
            if path.suffix.lower() == ".npy":
                np.save(stream, next(iter(outputs.values())))
                return
            # numpy.savez takes names as keywords, and so mistakes an output called "file".
            with zipfile.ZipFile(stream, "w") as bundle:
                for name, array in outputs.items():
                    with bundle.open(name + ".npy", "w", force_zip64=True) as member:
                        np.save(member, array)
    except OSError as error:
        raise InputError(f"cannot write {path}: {reason(error)}") from None


def read_outputs(path: Path, names: Sequence[str]) -> list[np.ndarray]:
    """Read the arrays that `write_outputs` wrote."""
    loaded = _load(path)
    found = {names[0]: loaded} if isinstance(loaded, np.ndarray) else loaded
    for name in (name for name in names if name not in found):
        raise InputError(f"{path} lacks the output {name!r}")
    return [found[name] for name in names]


def difference(result: np.ndarray, expected: np.ndarray) -> float:
    """Return the error relative to the largest element. Integers, NaN and inf must be equal."""
    if result.dtype.kind == "U":
        return 0.0 if np.array_equal(result, expected) else math.inf
    if result.shape != expected.shape or np.array_equal(result, expected, equal_nan=True):
        return 0.0 if result.shape == expected.shape else math.inf
    close = np.isfinite(result) & np.isfinite(expected) & (result.dtype.kind == "f")
    if not np.array_equal(result[~close], expected[~close], equal_nan=True):
        return math.inf
    a, b = (x[close].astype(np.float64) for x in (result, expected))
    return float(np.abs(a - b).max() / max(np.abs(b).max(), 1e-30))
