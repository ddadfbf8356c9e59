"""This module provides `compile` and `load`."""

from __future__ import annotations

import copyreg
import inspect
import io
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from tvmsched.codegen import cache
from tvmsched.compiler import driver
from tvmsched.compiler.calibration import Calibrator
from tvmsched.errors import InputError
from tvmsched.model import Model
from tvmsched.model.specialiser import Specialiser
from tvmsched.partition import request
from tvmsched.partition.placer import Constraints
from tvmsched.runtime.devices.machine import Threads
from tvmsched.runtime.formats import archive, saved
from tvmsched.runtime.plan import HOST, Plan, signature

_AS_SAVED: Any = object()


def compile(
    model: Any,
    *,
    shapes: Mapping[str, Sequence[int]] | None = None,
    devices: Any = None,
    pin: Any = None,
    memory: Mapping[Any, int | float | str] | None = None,
    measure: bool = False,
    costs: Any = None,
    fallback: Any = "cpu",
    exact: bool = False,
    tuning: Any = None,
    threads: Threads = None,
    state: Mapping[str, str] | None = None,
    precision: str | None = None,
) -> Model:
    """Compile ONNX, an exported PyTorch program, Relay, Relax or a builder's computation.

    `shapes` fixes the inputs that have dynamic shapes; otherwise the first call compiles code that
    serves every size. `pin` maps globs on node names, or "op:" and a type, to devices.
    Other nodes go where they cost least among `devices`, within the budgets in `memory`. Costs
    are estimated, timed if `measure`, or given in `costs`. What a device can't do goes to
    `fallback` with a warning, or with None raises DeviceError. `exact` turns off Winograd's
    convolutions, which round more and may spread a NaN. `tuning` is a tuner's log or result.
    `threads` defaults to the usable physical cores, and may be given for each CPU device. `state`
    maps inputs to the outputs that replace them in a session, and may have `*` in both. With a
    `precision` of "float16", "bfloat16" or "tf32", float32 matmuls and convolutions may round
    their factors to that type, to use a GPU's tensor cores or a CPU's bfloat16 instructions.
    """
    source = driver.read(model)
    own = source.request.pins  # a function's annotations, which `pin` may overrule
    asked = request.updated(saved.Request(), source.nodes, pin=pin)
    source = replace(source, request=replace(asked, pins=(*own, *asked.pins)))
    others = {
        "memory": memory,
        "measure": measure,
        "costs": costs,
        "exact": exact,
        "tuning": tuning,
        "state": state,
        "precision": precision,
    }
    return prepare(source, (), shapes, threads, devices=devices, fallback=fallback, **others)


def check_options(taker: str, options: Iterable[str], *own: str) -> None:
    """Refuse the options that a front door can't hand on to `compile`, and that aren't its own."""
    known = [
        x
        for x in (*inspect.signature(compile).parameters, *own)
        if x not in ("model", "shapes", "state")
    ]
    for name in (x for x in options if x not in known):
        raise InputError(f"{taker} has no option {name!r}, but: {', '.join(known)}")


def load(
    path: str | os.PathLike[str],
    *,
    devices: Any = _AS_SAVED,
    pin: Any = _AS_SAVED,
    memory: Any = _AS_SAVED,
    measure: Any = _AS_SAVED,
    costs: Any = _AS_SAVED,
    fallback: Any = _AS_SAVED,
    exact: Any = _AS_SAVED,
    tuning: Any = _AS_SAVED,
    threads: Threads = None,
    state: Any = _AS_SAVED,
    precision: Any = _AS_SAVED,
) -> Model:
    """Open a file written by `Model.save`. It holds machine code, so it must be one you trust.

    Code that another release made, or that this machine can't use, is rebuilt. Those of
    `compile`'s arguments that are given replace the saved ones.
    """
    given = {"devices": devices, "pin": pin, "fallback": fallback, "exact": exact}
    given |= {"memory": memory, "measure": measure, "costs": costs, "tuning": tuning}
    given |= {"state": state, "precision": precision}
    changes = {name: value for name, value in given.items() if value is not _AS_SAVED}
    return prepare(*saved.load(archive.as_path(path)), None, threads, **changes)


def prepare(
    source: saved.Source,
    plans: Sequence[Plan],
    shapes: Mapping[str, Sequence[int]] | None,
    threads: Threads,
    on_compiled: driver.Listener = lambda plan: None,
    **placing: Any,
) -> Model:
    """Return the model of a source. `placing` has those of `compile`'s arguments that change."""
    if shapes is not None:
        source = replace(source, inputs=signature.fix_shapes(source.inputs, shapes))
    if "state" in placing and (placing["state"] is not None or source.state):
        from tvmsched.frontends.onnx.state import paired

        source, plans = replace(source, state=paired(source, placing["state"])), ()
    source = replace(source, request=request.updated(source.request, source.nodes, **placing))
    constraints = Constraints(source.request, source.nodes, threads)
    speeds = Calibrator(source, constraints.machine)
    compile_for = driver.compiler(source, speeds, on_compiled)
    cpu = constraints.machine.host(source.request.precision)
    usable = [x for x in plans if x.isa == cpu.isa.name and x.cores >= cpu.cores]
    return Model(
        source,
        Specialiser(source, constraints, compile_for, usable),
        speeds,
        threads,
        driver.declared,
        lambda changed: prepare(changed, (), None, threads),
    )


def on_one_device(
    source: saved.Source, device: str, threads: Threads = None, **placing: Any
) -> Model:
    """Compile for a front door that compiles each operator when it is called."""
    pin = None if device == HOST else {"*": device}
    return prepare(source, (), None, threads, pin=pin, **placing)


def _pickle(model: Model) -> tuple[Callable[..., Model], tuple[bytes, Threads]]:
    saved.write(data := io.BytesIO(), model._source, model._specialiser.plans())
    return _unpickle, (data.getvalue(), model._threads)


def _unpickle(data: bytes, threads: Threads) -> Model:
    """Rebuild a pickled model. Pickles name this function, so it must stay."""
    file = archive.Spool([cache.folder(), None]).add(data).file
    file.name = "the pickled model"
    return prepare(*saved.read(file), None, threads)


copyreg.pickle(Model, _pickle)
