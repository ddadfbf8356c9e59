"""This module is the backend of `torch.compile`."""

from __future__ import annotations

import functools
import inspect
import sys
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch._dynamo.backends.common import aot_autograd

from tvmsched import api
from tvmsched.errors import InputError, UnsupportedError
from tvmsched.frontends.pytorch import graphs
from tvmsched.frontends.pytorch.decompositions import decompositions
from tvmsched.model import Model
from tvmsched.partition.request import Matcher
from tvmsched.pytorch import strides
from tvmsched.pytorch.segments import Cut
from tvmsched.runtime.formats.saved import Source
from tvmsched.runtime.plan import Origin

# What `torch.compile` wraps a function in. PyTorch tells a backend neither the model that a graph
# is from nor, when models share a graph, which is running, but this function's frame has both.
_WRAPPER = "compile_wrapper"


def _version_hint() -> str:
    return f"tvmsched supports PyTorch 2.13 and 2.14, and this is {torch.__version__}"


def _caller() -> Mapping[str, Any]:
    """Return the variables of the innermost wrapper that is running, or none if there is none."""
    frame: Any = sys._getframe()
    while frame and frame.f_code.co_name != _WRAPPER:
        frame = frame.f_back
    return frame.f_locals if frame else {}


def _closure(compiled: Any) -> Mapping[str, Any]:
    """Return the variables of a compiled callable's wrapper, or none if it has no wrapper."""
    found = (getattr(compiled, x, None) for x in ("_compiled_call_impl", "_forward", "forward"))
    function = next(filter(None, found), compiled)
    is_wrapper = getattr(getattr(function, "__code__", None), "co_name", "") == _WRAPPER
    return inspect.getclosurevars(function).nonlocals if is_wrapper else {}


def _root(wrapper: Mapping[str, Any]) -> Any:
    function = wrapper.get("fn")
    return getattr(function, "__self__", getattr(function, "__wrapped__", None))


@functools.cache
def _is_wrapper_known() -> bool:
    """Check that the wrapper holds what is read from it. Nothing runs, so nothing is compiled."""
    # PyTorch wraps its own modules in one way, and users' in another.
    modules = torch.nn.Identity(), type("Probe", (torch.nn.Module,), {"forward": lambda _: 0})()
    pairs = ((x, _closure(torch.compile(x, backend="eager"))) for x in modules)
    return all("self" in wrapper and _root(wrapper) is module for module, wrapper in pairs)


def _captures(wrapper: Mapping[str, Any]) -> dict[Capture, None]:
    return vars(wrapper["self"]).setdefault("_tvmsched", {}) if "self" in wrapper else {}


def captures_of(compiled: Any) -> Sequence[Capture]:
    """Return the graphs that have run in the calls of a compiled model or function."""
    if not _is_wrapper_known():
        raise UnsupportedError(f"report can't read what torch.compile gives: {_version_hint()}")
    if not (wrapper := _closure(compiled)):
        raise InputError(f"report takes what torch.compile gives, not {type(compiled).__name__}")
    return list(_captures(wrapper))


class Capture:
    """A Capture holds one graph of a model, and the graph of its gradient if one is needed."""

    def __init__(self, module: Any, options: Mapping[str, Any]) -> None:
        self.cuts: list[Cut] = []
        self._options, self._is_checked = dict(options), False
        self._is_frozen = self._options.pop("frozen", False)
        root = _root(wrapper := _caller())
        # A backend that is called directly has no wrapper to find.
        self._needs_wrapper, self._had_wrapper = torch.compiler.is_compiling(), bool(wrapper)
        named = root.named_modules() if isinstance(root, torch.nn.Module) else ()
        self._paths = {id(each): path for path, each in named}
        self._is_whole = not getattr(
            getattr(module, "compile_subgraph_reason", None), "graph_break", True
        )
        self._nodes: list[Origin] = []

    def forward(self, module: Any, examples: Sequence[Any]) -> Callable[..., Any]:
        return self._cut(module, ())

    def inference(self, module: Any, examples: Sequence[Any]) -> Callable[..., Any]:
        return self._cut(
            module, torch._guards.TracingContext.get().fw_metadata.static_input_indices
        )

    def _cut(self, module: Any, static: Sequence[int]) -> Callable[..., Any]:
        calls_ = (x for x in module.graph.nodes if x.op == "call_function")
        self._nodes += (graphs.origin(node, self._paths) for node in calls_)
        how = self._compile, self._is_on_host, self._is_frozen is True
        self.cuts.append(cut := Cut(module, static, self._paths, *how))

        def run(given: list[Any]) -> Any:
            return cut.run(*given)

        vars(run)["_boxed_call"] = True
        return run

    def _is_on_host(self) -> bool:
        devices, pins = self._options.get("devices") or [], self._options.get("pin") or {}
        named = list(devices) if isinstance(devices, list | tuple) else [devices]
        named += pins.values() if isinstance(pins, Mapping) else ()  # `enter` refuses any other
        return all(str(each).startswith("cpu") for each in named)

    def _compile(self, source: Source, home: str, threads: int) -> Model:
        """Compile a segment whose tensors are on `home`, with the pins that match in it."""
        pins, matcher = self._options.get("pin") or {}, Matcher(source.nodes)
        devices = self._options.get("devices") or [home, *pins.values()]
        own = {pattern: device for pattern, device in pins.items() if matcher.find(pattern)}
        options: dict[str, Any] = self._options | {"pin": own, "devices": devices}
        options["threads"] = threads if options.get("threads") is None else options["threads"]
        return api.compile(source, **options)

    def enter(self) -> None:
        """Check the options, and note that this graph has run. This comes before each call.

        An error here reaches the user as it is, not wrapped in one of PyTorch's.
        """
        known = _captures(wrapper := _caller())
        if self._needs_wrapper and not (wrapper and self._had_wrapper and _is_wrapper_known()):
            effect = "pins may match the wrong modules, and a report may lack graphs"
            message = f"cannot tell which compiled model is running, so {effect}"
            warnings.warn(f"{message}: {_version_hint()}", stacklevel=1)
        if not self._is_checked:
            self._check(is_first=not known)
        known[self], self._is_checked = None, True

    def _check(self, *, is_first: bool) -> None:
        api.check_options("the tvmsched backend", self._options, "frozen")
        if not isinstance(self._is_frozen, bool):
            raise InputError(f'"frozen" is True or False, not {self._is_frozen!r}')
        pins = self._options.get("pin") or {}
        if not (isinstance(pins, Mapping) and all(isinstance(x, str) for x in pins)):
            raise InputError('"pin" maps module paths to devices, such as {"layer4": "cuda:0"}')
        matcher = Matcher([*self._nodes, *(Origin(f"{x}@", "") for x in self._paths.values())])
        for pattern in (x for x in pins if not matcher.find(x)):
            message = f"the pin {pattern!r} matches no node: {matcher.hint(pattern)}"
            if self._paths and not pattern.startswith("op:") and "@" not in pattern:
                raise InputError(message)
            if self._is_whole and is_first:
                warnings.warn(message, stacklevel=1)


def backend(
    module: Any, examples: Sequence[Any], options: Mapping[str, Any] | None = None, mode: Any = None
) -> Callable[..., Any]:
    """Compile a graph for `torch.compile`.

    `options` are arguments of `ts.compile`, and "frozen", which promises that no weight changes
    behind PyTorch's back. Inductor's modes mean nothing here.
    """
    capture = Capture(module, options or {})
    strides.keep_eager(module)
    compilers = {"fw_compiler": capture.forward, "inference_compiler": capture.inference}
    is_training = torch.is_grad_enabled() and any(
        getattr(x, "requires_grad", False) for x in (*examples, *module.parameters())
    )
    table = decompositions(for_inference=not is_training)
    run = aot_autograd(**compilers, decompositions=table)(module, examples)

    def call(*given: Any) -> Any:
        capture.enter()
        return run(*given)

    return call
