"""A record is all that is known of one case, as plain data for the report."""

from __future__ import annotations

from dataclasses import dataclass, field

OURS, EAGER, CUBLAS, COMPILED = "tvmsched", "eager", "cuBLAS", "torch.compile"
"""These name the contenders that are timed."""

PASSED, FAILED, CRASHED, TIMED_OUT = "passed", "FAILED", "CRASHED", "TIMED OUT"
CANNOT_RUN, NOT_RUN = "CANNOT RUN", "NOT RUN"
"""These are the statuses of a case. Every one but PASSED makes the kit's exit status non-zero."""

TOLERANCE = 1e-4
"""An output's error may be at most this share of its largest element."""


@dataclass(frozen=True)
class Check:
    what: str
    holds: bool
    error: float | None = None
    """A comparison has an error, which is infinite for a NaN, or for the wrong shape or dtype."""


@dataclass(frozen=True)
class Time:
    """These are the median and the quartiles of a contender's calls."""

    seconds: float
    quartiles: tuple[float, float]
    calls: int


@dataclass(frozen=True)
class Timing:
    """A timing has the contenders that took turns at the same work."""

    what: str
    times: dict[str, Time]


@dataclass(frozen=True)
class Kernel:
    """This is a step of the model's profile. A copy has no nodes."""

    seconds: float
    gflops: float
    device: str
    operators: tuple[str, ...]
    nodes: tuple[str, ...]


@dataclass
class Record:
    status: str = NOT_RUN
    why: str = "the kit was stopped before this case ended"
    seconds: float = 0
    checks: list[Check] = field(default_factory=list)
    timings: list[Timing] = field(default_factory=list)
    peer_errors: dict[str, float] = field(default_factory=dict)
    missing: dict[str, str] = field(default_factory=dict)
    """This says why each peer that has no time has none."""
    kernels: list[Kernel] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    log: str = ""
    """This is the end of what the case's processes printed."""
