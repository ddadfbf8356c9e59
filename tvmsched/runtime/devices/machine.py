"""The devices that a model may use, as they are here: their threads, and which of them compete."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

from tvmsched.errors import InputError
from tvmsched.runtime import devices
from tvmsched.runtime.host import cpu
from tvmsched.runtime.plan import HOST, is_cpu

Threads = int | Mapping[Any, int] | None


class Machine:
    def __init__(self, working: Iterable[str], others: Iterable[str], threads: Threads) -> None:
        """`working` may be given kernels. The `others` are the host and the fallback."""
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
        self._holds = [device._hold() for device in asked.values()]
        self.absences = {name: why for name, x in asked.items() if (why := x.why_absent)}
        self.targets = {name: t for name, x in asked.items() if (t := x._describe())}
        """What the schedules know of each device but this machine's CPUs."""

        wanted = sum(self.threads(name) for name in working if is_cpu(name))
        self._processors = {}
        for name in self.devices:
            if is_cpu(name):
                is_apart = name in working and wanted <= cpu.usable_cores()
            else:
                is_apart = name in self.absences or self.devices[name]._is_accelerator
            self._processors[name] = name if is_apart else HOST

    def threads(self, device: str) -> int:
        if is_cpu(device):
            return self._threads.get(device, self._default)
        return getattr(self.targets[device], "cores", 1)

    def processor(self, device: str) -> str:
        """The same for devices that share cores, so that they gain nothing by working at once."""
        return self._processors[device]

    @property
    def description(self) -> object:
        return [(x, self.targets.get(x), self.threads(x), self.processor(x)) for x in self.devices]
