"""A plan is a compiled model as plain data: its buffers, its kernels and the steps that run them.

A `Size` in a plan is a number, or the name of a formula that each call works out.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from typing import Any, NamedTuple, Protocol

from schedules import hardware
from tvmsched.errors import BadIndexError, DeviceError, InputError
from tvmsched.runtime.plan.continuation import Continuation
from tvmsched.runtime.plan.sizes import Size
from tvmsched.runtime.plan.sizing import Sizing

Shape = tuple[int, ...]

HOST = "cpu:0"
CONSTANT = frozenset(("weight", "literal", "derived"))
OUT_OF_RANGE = "index {value} is out of range for an axis of size {size}"
"""This is the message of a Check on indices."""


def is_cpu(device: str) -> bool:
    return device.startswith("cpu:")


class Origin(NamedTuple):
    """An origin names a node of the user's model."""

    name: str
    operator: str


@dataclass(frozen=True)
class Fault:
    """A fault keeps some nodes off a device, or all of them if it names none."""

    device: str
    cause: str
    """The cause is absent, unsupported, budget, build, memory or run."""
    why: str = field(compare=False)
    """This sentence names the device, and says what went wrong."""
    nodes: tuple[str, ...] = ()
    held: tuple[str, ...] = field(default=(), compare=False)
    """These nodes were on the device when it failed."""
    threads: int = 0
    """If a kernel's block was too large for the device, the device allows it this many threads."""


class FaultError(DeviceError):
    """Devices have failed in ways that another placement may avoid."""

    def __init__(self, *faults: Fault) -> None:
        super().__init__(faults[0].why)
        self.faults = faults


@dataclass(frozen=True)
class Buffer:
    """A buffer is memory that launches read and write. Its kind says whose it is.

    input, output: the caller's array at position `source`. Any CPU device uses the host's in place.
    sizes: the call's table of sizes.
    weight: the model's original weight named `source`.
    literal: `Plan.literals[source]`.
    derived: computed from constants, once, by `Plan.setup`.
    temporary: lives in the arena of `device` during a call.

    Each device that reads a constant keeps its own copy.
    """

    kind: str
    size: Size
    source: Any = None
    device: str = HOST


@dataclass(frozen=True)
class Launch:
    """A launch runs the tasks of one kernel, which writes the first `writes` of the buffers."""

    symbol: str
    buffers: Sequence[int]
    writes: int
    tasks: Size = 1
    """On a GPU the tasks are the blocks along x."""
    scratch: Size = 0
    """Each thread of a CPU needs this many bytes of its own."""


@dataclass(frozen=True)
class Kernel:
    """A kernel is one function, as source or as machine code, and the way to call it."""

    name: str
    source: str = ""
    binaries: Sequence[bytes] = ()
    arguments: Sequence[Any] | None = None
    """Each is a buffer's position in the launch, `[size, dtype]` for a number, or `[position,
    dtype, shape]` for a tensor. A model's CPU kernels have None, and take all the buffers."""
    block: Sequence[Size] = (1, 1, 1)
    grid: Sequence[Size] = (1, 1)
    """The launch has this many blocks along y and z."""
    shared_bytes: int = 0
    """The launch gives each block this much shared memory, beyond what the source declares."""


class Work(NamedTuple):
    """A kernel's time is estimated from its arithmetic, and from the bytes that it moves."""

    contractions: Size = 0
    """These are the multiplies and adds of convolutions and matmuls."""
    others: Size = 0
    moved: Size = 0
    in_float16: Size = 0
    in_int8: Size = 0
    """These parts of `contractions` have narrow factors, which tensor cores take as they are."""
    in_windows: Size = 0
    """This part is depthwise, so that it uses what it loads only once or twice."""
    spared: Size = 0
    """Winograd's method does without this part."""


@dataclass(frozen=True)
class Step:
    """A step is one fused kernel, a copy to `device`, or a marker of a loop or a branch."""

    device: str
    reason: str = ""
    origins: Sequence[Origin] = ()
    work: Work = Work()  # noqa: RUF009  (it is immutable)
    operations: Size = 0
    launches: Sequence[Launch] = ()
    copy: Sequence[int] = ()
    """The value passes through these buffers. Between two GPUs, one of them is on the host."""
    marker: str = ""
    """`plan.nesting` lists the markers, and the `operands` that each reads in host memory."""
    operands: Sequence[int] = ()
    faults: Sequence[int] = ()
    """These of `Plan.faults` kept the step off the devices that came first."""
    workload: str = ""
    """This names the computation and the hardware, for the tuner."""
    knobs: Mapping[str, list[Any]] = field(default_factory=dict)

    @property
    def buffers(self) -> list[int]:
        return [*self.copy, *self.operands, *(b for x in self.launches for b in x.buffers)]

    @property
    def written(self) -> list[int]:
        return [*self.copy[1:], *(b for x in self.launches for b in x.buffers[: x.writes])]


@dataclass(frozen=True)
class Result:
    """A result is a tensor that a plan writes for its caller."""

    name: str
    dtype: str
    shape: Sequence[Size]
    device: str = HOST
    """The result is computed on this device, and so can be left there with no copy."""
    replaces: str = ""
    """If the result is state, it becomes the input of this name in the next call."""
    extends: bool = False
    """If so, its memory must begin with that input's bytes, and the plan writes only the rest."""


@dataclass(frozen=True)
class Check:
    """A check is a hidden integer result. Outside `low..high`, it shows that an input was bad."""

    low: Size
    high: Size
    fault: str
    """In this message `{value}` stands for the value, and `{size}` for one more than `high`."""
    where: str

    def at(self, value: Callable[[Size], Size]) -> Check:
        return replace(self, low=value(self.low), high=value(self.high))

    def verify(self, value: int) -> None:
        if not self.low <= value <= self.high:
            raise (BadIndexError if self.fault == OUT_OF_RANGE else InputError)(self.about(value))

    def about(self, value: int) -> str:
        return self.about_any(value, self.high + 1)

    def about_any(self, value: object, size: object) -> str:
        return f"{self.fault.format(value=value, size=size)}, at {self.where}"


class Optimiser(Protocol):
    """An optimiser is making faster code for some kernels, which computes the same."""

    @property
    def is_done(self) -> bool: ...

    def objects(self) -> Mapping[str, bytes]:
        """Wait for the code, and return it by symbol."""

    def start(self, then: Callable[[], object]) -> None:
        """Begin, and call `then` when the code is made."""

    def wait(self) -> None:
        """Wait for the code, and for what was to follow it."""


@dataclass(frozen=True)
class Plan:
    buffers: Sequence[Buffer]
    steps: Sequence[Step]
    sizing: Sizing
    runner: bytes
    """This is the machine code that walks the launches of a CPU."""
    objects: Mapping[str, bytes] = field(default_factory=dict)
    """This is the machine code of this machine's kernels, by symbol. Several may share one."""
    optimiser: Optimiser | None = field(default=None, compare=False)
    """If there is one, its objects are to replace some of those."""
    kernels: Mapping[str, Kernel] = field(default_factory=dict)
    inputs: Sequence[str] = ()
    input_shapes: Sequence[tuple[Size, ...]] = ()
    results: Sequence[Result] = ()
    """The outputs come first, and then there is one result for each check."""
    checks: Sequence[Check] = ()
    setup: Sequence[Launch] = ()
    literals: Sequence[bytes] = ()
    subgraph: str = ""
    """This is the key of the subgraph that the plan is for, or '' for the model's first plan."""
    continuation: Continuation | None = None
    isa: str = ""
    cores: int = hardware.FEWEST_CORES
    """The kernels of this machine have tasks enough for so many threads."""
    targets: Mapping[str, hardware.Cpu | hardware.Gpu] = field(default_factory=dict)
    """The compiler took each GPU and remote device to be as described here."""
    placed_by: str = ""
    """This identifies the devices and pins that the plan was made for."""
    for_stream: bool = False
    remarks: Sequence[str] = ()
    faults: Sequence[Fault] = ()

    def at(self, value: Callable[[Size], Size]) -> Plan:
        """Return the plan with `value` applied to each of its sizes."""

        def launch(x: Launch) -> Launch:
            return replace(x, tasks=value(x.tasks), scratch=value(x.scratch))

        def step(x: Step) -> Step:
            work, launches = Work(*map(value, x.work)), list(map(launch, x.launches))
            return replace(x, work=work, operations=value(x.operations), launches=launches)

        return replace(
            self,
            input_shapes=[tuple(map(value, shape)) for shape in self.input_shapes],
            results=[replace(x, shape=list(map(value, x.shape))) for x in self.results],
            checks=[check.at(value) for check in self.checks],
            buffers=[replace(x, size=value(x.size)) for x in self.buffers],
            steps=list(map(step, self.steps)),
        )

    def encode(self) -> tuple[dict[str, Any], list[bytes]]:
        content = asdict(replace(self, objects={}, optimiser=None, literals=(), runner=b""))
        del content["literals"], content["runner"], content["optimiser"]
        symbols: dict[bytes, list[str]] = {}
        better = self.optimiser.objects() if self.optimiser else {}
        for symbol, code in {**self.objects, **better}.items():
            symbols.setdefault(code, []).append(symbol)
        content["objects"] = list(symbols.values())
        content["targets"] = {name: hardware.encode(x) for name, x in self.targets.items()}
        binaries = [x for kernel in self.kernels.values() for x in kernel.binaries]
        for kernel in content["kernels"].values():
            kernel["binaries"] = len(kernel["binaries"])
        return content, [self.runner, *symbols, *binaries, *self.literals]

    @staticmethod
    def decode(content: dict[str, Any], blobs: Sequence[bytes]) -> Plan:
        def launches(entries: list[dict[str, Any]]) -> list[Launch]:
            return [Launch(**entry) for entry in entries]

        def step(entry: dict[str, Any]) -> Step:
            origins = [Origin(*each) for each in entry["origins"]]
            work, calls = Work(*entry["work"]), launches(entry["launches"])
            return replace(Step(**entry), origins=origins, work=work, launches=calls)

        rest = iter(blobs)
        typed: dict[str, Any] = {
            "targets": {name: hardware.decode(x) for name, x in content["targets"].items()},
            "faults": [replace(Fault(**x), nodes=tuple(x["nodes"])) for x in content["faults"]],
            "sizing": Sizing(**content["sizing"]),
            "continuation": content["continuation"]
            and Continuation.decode(content["continuation"]),
            "input_shapes": [tuple(shape) for shape in content["input_shapes"]],
            "results": [Result(**entry) for entry in content["results"]],
            "checks": [Check(**entry) for entry in content["checks"]],
            "buffers": [Buffer(**entry) for entry in content["buffers"]],
            "setup": launches(content["setup"]),
            "steps": list(map(step, content["steps"])),
            "runner": next(rest),
            "objects": {
                x: code for each, code in zip(content["objects"], rest, strict=False) for x in each
            },
            "kernels": {
                symbol: Kernel(**x | {"binaries": [next(rest) for _ in range(x["binaries"])]})
                for symbol, x in content["kernels"].items()
            },
            "literals": list(rest),
        }
        return Plan(**content | typed)
