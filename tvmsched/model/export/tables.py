"""This module writes a model's plans as the C data that `c/runtime.h` describes."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Sequence
from typing import IO, Any

import numpy as np

from schedules import hardware
from tvmsched.errors import UnsupportedError
from tvmsched.model.export import arithmetic
from tvmsched.model.export.arithmetic import Arithmetic, Integer
from tvmsched.model.export.dimensions import Dimensions
from tvmsched.runtime.devices import cpu
from tvmsched.runtime.execution import constants, executor
from tvmsched.runtime.execution.executor import Specialisation
from tvmsched.runtime.formats.saved import Source
from tvmsched.runtime.host import cpu as cores
from tvmsched.runtime.host import thread_pool
from tvmsched.runtime.plan import CONSTANT, HOST, Check, layout, nesting, routing, timeline
from tvmsched.runtime.plan.signature import CallSignature, Input
from tvmsched.runtime.plan.sizing import DRAW, ENTROPY

MOST_AXES = 8
# An argument is an offset from one of these, or from one of the call's arrays, which follow them.
_BASES = ("SIZES_BASE", "VALUES_BASE", "ARENA_BASE", "CONSTANTS_BASE", "FIRST_ARRAY")
_POOL_WORDS = "LINE SHARES DEMAND CORES FAILED ROW PATIENCE_NS".split()


def quoted(text: str) -> str:
    """Return a C string, which may stand in a comment too."""
    is_plain = (32 <= x < 127 and x not in b'"\\?*' for x in text.encode(errors="replace"))
    pairs = zip(text.encode(errors="replace"), is_plain, strict=True)
    return '"' + "".join(chr(x) if plain else f"\\{x:03o}" for x, plain in pairs) + '"'


def _braced(*items: Any) -> str:
    return "{" + (", ".join(map(str, items)) or "0") + "}"


def _array(kind: str, items: Iterable[Any]) -> str:
    """Return an array as an expression. C has no empty ones."""
    rows = ",\n".join(map(str, items))
    return f"(const {kind}[]){{\n{rows}}}" if rows else "0"


def _counted(kind: str, items: Sequence[Any]) -> str:
    return f"{len(items)}, {_array(kind, items)}"


def settings(name: str) -> str:
    """Return the header that tells the C sources the library's name, and what Python decides."""
    defined: dict[str, Any] = {"PUBLIC(x)": f"{name}_##x", "ALIGNMENT": layout.ALIGNMENT}
    defined |= {f"POOL_{word}": getattr(thread_pool, word) for word in _POOL_WORDS}
    defined |= {"MOST_THREADS": cores.MOST_THREADS, "SMALL_NS": executor.SMALL_NANOSECONDS}
    lines = [f"#define {key} {value}" for key, value in defined.items()]
    codes = (f"OP_{code.upper()}" for code in arithmetic.CODES)
    return "\n".join([*lines, f"enum {_braced(*_BASES)};", f"enum {_braced(*codes)};", ""])


class Tables:
    """The library's operands are the model's inputs and then its states."""

    def __init__(
        self, source: Source, dimensions: Dimensions, plans: Sequence[Specialisation]
    ) -> None:
        self.dimensions, self._ready = dimensions, plans
        self._plans = [ready.executor.plan for ready in plans]
        self.isa = hardware.INSTRUCTION_SETS[self._plans[0].isa]
        specs = [Input(x.name, x.dtype, tuple(dimensions.shapes[x.name])) for x in source.inputs]
        self.inputs = [x for x in specs if x.name not in dimensions.states]
        self.states = [x for x in specs if x.name in dimensions.states]
        self.outputs = [self._output(i) for i, x in enumerate(plans[0].results) if not x.replaces]
        results = (Input(x.name, x.dtype, tuple(x.shape)) for y in plans for x in y.results)
        for x in (x for x in (*specs, *results) if len(x.shape or ()) > MOST_AXES):
            raise UnsupportedError(
                f"{x.name!r} has more axes than the {MOST_AXES} of an exported library: reshape it"
            )
        self._constants: dict[bytes, tuple[int, np.ndarray]] = {}
        """Each constant's offset and bytes are here by its recipe, so that plans share it."""
        self._size = 0

    def _output(self, position: int) -> Input:
        first, *others = (plan.results[position] for plan in self._plans)
        if any(len(x.shape) != len(first.shape) for x in others):
            return Input(first.name, first.dtype, None)
        axes = zip(first.shape, *(x.shape for x in others), strict=True)
        shape = (x[0] if isinstance(x[0], int) and len({*x}) == 1 else None for x in axes)
        return Input(first.name, first.dtype, tuple(shape))

    def constant(self, recipe: bytes, data: np.ndarray) -> int:
        """Return a constant's offset among them all."""
        if recipe not in self._constants:
            self._constants[recipe] = self._size, data
            self._size += layout.aligned(data.size)
        return self._constants[recipe][0]

    def write_constants(self, stream: IO[bytes]) -> None:
        """Write the constants that `text` has given places to."""
        for offset, data in self._constants.values():
            stream.seek(offset)
            stream.write(data.data)
        stream.truncate(self._size + layout.ALIGNMENT)

    def objects(self) -> list[bytes]:
        """Return the machine code, once it is optimised."""
        found = [self._plans[0].runner]
        for plan in self._plans:
            code = {**plan.objects, **(plan.optimiser.objects() if plan.optimiser else {})}
            found += (code[x.symbol] for step in plan.steps for x in step.launches)
        return list(dict.fromkeys(found))

    def _operand(self, spec: Input) -> str:
        dimensions, given = self.dimensions, [x for y in self.inputs for x in y.shape or ()]
        first, axes = dimensions.first.get(spec.name, spec.shape or ()), []
        for size, start in zip(spec.shape or (), first, strict=True):
            sizes = range(size, size + 1) if isinstance(size, int) else dimensions.ranges[str(size)]
            begins = (given.index(start), 0) if isinstance(start, str) else (-1, start)
            name = quoted(size) if isinstance(size, str) else 0
            axes.append(_braced(name, sizes[0], sizes[-1], sizes.step, *begins))
        front = dimensions.stored(spec.name, range(len(axes)))[:1] or [0]
        return _braced(np.dtype(spec.dtype).itemsize, *front, _array("Axis", axes))

    def text(self) -> str:
        def described(spec: Input) -> str:
            shape = _braced(*(x if isinstance(x, int) else -1 for x in spec.shape or ()))
            rank = -1 if spec.shape is None else len(spec.shape)
            return _braced(quoted(spec.name), quoted(spec.dtype), rank, shape)

        symbols = {x.symbol for plan in self._plans for y in plan.steps for x in y.launches}
        groups = (list(map(described, x)) for x in (self.inputs, self.outputs, self.states))
        model = _braced(
            _braced(*(_counted("tvmsched_spec", x) for x in groups)),
            _array("Operand", map(self._operand, (*self.inputs, *self.states))),
            _counted("Plan", [_PlanTable(self, ready).text() for ready in self._ready]),
            quoted(self.isa.name),
            _counted("char* const", list(map(quoted, self.isa.features))),
        )
        declared = (f"Kernel __tvm_ffi_{symbol};" for symbol in sorted(symbols))
        return "\n".join(['#include "runtime.h"', *declared, f"const Model model = {model};", ""])


class _PlanTable:
    def __init__(self, model: Tables, ready: Specialisation) -> None:
        self._model, self._ready, self._plan = model, ready, ready.executor.plan
        self._math, plan = Arithmetic(), ready.executor.plan
        self._operands = [x.name for x in (*model.inputs, *model.states)]
        counter = itertools.count()
        shapes = {
            x.name: tuple(self._math.given(next(counter)) for _ in x.shape or ())
            for x in (*model.inputs, *model.states)
        }
        call: Any = tuple(shapes[name] for name in plan.inputs)
        self._value: Any = plan.sizing.blank(self._math.operations)
        conditions = plan.sizing.conditions(CallSignature(call).numbers, self._value)
        passed = dict.fromkeys(self._math.apply(*x) for x in conditions)
        self._serves = self._math.position(self._math.fold("Min", 1, passed))

        temporaries = {i: b.size for i, b in enumerate(plan.buffers) if b.kind == "temporary"}
        self._offsets, self._arena = self._math.pack(
            timeline.uses(plan, lambda _: HOST),
            {b: self._value(size) for b, size in temporaries.items()},
            {b: ready.values(size) for b, size in temporaries.items()},
        )
        self._recipes, contexts = constants.recipes_of(plan), ready.executor.contexts.values()
        self._held = {b: x.handle for context in contexts for b, x in context.constants.items()}

    def _at(self, size: Any) -> int:
        """Return where a call finds the value of one of the plan's sizes."""
        return self._math.position(self._value(size))

    def _argument(self, number: int) -> str:
        buffer = self._plan.buffers[number]
        position, offset = routing.position(self._plan, buffer), self._offsets.get(number, 0)
        if buffer.kind in CONSTANT:
            data = cpu.view(self._held[number])
            base, offset = "CONSTANTS_BASE", self._model.constant(self._recipes[number], data)
        elif position is None or position < 0:
            base = "ARENA_BASE" if position is None else "SIZES_BASE"
        elif buffer.kind == "input":
            base = f"FIRST_ARRAY + {self._operands.index(self._plan.inputs[position])}"
        else:
            base = f"FIRST_ARRAY + {position}"
        return _braced(base, self._math.position(offset))

    def _launches(self) -> tuple[list[str], list[str]]:
        """Return the rows of the runner's table, and their arguments."""
        plan, rows, arguments = self._plan, list[str](), list[str]()
        order = [run.steps[0] for run in timeline.runs(plan, lambda _: HOST, stepwise=True)]
        starts = itertools.accumulate((len(plan.steps[x].launches) or 1 for x in order), initial=0)
        row_of, targets = dict(zip(order, starts, strict=False)), nesting.targets(plan.steps)

        def add(function: str, marker: int, buffers: Sequence[int], last: int) -> None:
            rows.append(_braced(function, marker, len(arguments), last))
            arguments.extend(map(self._argument, buffers))

        for number in order:
            step = plan.steps[number]
            for launch in step.launches:
                add(f"__tvm_ffi_{launch.symbol}", 0, launch.buffers, self._at(launch.tasks))
            if step.marker:
                target = row_of[targets.get(number, number)]
                add("0", thread_pool.MARKERS.index(step.marker), step.operands, target)
            elif step.copy:
                add("copy_bytes", 0, step.copy, self._at(1))
                size = self._at(plan.buffers[step.copy[-1]].size)
                arguments.append(_braced("VALUES_BASE", self._at(8 * size)))
        return rows, arguments

    def _results(self) -> list[str]:
        states, found = [x.name for x in self._model.states], []
        for x in self._plan.results[: len(self._ready.results)]:
            shape = list(map(self._value, x.shape))
            size = self._math.fold("Mul", np.dtype(x.dtype).itemsize, shape)
            state = states.index(x.replaces) if x.replaces else -1
            sizes = _braced(*map(self._math.position, shape))
            found.append(_braced(state, int(x.extends), self._at(size), len(shape), sizes))
        return found

    def _check(self, check: Check) -> str:
        text = check.about_any("\1", "\2")
        return _braced(self._at(check.low), self._at(check.high), quoted(text))

    def _nanoseconds(self) -> Integer:
        """Return about how long one core takes, as the executor judges it."""
        steps = self._plan.steps
        if layout.threads_used([x for step in steps for x in step.launches], 2) == 1:
            return 0
        if any(step.marker for step in steps):
            return executor.SMALL_NANOSECONDS + 1
        totals = (
            self._math.apply("FloorDiv", self._math.fold("Add", 0, map(self._value, amounts)), rate)
            for rate, *amounts in zip(
                executor.WORK_PER_NANOSECOND, *(x.work for x in steps), strict=False
            )
        )
        return self._math.fold("Add", 0, totals)

    def text(self) -> str:
        plan, table = self._plan, list(self._plan.sizing.table)
        launches, arguments = self._launches()
        scratches = {x.scratch: 0 for step in plan.steps for x in step.launches}
        scratch = self._math.aligned(self._math.fold("Max", 0, map(self._value, scratches)))
        fields = (
            self._serves,
            *map(self._at, (self._arena, scratch, self._nanoseconds())),
            _counted("int", list(map(self._at, table))),
            *(table.index(name) if name in table else -1 for name in (ENTROPY, DRAW)),
            _counted("Launch", launches),
            _counted("Argument", arguments),
            _counted("Result", self._results()),
            _counted("Check", list(map(self._check, plan.checks))),
        )
        rows = [_braced(f"OP_{code.upper()}", f"{a}ull", b) for code, a, b in self._math.rows]
        return _braced(_counted("Operation", rows), *fields)
