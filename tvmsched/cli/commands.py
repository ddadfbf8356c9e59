"""Each subcommand is a function here, whose docstring is its help."""

from __future__ import annotations

import json
import sys
import time
import timeit
import warnings
from argparse import Namespace
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np

from schedules import hardware
from tvmsched import api
from tvmsched.cli import arrays
from tvmsched.compiler import driver
from tvmsched.errors import DeviceError, InputError
from tvmsched.model import Model
from tvmsched.partition import request
from tvmsched.runtime import devices as runtime_devices
from tvmsched.runtime.formats import saved
from tvmsched.runtime.host import cpu
from tvmsched.runtime.plan import Origin, Plan, signature

_TOLERANCE = 1e-4


def placing_of(options: Namespace, nodes: Sequence[Origin]) -> dict[str, Any]:
    """Return what the command line says of devices. The rest stays as it was saved."""
    given: dict[str, Any] = {}
    if options.devices is not None:
        names = [name.strip() for name in options.devices.split(",")]
        given["devices"] = names[0] if len(names) == 1 else names
    if options.fallback is not None:
        given["fallback"] = None if options.fallback.lower() == "none" else options.fallback
    extras = {"memory": dict(options.memory), "measure": options.measure, "costs": options.costs}
    extras |= {"exact": options.exact, "tuning": options.tuning, "precision": options.precision}
    given |= {name: value for name, value in extras.items() if value}
    if options.placement or options.pin:
        given["pin"] = {}
        for pattern, device in (*request.read_pins(options.placement, nodes), *options.pin):
            given["pin"].pop(pattern, None)  # the last one counts, and in its own place
            given["pin"][pattern] = device
    return given


def _log_compile(plan: Plan) -> None:
    """Leave a line in a log. A terminal has shown a bar instead."""
    if not sys.stderr.isatty():
        print(f"compiled {sum(bool(x.launches) for x in plan.steps)} kernels", file=sys.stderr)


def _opened(options: Namespace, **placing: Any) -> Model:
    if driver.is_saved(options.model):
        source, plans = saved.load(options.model)
    else:
        source, plans = driver.read(options.model), []
    placing = placing_of(options, source.nodes) | placing
    return api.prepare(source, plans, dict(options.shape), options.threads, _log_compile, **placing)


def _report(options: Namespace, data: Any, *lines: object) -> None:
    print(json.dumps(data, indent=2) if options.json else "\n".join(map(str, lines)))


def _describe(name: str, array: np.ndarray) -> dict[str, Any]:
    return {"name": name, "dtype": array.dtype.name, "shape": list(array.shape)}


def _line(name: str, array: np.ndarray) -> str:
    return f"{name if name.isprintable() else ascii(name)}: {array.dtype}{list(array.shape)}"


def run(options: Namespace) -> None:
    """Run a model on inputs from files."""
    model = _opened(options)
    if options.output:
        arrays.check_destination(options.output, model.output_names)
    results = model(**arrays.read_inputs(options.inputs, model.inputs))
    outputs = arrays.as_arrays(model.output_names, results)
    entries = [_describe(*pair) for pair in outputs.items()]
    if options.output:
        arrays.check_destination(options.output, list(outputs))
        arrays.write_outputs(options.output, outputs)
        lines = [_line(*pair) for pair in outputs.items()]
        data = {"outputs": entries, "file": str(options.output)}
        _report(options, data, *lines, f"wrote {options.output}")
        return
    for entry, array in zip(entries, outputs.values(), strict=True) if options.json else ():
        # JSON has no NaN or infinity, so they are spelled as strings.
        values = array.astype(object)
        if array.dtype.kind == "f":
            values[~np.isfinite(array)] = array[~np.isfinite(array)].astype(str)
        entry["values"] = values.tolist()
    lines = [
        f"{_line(name, x)}\n{np.array2string(x, threshold=100)}" for name, x in outputs.items()
    ]
    _report(options, {"outputs": entries}, *lines)


def _completed(model: Model, given: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
    """Make up the inputs that are missing, trying a few kinds until the model accepts one."""
    missing = [spec for spec in model.inputs if spec.name not in given]
    for spec in (spec for spec in missing if spec.shape is None):
        raise InputError(f"input {spec.name!r} has no declared shape: give --shape {spec.name}=...")
    faults = []
    for shapes in signature.likely_shapes(model.inputs, {k: x.shape for k, x in given.items()}):
        for integer in (1, 0):  # ones keep a mask open; zeros index anything
            pairs = ((x, s) for x, s in zip(model.inputs, shapes, strict=True) if x in missing)
            feed = given | {x.name: signature.made_up(x, shape, integer) for x, shape in pairs}
            try:
                model(**feed)
                return feed
            except InputError as error:
                faults.append(error)
    raise InputError(f"{faults[0]}; give inputs or --shape") if missing else faults[0]


def bench(options: Namespace) -> None:
    """Time a model. Inputs that are not given are made up."""
    model = _opened(options)
    timer = model.time_evaluator(options.number, options.repeat, min_repeat_ms=100)
    feed = _completed(model, arrays.read_inputs(options.inputs, model.inputs))
    seconds = timer(**feed)
    figures = {
        name: float(getattr(seconds, name)) for name in ("median", "mean", "min", "max", "std")
    }
    data: dict[str, Any] = {
        "inputs": [_describe(*pair) for pair in feed.items()],
        "threads": model.threads,
        "seconds": figures,
    }
    lines: list[object] = [_line(*pair) for pair in feed.items()]
    profile = model.profile(**feed) if options.profile or options.trace else None
    if profile is not None and options.profile:
        lines.append(profile)
        data["kernels"] = list(map(asdict, profile))
    if profile is not None and options.trace:
        _spare_model(options, options.trace)
        profile.save_trace(options.trace)
        lines.append(f"wrote {options.trace}")
    summary = (
        f"{seconds.median * 1e3:.3f} ms a call ({seconds.min * 1e3:.3f} to "
        f"{seconds.max * 1e3:.3f} over {options.repeat} measurements), threads: {model.threads}"
    )
    _report(options, data, *lines, summary)


def _spare_model(options: Namespace, path: Path) -> None:
    if path.exists() and options.model.exists() and path.samefile(options.model):
        raise InputError(f"{path} is the model itself: choose another --output")


def compile_(options: Namespace) -> None:
    """Compile a model and save it as one file, or as a library for C programs."""
    path = options.output or options.model.parent / f"{options.model.stem}.tvms"
    if options.output:
        _spare_model(options, path)
    is_library = path.suffix.lower() == ".so"
    if not is_library and (options.bound or options.name):
        raise InputError("--bound and --name are for a library: give -o FILE.so")
    began = time.perf_counter()
    model = _opened(options, **({"state": dict(options.state)} if options.state else {}))
    if is_library:
        model.export_library(path, bounds=dict(options.bound), name=options.name)
    else:
        model.save(path)
    seconds, size = time.perf_counter() - began, path.stat().st_size
    free = [spec.name for spec in model.inputs if not spec.is_fixed]
    lines = [f"wrote {path} ({size / 1e6:.1f} MB) in {seconds:.1f} s"]
    if is_library:
        lines.append(f"wrote {path.with_suffix('.h')}")
    if free:
        lines.append(f"{', '.join(free)}: shapes are dynamic; --shape fixes them, for faster code")
    _report(options, {"file": str(path), "bytes": size, "seconds": seconds, "free": free}, *lines)


def tune(options: Namespace) -> None:
    """Search for faster kernels on each of --devices, and add them to a log for --tuning."""
    from tvmsched import tune as tuner

    log = options.output or options.model.with_suffix(".jsonl")
    for path in filter(None, (log, options.plot)):
        _spare_model(options, path)
    # Only the workers use the devices, since a tracker lends each to one process.
    model = _opened(options, devices=None, pin=None, memory=None)
    feed = _completed(model, arrays.read_inputs(options.inputs, model.inputs))
    names = [name.strip() for name in (options.devices or "cpu").split(",")]
    result = tuner.model(
        model,
        *(feed[spec.name] for spec in model.inputs),
        devices=runtime_devices.devices() if names == ["auto"] else names,
        seconds=options.seconds,
        trials=options.trials,
        cache=log,
    )
    if options.plot:
        result.plot(options.plot)
    data = {"log": str(log), "improved": len(result.settings), "seconds": result.curve}
    times = " to ".join(f"{x * 1e3:.3f} ms" for x in result.curve[:1] + result.curve[-1:])
    summary = f"{len(result.settings)} kernels improved{times and f', {times}'}"
    _report(options, data, summary, f"use them with --tuning {log}")


def plan(options: Namespace) -> None:
    """Show where each step of a model runs, and why."""
    model = _opened(options)
    placement = model.intended_placement if options.intended else model.placement
    lines: list[object] = [placement]
    files = (options.picture, placement.draw), (options.output, placement.save)
    for path, write in (*files, (options.save_costs, lambda path: model.costs.save(path))):
        if path:
            _spare_model(options, path)
            write(path)
            lines.append(f"wrote {path}")
    fields = "nodes", "operators", "reason", "bytes_copied", "seconds"
    steps = [
        {"device": str(x.device)} | {name: getattr(x, name) for name in fields} for x in placement
    ]
    _report(options, steps, *lines)


def check(options: Namespace) -> None:
    """Check a model's answers on its devices, and time it. Falling back is a failure."""
    model = _opened(options)
    feed = _completed(model, arrays.read_inputs(options.inputs, model.inputs))
    results = arrays.as_arrays(model.output_names, model(**feed))
    model.wait()
    calls, seconds = timeit.Timer(lambda: model(**feed)).autorange()
    for step in (step for step in model.placement if step.reason.startswith("fallback")):
        raise DeviceError(f"{step.nodes[0]!r} ran on {step.device} as a {step.reason}")
    if options.expected:
        expected = arrays.read_outputs(options.expected, list(results))
    else:
        on_cpu = _opened(options, devices=None, pin=None, memory=None, fallback="cpu")
        expected = list(arrays.as_arrays(model.output_names, on_cpu(**feed)).values())
    error = max(map(arrays.difference, results.values(), expected), default=0.0)
    against = str(options.expected or "the CPU")
    if error > _TOLERANCE:
        raise DeviceError(f"the outputs differ from {against} by {error:.1e} of the largest")
    used = {str(step.device): step.device.name for step in model.placement if step.nodes}
    data = {"devices": used, "error": error, "seconds": seconds / calls}
    lines = [f"{name}: {product}" for name, product in used.items()]
    summary = f"within {error:.1e} of {against}; {seconds / calls * 1e3:.3f} ms a call"
    _report(options, data, *lines, summary)


def _is_loopback(host: str) -> bool:
    return host == "localhost" or host.startswith("127.")


def serve(options: Namespace) -> None:
    """Lend this machine's devices to others, over TVM's RPC."""
    from tvmsched.cli import server

    if bool(options.tracker) != bool(options.key):
        raise InputError("--tracker and --key go together")
    listener = server.listen(options.host, options.port)
    host, port = listener.getsockname()
    if not _is_loopback(host):
        warnings.warn(
            f"any client that can reach {host}:{port} can run any code as this user; "
            "an SSH tunnel to the default address is safer",
            stacklevel=1,
        )
    elif options.tracker and not _is_loopback(options.tracker[0]):
        warnings.warn(
            f"the tracker will send clients to {host}:{port}, which from another machine takes an "
            "SSH tunnel to that port; or give --host an address that they can reach",
            stacklevel=1,
        )
    where = "{}:{}/{}".format(*options.tracker, options.key) if options.key else f"{host}:{port}"

    def announce() -> None:
        data = {"host": host, "port": port, "device": f"rpc://{where}/cpu:0"}
        print(json.dumps(data) if options.json else f"serving {data['device']}", flush=True)

    server.serve(listener, options.threads, options.tracker, options.key, announce)


def devices(options: Namespace) -> None:
    """List the devices that are present, and why others are not."""
    target, cores = hardware.host_cpu(), cpu.thread_count(None)
    isa = target.isa
    processor = (
        f"{isa.machine} {isa.name}, {cores} cores, {isa.registers} registers of "
        f"{isa.vector_bytes * 8} bits, L1 {target.l1_bytes >> 10} KiB, "
        f"L2 {target.l2_bytes >> 10} KiB"
    )
    present = runtime_devices.devices()
    entries = [
        {"name": str(x), "present": True, "about": processor if x.kind == "cpu" else x.name}
        | x.limits
        for x in present
    ]
    absent = [kind() for kind in runtime_devices.KINDS if kind() not in present]
    entries += [
        {"name": str(x), "present": False, "about": f"absent: {x.why_absent}"} for x in absent
    ]
    _report(options, entries, *(f"{entry['name']:9} {entry['about']}" for entry in entries))
