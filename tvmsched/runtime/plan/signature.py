"""What a model takes, and the checks that a call's arguments fit it."""

from __future__ import annotations

import difflib
import operator
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from tvmsched.errors import InputError, reason
from tvmsched.runtime.plan import Shape

Dimension = int | str | None


@dataclass(frozen=True)
class Input:
    """One input of a model. A free size is its name or None; a shape of None is any shape."""

    name: str
    dtype: str
    shape: tuple[Dimension, ...] | None

    @property
    def is_fixed(self) -> bool:
        return self.shape is not None and all(isinstance(size, int) for size in self.shape)

    def __str__(self) -> str:
        sizes = ("...",) if self.shape is None else self.shape
        return f"{self.dtype}[{', '.join('?' if size is None else str(size) for size in sizes)}]"


def unknown_name(name: object, known: Sequence[str]) -> InputError:
    near = difflib.get_close_matches(str(name), known, 1)
    hint = f"did you mean {near[0]!r}? " if near else ""
    return InputError(f"the model has no input {name!r}: {hint}its inputs are {_listed(known)}")


def _listed(names: Iterable[str]) -> str:
    return ", ".join(map(repr, names)) or "none"


def _check_shape(spec: Input, shape: Shape) -> None:
    if spec.shape is None or spec.shape == shape:
        return
    pairs = zip(spec.shape, shape, strict=False)
    if len(shape) != len(spec.shape) or any(isinstance(a, int) and a != b for a, b in pairs):
        raise InputError(f"input {spec.name!r} has shape {shape}, but the model takes {spec}")


def named_sizes(spec: Input, shape: Shape) -> Iterable[tuple[str, int]]:
    pairs = zip(spec.shape or (), shape, strict=False)
    return ((name, size) for name, size in pairs if isinstance(name, str))


def fix_shapes(inputs: Sequence[Input], shapes: Mapping[str, Sequence[int]]) -> tuple[Input, ...]:
    """Apply `shapes=`. A named size that it fixes in one input is fixed in the others too."""
    if not isinstance(shapes, Mapping):
        raise InputError('shapes= maps input names to shapes, such as {"image": (1, 3, 224, 224)}')
    specs = {spec.name: spec for spec in inputs}
    fixed: dict[str, Shape] = {}
    sizes: dict[Dimension, int] = {}
    for name, given in shapes.items():
        if name not in specs:
            raise unknown_name(name, list(specs))
        try:
            fixed[name] = tuple(map(operator.index, given))
        except TypeError:
            raise InputError(f"the shape of {name!r} must be integers, not {given!r}") from None
        if any(size < 0 for size in fixed[name]):
            raise InputError(f"the shape of {name!r} has a negative size: {given!r}")
        _check_shape(specs[name], fixed[name])
        sizes.update(named_sizes(specs[name], fixed[name]))
    return tuple(
        replace(spec, shape=fixed.get(spec.name, spec.shape and _with_sizes(spec.shape, sizes)))
        for spec in inputs
    )


def _with_sizes(
    shape: Sequence[Dimension], sizes: Mapping[Dimension, int]
) -> tuple[Dimension, ...]:
    return tuple(sizes.get(size, size) for size in shape)


def likely_shapes(
    inputs: Sequence[Input], given: Mapping[str, Shape] | None = None
) -> Iterator[tuple[Shape, ...]]:
    """Shapes to try on a model with free sizes: a batch of 1 of a sentence, an image, then less."""
    given = given or {}
    if any(spec.shape is None and spec.name not in given for spec in inputs):
        return
    # A name that any input uses for its first axis is a batch size everywhere.
    sizes = dict(pair for spec in inputs for pair in named_sizes(spec, (1,)))
    sizes.update(pair for x in inputs for pair in named_sizes(x, given.get(x.name, ())))
    for free in (128, 224, 16, 1):
        yield tuple(
            given[spec.name]
            if spec.name in given
            else tuple(
                size if isinstance(size, int) else sizes.get(size or "", free if axis else 1)
                for axis, size in enumerate(spec.shape or ())
            )
            for spec in inputs
        )


def made_up(spec: Input, shape: Sequence[int], integer: int) -> np.ndarray:
    if spec.dtype.startswith("float"):
        return np.random.default_rng(0).random(shape).astype(spec.dtype)
    return np.full(shape, 1 if spec.dtype == "bool" else integer, spec.dtype)


def check_shapes(inputs: Sequence[Input], shapes: Sequence[Shape]) -> None:
    seen: dict[str, tuple[int, str]] = {}
    for spec, shape in zip(inputs, shapes, strict=True):
        _check_shape(spec, shape)
        for name, size in named_sizes(spec, shape):
            first, where = seen.setdefault(name, (size, spec.name))
            if size != first:
                raise InputError(
                    f"input {spec.name!r} has {name} = {size}, but {where!r} has {name} = {first}: "
                    "make them agree, or give both shapes in shapes="
                )


def bind(
    inputs: Sequence[Input], args: Sequence[Any], kwargs: Mapping[str, Any]
) -> list[np.ndarray]:
    """A call's arguments in the model's order, as arrays that kernels can read."""
    if kwargs or len(args) != len(inputs):
        names = [spec.name for spec in inputs]
        if len(args) > len(names):
            raise InputError(f"got {len(args)} inputs, but the model's are {_listed(names)}")
        for name in kwargs:
            if name not in names:
                raise unknown_name(name, names)
            if name in names[: len(args)]:
                raise InputError(f"input {name!r} is given twice, by position and by name")
        if missing := [name for name in names[len(args) :] if name not in kwargs]:
            raise InputError(f"missing input {_listed(missing)}: the model takes {_listed(names)}")
        args = [*args, *(kwargs[name] for name in names[len(args) :])]
    return list(map(_as_array, inputs, args))


def _as_array(spec: Input, value: Any) -> np.ndarray:
    if isinstance(value, Mapping):
        raise InputError(f"input {spec.name!r} is a dict: pass inputs by name, as model(**inputs)")
    try:
        array = np.asarray(value)
        # Python's numbers have no width of their own.
        if type(value) in (list, tuple, int, float) and array.dtype.kind in "if":
            is_exact = array.dtype.kind == "i" and np.dtype(spec.dtype).kind in "iu"
            if is_exact or np.dtype(spec.dtype).kind == "f":
                array = np.asarray(value, spec.dtype)
    except (TypeError, ValueError, OverflowError, RuntimeError) as error:
        raise InputError(f"input {spec.name!r} is not a {spec} array: {reason(error)}") from None
    if array.dtype != spec.dtype and array.dtype.name != spec.dtype:
        raise InputError(
            f"input {spec.name!r} is {array.dtype.name}, but the model takes {spec.dtype}: "
            f"convert it with .astype({spec.dtype!r})"
        )
    flags = array.flags
    if flags.c_contiguous and flags.aligned and array.dtype.isnative:
        return array
    return np.array(array, spec.dtype, order="C")
