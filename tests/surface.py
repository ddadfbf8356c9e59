"""Lists every public name and signature. To record additions: python -m tests.surface"""

import argparse
import enum
import importlib
import inspect
from pathlib import Path

from tvmsched import cli

RECORD = Path(__file__).with_name("surface.txt")
MODULES = """
    schedules topi_ext topi_ext.sparse tvmsched tvmsched.builder tvmsched.eager tvmsched.llm
    tvmsched.onnx_backend tvmsched.ort tvmsched.ort.capi.onnxruntime_pybind11_state
    tvmsched.partition tvmsched.relay tvmsched.relay.annotation
    tvmsched.relay.backend.compile_engine
    tvmsched.relay.graph_executor tvmsched.relay.ir_pass tvmsched.relay.nn tvmsched.tc tvmsched.te
    tvmsched.tune
""".split()
# TVM 0.8's reference describes these, and their signatures are those that it gives.
CLASSIC = """
    . .contrib .ir .nd .relay .relay.annotation .relay.frontend .relay.image .relay.nn
    .relay.transform .relay.vision .runtime .target .transform
""".split()
# Users get these from calls, and have no need of their names.
RETURNED = {
    "model.placement": "tvmsched.partition.placement.Placement",
    "model.placement[i]": "tvmsched.partition.steps.PlacedStep",
    "model.profile()": "tvmsched.model.profile.Profile",
    "model.session()": "tvmsched.model.session.Session",
    "model.inputs[i]": "tvmsched.runtime.plan.signature.Input",
    "onnx_backend.prepare()": "tvmsched.onnx_backend.Prepared",
    "s[C]": "schedules.stages.stage.Stage",
    "solve()": "tvmsched.partition.solver.Solution",
    "sparse.array()": "topi_ext.sparse.CSRArray",
    "sparse.placeholder()": "topi_ext.sparse.CSRPlaceholder",
    "compile_engine.get()": "tvmsched.relay.backend.compile_engine.CompileEngine",
    "engine.lower()": "tvmsched.relay.backend.compile_engine.CachedFunc",
    "eager.jit()": "tvmsched.eager.tracing.Jitted",
}
# Users get these from functions too, so their constructors may change.
_MADE_FOR_USERS = """
    Array Builder Computation Device Model Module Op Operator Report Result Schedule Shape
    Generation LanguageModel Placements Session
    IOBinding ModelMetadata NodeArg OrtValue RunOptions SessionOptions
""".split()


def _is_ours(value):
    home = getattr(value, "__module__", None) or ""
    return home.partition(".")[0] in ("schedules", "topi_ext", "tvmsched")


def _signature(function):
    def plain(x):
        default = ... if type(x.default) is object else x.default
        return x.replace(annotation=x.empty, default=default)

    return str(inspect.Signature(list(map(plain, inspect.signature(function).parameters.values()))))


def _described(name, value):
    if not inspect.isclass(value):
        yield name + (_signature(value) if inspect.isfunction(value) and _is_ours(value) else "")
        return
    is_made = value.__name__ in _MADE_FOR_USERS or issubclass(value, BaseException | enum.Enum)
    yield name + (_signature(value) if _is_ours(value) and not is_made else "")
    yield from _members(name, value)


def _members(name, value):
    fields = [x for base in value.__mro__ if _is_ours(base) for x in inspect.get_annotations(base)]
    members = {*fields, *(x for base in value.__mro__ if _is_ours(base) for x in vars(base))}
    for member in sorted(x for x in members if x[0] != "_" or x == "__call__"):
        found = getattr(value, member, None)
        yield f"{name}.{member}" + (_signature(found) if inspect.isfunction(found) else "")


def of_module(name):
    module = importlib.import_module(name)
    return [
        x
        for each in sorted(module.__all__)
        for x in _described(f"{name}.{each}", getattr(module, each))
    ]


def lines():
    found = [line for name in MODULES for line in of_module(name)]
    for name, path in RETURNED.items():
        home, _, own = path.rpartition(".")
        found += _members(name, getattr(importlib.import_module(home), own))
    for name in (f"tvmsched.classic{x}".rstrip(".") for x in CLASSIC):
        found += (f"{name}.{each}" for each in sorted(importlib.import_module(name).__all__))
    (commands,) = (x for x in cli._parser()._actions if isinstance(x, argparse._SubParsersAction))
    for name, parser in commands.choices.items():
        found += (
            f"tvmsched {name} {x}" for action in parser._actions for x in action.option_strings
        )
    return found


def recorded(*, of_pytorch):
    return [
        x for x in RECORD.read_text().splitlines() if x.startswith("tvmsched.pytorch") == of_pytorch
    ]


if __name__ == "__main__":
    RECORD.write_text("\n".join([*lines(), *of_module("tvmsched.pytorch"), ""]))
