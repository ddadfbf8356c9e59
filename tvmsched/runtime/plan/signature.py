"""This module describes what a model takes and gives, and checks that a call's arguments fit."""

from __future__ import annotations

import difflib
import operator
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from tvmsched.errors import InputError
from tvmsched.runtime.plan import Plan, Result, Shape
from tvmsched.runtime.plan.continuation import Subgraph
from tvmsched.runtime.plan.sizing import Values

Dimension = int | str | None
OPTIONAL, SEQUENCE = "optional", "sequence"
LIKELY_SIZES = 128, 224, 16, 1


@dataclass(frozen=True)
class Input:
    """This describes an input or an output. A symbolic dimension is its name, or None.

    A shape of None is any shape.
    """

    name: str
    dtype: str
    shape: tuple[Dimension, ...] | None

    @property
    def is_fixed(self) -> bool:
        return self.shape is not None and all(isinstance(size, int) for size in self.shape)

    def __str__(self) -> str:
        sizes = ("...",) if self.shape is None else self.shape
        return f"{self.dtype}[{', '.join('?' if size is None else str(size) for size in sizes)}]"


@dataclass(frozen=True)
class Container(Input):
    """This is an input or an output that is not a tensor. The dtype and the shape are an element's.

    Inside the model it is the tensors that `parts` names.
    """

    layers: tuple[str, ...]
    """These are OPTIONAL, SEQUENCE or both, or for a classifier's output "strings" or "maps"."""
    is_output: bool
    labels: tuple[int | str, ...] = ()

    @property
    def parts(self) -> list[str]:
        own = ["data", "table"] if SEQUENCE in self.layers else ["value"]
        names = ["flag"] * (OPTIONAL in self.layers) + own
        return [f"{self.name} ({'output ' * self.is_output}{name})" for name in names]

    def __str__(self) -> str:
        return " of ".join((*self.layers, *[super().__str__()] * bool(self.dtype)))


class State(NamedTuple):
    """A model's `output` becomes its `input` in the next call of a session."""

    input: str
    output: str
    axis: int | None = None
    """The state grows along this axis, and starts empty along it."""
    appends: bool = False
    """If the model concatenates along that axis, the state is stored with the axis first."""

    def order(self, rank: int) -> list[int]:
        """Return the state's axes in the order that they are stored in."""
        return sorted(range(rank), key=lambda axis: not (self.appends and axis == self.axis))


class CallSignature(NamedTuple):
    """This is all that the compiler may know of a call, or of a later subgraph's part in one."""

    shapes: tuple[Shape, ...]
    for_stream: bool = False
    subgraph: Subgraph | None = None
    elements: tuple[int, ...] = ()
    """These values decide shapes. Those of a model's first plan, if any, are its last input."""

    @property
    def numbers(self) -> list[int]:
        return [
            *map(len, self.shapes),
            *(x for shape in self.shapes for x in shape),
            *self.elements,
        ]

    def served_by(self, plan: Plan) -> Values | None:
        is_for_it = plan.subgraph == (self.subgraph.key if self.subgraph else "")
        return plan.sizing.match(self.numbers) if is_for_it else None


def as_stored(inputs: Sequence[Input], states: Sequence[State]) -> list[Input]:
    """Return the inputs with the axes of each state in the order that it is stored in."""
    named = {state.input: state for state in states}
    return [
        replace(x, shape=tuple(x.shape[i] for i in named[x.name].order(len(x.shape))))
        if x.name in named and x.shape
        else x
        for x in inputs
    ]


def first_shapes(
    inputs: Sequence[Input], states: Sequence[State], shapes: Mapping[str, Sequence[Any]]
) -> dict[str, list[Any]]:
    """Return the shape that each state starts with, given those of the other inputs.

    A symbolic dimension is that of the same name there, or 0 if it grows, or else their batch.
    """
    known = [(x, tuple(shapes[x.name])) for x in inputs if x.name in shapes]
    sizes: dict[Any, Any] = dict(pair for x in known for pair in named_sizes(*x))
    batches = (y[0] for x, y in known if y and not (x.shape and isinstance(x.shape[0], int)))
    batch, growing = next(batches, 1), {state.input: state.axis for state in states}
    return {
        x.name: [
            size
            if isinstance(size, int)
            else sizes.get(size, 0 if axis == growing[x.name] else batch)
            for axis, size in enumerate(x.shape or ())
        ]
        for x in inputs
        if x.name in growing
    }


def check_state(before: Input, after: Input) -> None:
    """Refuse an output that can't become an input, as far as their types are known."""
    pairs = zip(before.shape or (), after.shape or (), strict=False)
    is_known = before.shape is not None and after.shape is not None
    if (
        after.dtype not in ("", before.dtype)
        or (is_known and len(before.shape or ()) != len(after.shape or ()))
        or any(isinstance(a, int) and isinstance(b, int) and a != b for a, b in pairs)
    ):
        raise InputError(
            f"the output {after.name!r} is {after}, so it can't be the state of the input "
            f"{before.name!r}, which is {before}: pair them otherwise in state="
        )


def check_result(spec: Input, state: State, result: Result) -> None:
    """Refuse a plan's result, which is in stored order, if it can't become this state."""
    shape = (result.shape[i] for i in np.argsort(state.order(len(result.shape))))
    check_state(spec, Input(result.name, result.dtype, tuple(shape)))


def unknown_name(name: object, known: Sequence[str], what: str = "input") -> InputError:
    near = difflib.get_close_matches(str(name), known, 1)
    hint = f"did you mean {near[0]!r}? " if near else ""
    return InputError(f"the model has no {what} {name!r}: {hint}its {what}s are {_listed(known)}")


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
    """Yield shapes to try on a dynamic model: a batch of 1 of a sentence, an image, then less."""
    given = given or {}
    if any(spec.shape is None and spec.name not in given for spec in inputs):
        return
    # A name that any input uses for its first axis is a batch size everywhere.
    sizes = dict(pair for spec in inputs for pair in named_sizes(spec, (1,)))
    sizes.update(pair for x in inputs for pair in named_sizes(x, given.get(x.name, ())))
    for free in LIKELY_SIZES:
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
    if "float" in spec.dtype:
        return np.random.default_rng(0).random(shape).astype(spec.dtype)
    return np.full(shape, 1 if spec.dtype == "bool" else integer, spec.dtype)


def check_shapes(inputs: Sequence[Input], shapes: Sequence[Shape]) -> None:
    for spec, shape in zip(inputs, shapes, strict=True):
        _check_shape(spec, shape)


def check_names(inputs: Sequence[Input], shapes: Sequence[Shape]) -> None:
    """Refuse unlike sizes of one name. Exporters reuse names, so this only explains a failure."""
    seen: dict[str, tuple[int, str]] = {}
    for spec, shape in zip(inputs, shapes, strict=True):
        for name, size in named_sizes(spec, shape):
            first, where = seen.setdefault(name, (size, spec.name))
            if size != first:
                raise InputError(
                    f"input {spec.name!r} has {name} = {size}, but {where!r} has {name} = {first}: "
                    "make them agree"
                )


def in_order(
    inputs: Sequence[Input], args: Sequence[Any], kwargs: Mapping[str, Any]
) -> Sequence[Any]:
    """Return a call's arguments in the model's order."""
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
    return args
