"""A compiled operator is written as a plan, so that the executor runs it as it does a model."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from schedules import hardware
from tvmsched.codegen import gpu, parallel, runner, tracing
from tvmsched.errors import DeviceError
from tvmsched.runtime.devices.base import Device
from tvmsched.runtime.formats.library import Code, Entry
from tvmsched.runtime.host import native
from tvmsched.runtime.plan import HOST, Buffer, Kernel, Launch, Plan, Step, is_cpu
from tvmsched.runtime.plan.sizes import Size, evaluate
from tvmsched.runtime.plan.sizing import Sizing, Values


class OperatorPlanner:
    def __init__(self, code: Code, entry: Entry, device: Device) -> None:
        self._code, self._entry, self._device = code, entry, str(device)
        self._trace = tracing.tracer(code, entry) if code.kind == "cuda" else None
        self._binaries = code.binaries or gpu.binaries(code.source, device)
        self._plans: dict[str, Plan] = {}

    def plan(self, arguments: Sequence[Any], variables: Mapping[str, Any]) -> tuple[Plan, Values]:
        """Return the plan for a call, and its table's values. Calls share plans if they can."""
        entry, traced = self._trace(arguments) if self._trace else (self._entry, {})
        if (key := repr(entry.launches) if self._trace else "") not in self._plans:
            self._plans.setdefault(key, self._write(entry))
        plan, known = self._plans[key], {**variables, **traced}
        numbers = {name: evaluate(x, known) for name, x in plan.sizing.formulas.items()}
        words = {
            k: native.word(float(x) if k.startswith("float") else int(x))
            for k, x in numbers.items()
        }
        return plan, Values({}, words)

    def _write(self, entry: Entry) -> Plan:
        formulas: dict[str, Size] = {}

        def named(size: Size, dtype: str = "int64") -> str:
            formulas[name := f"{dtype} {len(formulas)}"] = size
            return name

        def sized(sizes: Sequence[Size]) -> list[Size]:
            return [size if isinstance(size, int) else named(size) for size in sizes]

        code, device, count = self._code, self._device, len(entry.parameters)
        buffers = [Buffer("input", 0, i, HOST if is_cpu(device) else device) for i in range(count)]
        buffers += [Buffer("temporary", size, device=device) for size in sized(entry.temporaries)]
        kernels, launches = {}, []
        if code.kind == "cpu":
            tensors = [
                [named(x.variable, x.dtype), x.dtype]
                if x.variable
                else [i, x.dtype, sized(x.shapes[0])]
                for i, x in enumerate(entry.parameters)
            ]
            objects = [*code.objects, *_thread_pool_for(code, entry)]
            kernels[entry.name] = Kernel(entry.name, "", objects, tensors)
            launches.append(
                Launch(entry.name, range(count), 0, 2)
            )  # its own loops take any threads
        for number, each in enumerate(entry.launches):
            used = [x for x, dtype in each["arguments"] if dtype is None]
            arguments = [
                used.index(x) if dtype is None else [named(x, dtype), dtype]
                for x, dtype in each["arguments"]
            ]
            block, (tasks, *grid) = sized(each["threads"]), sized(each["blocks"])
            kernels[str(number)] = Kernel(
                each["kernel"], code.source, self._binaries, arguments, block, grid
            )
            launches.append(Launch(str(number), used, 0, tasks))
        return Plan(
            buffers,
            [Step(device, launches=[launch]) for launch in launches],
            Sizing((), formulas, table=list(formulas)),
            runner.compile_runner(hardware.host_cpu().isa) if is_cpu(device) else b"",
            kernels=kernels,
            inputs=[parameter.name for parameter in entry.parameters],
        )


def _thread_pool_for(code: Code, entry: Entry) -> list[bytes]:
    """Return the object that sends the code's parallel loops to our threads, if it has any."""
    if any(b"TVMBackendParallelBarrier" in each for each in code.objects):
        raise DeviceError(
            f"{entry.name} has a barrier inside a parallel loop: make it two parallel loops"
        )
    is_parallel = any(b"TVMBackendParallelLaunch" in each for each in code.objects)
    return [parallel.compile_launch(hardware.INSTRUCTION_SETS[code.isa])] if is_parallel else []
