"""These classes hold what the schedules know of a CPU (vector unit, caches) and of a GPU."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import os
import platform
import re
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from tvmsched.errors import DeviceError


@dataclass(frozen=True)
class InstructionSet:
    """This is a level of an architecture. Code built for a level runs on any CPU that has it."""

    name: str
    machine: str
    llvm_cpu: str
    vector_bytes: int
    registers: int
    features: tuple[str, ...] = ()
    """The CPU must have these features, as NumPy names them."""
    dot: int = 0
    """One instruction adds this many integer products into each lane."""
    llvm_extras: tuple[str, ...] = ()
    rounds: bool = False
    """Products of float32 round their factors to bfloat16, so this is used only when asked for."""

    @property
    def has_tiles(self) -> bool:
        return "AMX-TILE" in self.features


_AVX2 = ("AVX2", "FMA3", "F16C")
_AVX512 = (*_AVX2, "AVX512F", "AVX512CD", "AVX512BW", "AVX512DQ", "AVX512VL")
_VNNI = (*_AVX512, "AVX512VNNI")
_BF16 = (*_VNNI, "AVX512BF16"), 4, ("+avx512vnni", "+avx512bf16")
_AMX = (*_BF16[0], "AMX-TILE"), 4, (*_BF16[2], "+amx-tile", "+amx-int8", "+amx-bf16")
_I8MM = ("ASIMDDP", "I8MM"), 8, ("+dotprod", "+i8mm")
# Linux tells of I8MM, which NumPy doesn't ask about, in this bit of this auxiliary value.
_HWCAP2, _HWCAP2_I8MM = 26, 1 << 13
# These are the system call arch_prctl, its request for a process's leave to use some registers,
# and the number of AMX's. Every CPU that has those multiplies bytes and bfloat16 in them.
_ASK_FOR_TILES = 158, 0x1023, 18
_ROUNDING = {"amx": "amxbf16", "avx512vnni": "avx512bf16"}
FEWEST_CORES = 4
"""Kernels are divided for at least so many cores, so that most machines get the same code."""

# Best first within each architecture.
INSTRUCTION_SETS = {
    isa.name: isa
    for isa in (
        InstructionSet("amxbf16", "x86_64", "x86-64-v4", 64, 32, *_AMX, rounds=True),
        InstructionSet("amx", "x86_64", "x86-64-v4", 64, 32, *_AMX),
        InstructionSet("avx512bf16", "x86_64", "x86-64-v4", 64, 32, *_BF16, rounds=True),
        InstructionSet("avx512vnni", "x86_64", "x86-64-v4", 64, 32, _VNNI, 4, ("+avx512vnni",)),
        InstructionSet("avx512", "x86_64", "x86-64-v4", 64, 32, _AVX512, 2),
        InstructionSet("avx2", "x86_64", "x86-64-v3", 32, 16, _AVX2, 2),
        InstructionSet("sse2", "x86_64", "x86-64", 16, 16, (), 2),
        InstructionSet("i8mm", "aarch64", "generic", 16, 32, *_I8MM),
        InstructionSet("sdot", "aarch64", "generic", 16, 32, ("ASIMDDP",), 4, ("+dotprod",)),
        InstructionSet("neon", "aarch64", "generic", 16, 32),
    )
}


@dataclass(frozen=True)
class Cpu:
    """This class describes a CPU to schedule for, which need not be this machine's."""

    isa: InstructionSet
    l1_bytes: int = 32 << 10
    l2_bytes: int = 512 << 10
    cores: int = 1
    """Kernels get tasks enough for so many threads. Their results must not depend on it."""
    multiplies: int = 2
    """A core starts this many multiply-adds of whole vectors in a cycle."""

    def lanes(self, element_bytes: int) -> int:
        return max(1, self.isa.vector_bytes // element_bytes)

    def without_tiles(self) -> Cpu:
        """Return this CPU less AMX, which a process must ask Linux for before it runs such code."""
        return replace(self, isa=INSTRUCTION_SETS["avx512vnni"]) if self.isa.has_tiles else self

    @property
    def has_many_cores(self) -> bool:
        return self.cores > FEWEST_CORES

    def shares_out(self, tasks: int) -> bool:
        """Return whether so many equal tasks leave few of many cores idle in the last round."""
        return not self.has_many_cores or -tasks % self.cores * 6 <= tasks


@dataclass(frozen=True)
class TensorCore:
    """This is one of PTX's `mma` instructions, by which a warp multiplies two small matrices."""

    operands: str
    """This is float16, bfloat16 or tf32, which are summed in float32, or int8, summed in int32."""
    shape: tuple[int, int, int]
    """These are the rows, the columns and the length of the sum."""
    since: int
    """This is the first compute capability that has it."""
    speed: int
    """It does about this many multiply-adds in the time of one in float32, on most cards."""


# Best first for each type.
TENSOR_CORES = (
    TensorCore("float16", (16, 8, 16), 80, 6),
    TensorCore("float16", (16, 8, 8), 75, 4),
    TensorCore("bfloat16", (16, 8, 16), 80, 6),
    TensorCore("tf32", (16, 8, 8), 80, 3),
    TensorCore("int8", (16, 8, 32), 80, 12),
    TensorCore("int8", (8, 8, 16), 75, 8),
)
PRECISIONS = ("float16", "bfloat16", "tf32")
WARP = 32
STATIC_SHARED_BYTES = 48 << 10
"""A CUDA kernel that needs more shared memory than this must ask for it at each launch."""


@dataclass(frozen=True)
class Gpu:
    """This class describes a GPU to schedule for."""

    kind: str
    threads: int = 256
    """A block gets at most this many threads."""
    units: int = 64
    """The GPU has this many multiprocessors, or compute units."""
    lacks: tuple[str, ...] = ()
    """The GPU can't compute in these dtypes."""
    capability: int = 75
    """This is CUDA's compute capability, as 86 for sm_86. OpenCL ignores it."""
    shared_bytes: int = STATIC_SHARED_BYTES
    """A block gets at most this much shared memory."""
    registers: int = 64 << 10
    """The threads on one multiprocessor share this many registers."""
    is_cpu: bool = False
    """It is an OpenCL device that runs a block's threads one after another on a CPU's core."""

    @staticmethod
    def absent(kind: str) -> Gpu:
        """Describe the least GPU of a kind that is in common use."""
        return Gpu(kind) if kind == "cuda" else Gpu(kind, shared_bytes=32 << 10)

    @property
    def has_async_copy(self) -> bool:
        return self.kind == "cuda" and self.capability >= 80

    def tensor_core(self, operands: str | None) -> TensorCore | None:
        rows = TENSOR_CORES if self.kind == "cuda" else ()
        return next(
            (x for x in rows if x.operands == operands and x.since <= self.capability), None
        )

    def runs(self, other: object) -> bool:
        """Return whether kernels that were scheduled for an absent GPU, `other`, run on this."""
        needs = ("threads", "capability", "shared_bytes")
        is_enough = (getattr(self, x) >= getattr(other, x) for x in needs)
        return other == Gpu.absent(self.kind) and all(is_enough)


def encode(target: Cpu | Gpu) -> dict[str, Any]:
    return vars(target) | ({"isa": target.isa.name} if isinstance(target, Cpu) else {})


def summary(target: Cpu | Gpu) -> str:
    if isinstance(target, Cpu):
        vectors = target.without_tiles().isa.name
        return f"{vectors}, L1 {target.l1_bytes >> 10} KiB, L2 {target.l2_bytes >> 10} KiB"
    return f"{target.kind}, {target.units} units of {target.threads} threads"


def decode(fields: dict[str, Any]) -> Cpu | Gpu:
    if "isa" in fields:
        return replace(Cpu(**fields), isa=INSTRUCTION_SETS[fields["isa"]])
    return replace(Gpu(**fields), lacks=tuple(fields["lacks"]))


def host_machine() -> str:
    machine = platform.machine().lower()
    return {"amd64": "x86_64", "arm64": "aarch64"}.get(machine, machine)


@functools.cache
def _host_features() -> set[str]:
    # NumPy asks both CPUID and the OS. LLVM's name for the CPU would not do: virtual
    # machines hide features that the model implies.
    from numpy._core._multiarray_umath import __cpu_features__ as present

    linux = host_machine() if platform.system() == "Linux" else None
    asked = {
        "I8MM": linux == "aarch64" and ctypes.CDLL(None).getauxval(_HWCAP2) & _HWCAP2_I8MM,
        "AMX-TILE": linux == "x86_64" and ctypes.CDLL(None).syscall(*_ASK_FOR_TILES) == 0,
    }
    return {name for name, is_there in (present | asked).items() if is_there}


def _runs_here(isa: InstructionSet) -> bool:
    return isa.machine == host_machine() and _host_features().issuperset(isa.features)


@functools.cache
def host_instruction_sets() -> tuple[InstructionSet, ...]:
    """Return the levels that this machine can run and that round nothing, best first."""
    return tuple(isa for isa in INSTRUCTION_SETS.values() if _runs_here(isa) and not isa.rounds)


@functools.cache
def _host_caches() -> dict[str, int]:
    sizes = {}
    for entry in Path("/sys/devices/system/cpu/cpu0/cache").glob("index*"):
        try:
            level, kind, size = ((entry / f).read_text().strip() for f in ("level", "type", "size"))
            kibibytes = int(size.removesuffix("K"))
        except (OSError, ValueError):
            continue
        if level in ("1", "2") and kind != "Instruction" and kibibytes > 0:
            sizes[f"l{level}_bytes"] = kibibytes << 10
    return sizes


@functools.cache
def _is_zen4() -> bool:
    """Return whether this is of AMD's family 25, which takes a vector of 512 bits in two halves."""
    with contextlib.suppress(OSError), open("/proc/cpuinfo", "rb") as stream:
        return bool(re.search(rb"AuthenticAMD\s+cpu family\s*: 25\n", stream.read(256)))
    return False


def host_cpu() -> Cpu:
    """Return this CPU with its best instruction set, unless TVMSCHED_CPU_ISA names a lesser one.

    Caches that the OS doesn't describe get typical sizes.
    """
    usable = {isa.name: isa for isa in host_instruction_sets()}
    if not usable:
        raise DeviceError(f"tvmsched runs on x86_64 and aarch64, not {host_machine()}")
    name = os.environ.get("TVMSCHED_CPU_ISA", "").lower() or next(iter(usable))
    if name not in usable:
        raise DeviceError(f"TVMSCHED_CPU_ISA is {name!r}, but this CPU has {', '.join(usable)}")
    is_halved = usable[name].vector_bytes == 64 and _is_zen4()
    return Cpu(usable[name], multiplies=1 if is_halved else 2, **_host_caches())


def host_cpu_for(threads: int, precision: str | None = None) -> Cpu:
    """Return this CPU as the schedules see it, for work on so many threads in a precision."""
    cpu = host_cpu()
    rounding = INSTRUCTION_SETS.get(_ROUNDING.get(cpu.isa.name, ""), cpu.isa)
    rounds = precision == "bfloat16" and _runs_here(rounding)
    return replace(cpu, isa=rounding if rounds else cpu.isa, cores=max(threads, FEWEST_CORES))
