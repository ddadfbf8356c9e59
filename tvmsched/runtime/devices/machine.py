"""This module describes a model's devices: their threads, and which of them compete."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from typing import Any

from schedules.hardware import Cpu, Gpu, host_cpu_for
from tvmsched.errors import DeviceError, InputError
from tvmsched.runtime import devices
from tvmsched.runtime.devices.base import Stream
from tvmsched.runtime.host import cpu
from tvmsched.runtime.plan import HOST, Plan, is_cpu, layout, routing, timeline
from tvmsched.runtime.plan.sizes import Size

Threads = int | Mapping[Any, int] | None

# No driver is known to ask more of a buffer within another.
_SAFE_ALIGNMENT = 512


class Machine:
    def __init__(self, working: Iterable[str], others: Iterable[str], threads: Threads) -> None:
        """The `working` devices may be given kernels. The `others` are for falling back."""
        self.working = working = list(dict.fromkeys(working))
        self.devices = {name: devices.device(name) for name in (HOST, *working, *others)}
        self._default = cpu.thread_count(None if isinstance(threads, Mapping) else threads)
        self._threads = {}
        for name, count in threads.items() if isinstance(threads, Mapping) else ():
            if not is_cpu(device := str(devices.device(name))):
                raise InputError(f"threads= is for CPU devices, not {device}")
            self._threads[device] = cpu.thread_count(count)
        # A CPU is always there, and asking for its name starts a process.
        asked = {name: device for name, device in self.devices.items() if not is_cpu(name)}
        self._streams: dict[str, Stream] = {}
        for name in (name for name in asked if name.startswith("rpc:")):
            with contextlib.suppress(DeviceError):
                self.stream(name)  # or a tracker might give another server later
        self.absences = {name: why for name, x in asked.items() if (why := x.why_absent)}
        self.targets = {name: t for name, x in asked.items() if (t := x._describe())}
        """This is what the schedules know of each device but this machine's CPUs."""

        wanted = sum(self.threads(name) for name in working if is_cpu(name))
        self._processors: dict[str, str] = {}
        for name, found in self.devices.items():
            if is_cpu(name):
                own = name if name in working and wanted <= cpu.usable_cores() else None
            else:
                own = name if name in self.absences else found._processor_id
            self._processors[name] = own or HOST

    def stream(self, device: str) -> Stream:
        if device not in self._streams:
            self._streams[device] = self.devices[device]._stream()
        return self._streams[device]

    def stale(self) -> list[str]:
        """List the devices whose connections have been lost."""
        return [name for name, stream in self._streams.items() if stream.is_stale]

    def reconnect(self, device: str) -> bool:
        """Take a device's new stream, and return whether it has one."""
        try:
            stream = self.devices[device]._stream()
        except DeviceError:
            return False
        if target := self.devices[device]._describe():  # a tracker may have given another server
            self.targets = self.targets | {device: target}
        self._streams[device] = stream
        return True

    def threads(self, device: str) -> int:
        if is_cpu(device):
            return self._threads.get(device, self._default)
        return getattr(self.targets[device], "cores", 1)

    def host(self, precision: str | None) -> Cpu:
        """Describe this machine's CPU, with the most threads that any of its devices has."""
        threads = max(self.threads(name) for name in self.devices if is_cpu(name))
        return host_cpu_for(threads, precision)

    def processor(self, device: str) -> str:
        """Return a name that is the same for devices which gain nothing by working at once."""
        return self._processors[device]

    def limits(self, device: str) -> layout.Limits:
        try:
            stream = self.stream(device)
        except DeviceError:  # it is absent, and the plan is for another machine
            return layout.Limits(self.threads(device), _SAFE_ALIGNMENT)
        largest = stream.largest_buffer // stream.alignment * stream.alignment
        return layout.Limits(self.threads(device), stream.alignment, largest)

    def limit_blocks(self, device: str, threads: int) -> bool:
        """Have the schedules put fewer threads in a block, and return whether that is a change."""
        if isinstance(gpu := self.targets[device], Gpu) and 0 < threads < gpu.threads:
            self.targets = self.targets | {device: replace(gpu, threads=threads)}
        return gpu != self.targets[device]

    def footprints(
        self, plan: Plan, value: Callable[[Size], int], names: Iterable[str]
    ) -> dict[str, int]:
        """Return the bytes that one call of a plan holds on each of these devices."""
        if not (known := [name for name in names if name in self.devices]):
            return {}
        return self.held_by(routing.routed(plan, routing.resident(plan)), value, known)

    def held_by(
        self, plan: Plan, value: Callable[[Size], int], names: Iterable[str]
    ) -> dict[str, int]:
        """Return the footprints of a plan that is routed already."""
        uses = timeline.uses(plan, self.processor)
        arenas = {x: layout.arrange(plan, uses, value, x, self.limits(x)) for x in names}
        return {x: layout.footprint(plan, arena, value, x) for x, arena in arenas.items()}

    @property
    def description(self) -> object:
        return [(x, self.targets.get(x), self.threads(x), self.processor(x)) for x in self.devices]
