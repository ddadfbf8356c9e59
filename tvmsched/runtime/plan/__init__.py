"""A compiled model, as plain data. A `Size` in it is a number or names one of its formulas."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from typing import Any, NamedTuple

from schedules import hardware
from tvmsched.errors import DeviceError, InputError
from tvmsched.runtime.plan.continuation import Continuation
from tvmsched.runtime.plan.sizes import Size
from tvmsched.runtime.plan.sizing import Sizing

Shape = tuple[int, ...]

HOST = "cpu:0"
CONSTANT = frozenset(("weight", "literal", "derived"))
OUT_OF_RANGE = "index {value} is out of range for an axis of size {size}"
"""The fault of a Check on indices."""


def is_cpu(device: str) -> bool:
    return device.startswith("cpu:")


class Origin(NamedTuple):
    """A node of the user's model."""

    name: str
    operator: str


@dataclass(frozen=True)
class Fault:
    """A reason to keep some nodes off a device, or with none named, all."""

    device: str
    cause: str
    """absent, unsupported, budget, build, memory or run."""
    why: str = field(compare=False)
    """A sentence that names the device."""
    nodes: tuple[str, ...] = ()
    held: tuple[str, ...] = field(default=(), compare=False)
    """Those that were on the device at the time."""


class FaultError(DeviceError):
    """Devices have failed in ways that another placement may avoid."""

    def __init__(self, *faults: Fault) -> None:
        super().__init__(faults[0].why)
        self.faults = faults


@dataclass(frozen=True)
class Buffer:
    """Memory that launches read and write.

    input, output: the caller's array at position `source`, which any CPU device uses in place.
    sizes: the call's table of sizes, which follows its outputs.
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
    """Runs `tasks` tasks of one function. It writes the first `writes` of its buffers."""

    symbol: str
    buffers: Sequence[int]
    writes: int
    tasks: Size = 1
    """On a GPU, blocks."""
    scratch: Size = 0
    """Bytes for each thread."""
    slot: int | None = None
    """Where a call's number of tasks is, if it varies, in the table that is its last buffer."""


@dataclass(frozen=True)
class DeviceKernel:
    name: str
    arguments: Sequence[int]
    """Positions among a launch's buffers."""
    threads: int
    source: str
    binary: bytes = b""
    """For CUDA, if there was a compiler, and for a remote CPU."""
    blocks: int = 0
    scratch: int = 0
    """These two are a launch's. A remote CPU's last argument holds its threads' scratch."""


class Work(NamedTuple):
    """What a kernel's time is estimated from."""

    products: Size = 0
    """Multiplies and adds in convolutions and matrix products."""
    others: Size = 0
    moved: Size = 0
    """Bytes read and written."""


@dataclass(frozen=True)
class Step:
    """One fused kernel, or a copy to `device`."""

    device: str
    reason: str
    origins: Sequence[Origin] = ()
    work: Work = Work()  # noqa: RUF009  (it is immutable)
    operations: Size = 0
    launches: Sequence[Launch] = ()
    copy: Sequence[int] = ()
    """The buffers that a value passes through: between two GPUs, one is on the host."""
    faults: Sequence[int] = ()
    """Which of `Plan.faults` kept it off the devices that came first."""
    workload: str = ""
    """Names what it computes and the hardware, for a tuner."""
    knobs: Mapping[str, list[Any]] = field(default_factory=dict)

    @property
    def buffers(self) -> list[int]:
        return [*self.copy, *(b for launch in self.launches for b in launch.buffers)]


@dataclass(frozen=True)
class Result:
    dtype: str
    shape: Sequence[Size]


@dataclass(frozen=True)
class Check:
    """A hidden integer result that must lie in `low..high`, or else the inputs were invalid."""

    low: Size
    high: Size
    fault: str
    """`{value}` stands for the value, and `{size}` for one more than `high`."""
    where: str

    def at(self, value: Callable[[Size], Size]) -> Check:
        return replace(self, low=value(self.low), high=value(self.high))

    def verify(self, value: int) -> None:
        if not self.low <= value <= self.high:
            raise InputError(self.about(value))

    def about(self, value: int) -> str:
        return f"{self.fault.format(value=value, size=self.high + 1)}, at {self.where}"


@dataclass(frozen=True)
class Plan:
    isa: str
    targets: Mapping[str, hardware.Cpu | hardware.Gpu]
    """What it took each GPU and remote device to be."""
    placed_by: str
    """Identifies the devices and pins that it was made for."""
    for_stream: bool
    remarks: Sequence[str]
    """About the placement as a whole."""
    faults: Sequence[Fault]
    part: str
    """The key of the part of the model that it is for; '' for the first."""
    sizing: Sizing
    continuation: Continuation | None
    input_shapes: Sequence[tuple[Size, ...]]
    results: Sequence[Result]
    """The model's outputs, and then one for each check."""
    checks: Sequence[Check]
    buffers: Sequence[Buffer]
    setup: Sequence[Launch]
    steps: Sequence[Step]
    objects: Mapping[str, bytes]
    """The CPU's machine code, by symbol."""
    kernels: Mapping[str, DeviceKernel]
    literals: Sequence[bytes]
    runner: bytes

    def at(self, value: Callable[[Size], Size]) -> Plan:
        """With `value` applied to each size."""

        def launch(x: Launch) -> Launch:
            return replace(x, tasks=value(x.tasks), scratch=value(x.scratch))

        def step(x: Step) -> Step:
            work, launches = Work(*map(value, x.work)), list(map(launch, x.launches))
            return replace(x, work=work, operations=value(x.operations), launches=launches)

        return replace(
            self,
            input_shapes=[tuple(map(value, shape)) for shape in self.input_shapes],
            results=[Result(x.dtype, list(map(value, x.shape))) for x in self.results],
            checks=[check.at(value) for check in self.checks],
            buffers=[replace(x, size=value(x.size)) for x in self.buffers],
            steps=list(map(step, self.steps)),
        )

    def encode(self) -> tuple[dict[str, Any], list[bytes]]:
        content = asdict(replace(self, objects={}, literals=(), runner=b""))
        del content["literals"], content["runner"]
        content["objects"] = list(self.objects)
        content["targets"] = {name: hardware.encode(x) for name, x in self.targets.items()}
        binaries = [kernel.pop("binary") for kernel in content["kernels"].values()]
        return content, [self.runner, *self.objects.values(), *binaries, *self.literals]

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
            "objects": {symbol: next(rest) for symbol in content["objects"]},
            "kernels": {
                k: DeviceKernel(**x, binary=next(rest)) for k, x in content["kernels"].items()
            },
            "literals": list(rest),
        }
        return Plan(**content | typed)
