"""Classic TVM had three ways to run a Relay module. Each is a face of one compiled model here."""

from __future__ import annotations

import itertools
import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from types import SimpleNamespace
from typing import Any

import numpy as np
import tvm

from tvmsched import api
from tvmsched.classic import nd
from tvmsched.classic.ir import IRModule
from tvmsched.classic.target import Target, spelled
from tvmsched.classic.transform import PassContext
from tvmsched.errors import InputError, ModelError, reason
from tvmsched.frontends.relay import expr, inlining
from tvmsched.frontends.relay.expr import Call, Expr, Function, GlobalVar, Let, TupleGetItem
from tvmsched.model import Model
from tvmsched.relay import graph_executor
from tvmsched.runtime.devices import arrays
from tvmsched.runtime.formats.saved import Source


class Imported(Function):
    """An imported model is one function, which is compiled whole from its `source`."""

    source: Source


class ADT(list[Any]):
    """An ADT holds the results of a function that returns a tuple."""

    tag = 0


def save_param_dict(params: Mapping[str, Any]) -> bytearray:
    """Return arrays by name as the bytes of one of TVM's `.params` files."""
    return bytearray(
        tvm.runtime.save_param_dict({k: arrays.to_numpy(x) for k, x in params.items()})
    )


def load_param_dict(param_bytes: bytes | bytearray) -> dict[str, nd.NDArray]:
    try:
        loaded = tvm.runtime.load_param_dict(param_bytes)
    except Exception as error:  # TVM raises many types
        raise InputError(f"these bytes are not parameters: {reason(error)}") from None
    return {str(name): nd.array(value.numpy()) for name, value in loaded.items()}


class GraphModule(graph_executor.GraphModule):
    """A GraphModule converts its inputs to their declared dtypes, and gives classic arrays."""

    module = property(lambda self: self)

    def __getitem__(self, name: str) -> Any:
        return super().__getitem__(name) if name == "default" else getattr(self, name)

    def set_input(self, key: str | int | None = None, value: Any = None, **inputs: Any) -> None:
        given: dict[Any, Any] = inputs | ({} if key is None else {key: value})
        for name, array in given.items():
            dtype = (
                self._params[name].dtype.name if name in self._params else self._spec(name).dtype
            )
            super().set_input(name, nd.converted(array, dtype))

    def load_params(self, params_bytes: bytes | bytearray) -> None:
        for name, value in load_param_dict(params_bytes).items():
            self.set_input(name, value)

    def get_input_index(self, name: str) -> int:
        return next((i for i, spec in enumerate(self.model.inputs) if spec.name == name), -1)

    def get_input_info(self) -> tuple[dict[str, Any], dict[str, str]]:
        specs = self.model.inputs
        return {x.name: x.shape for x in specs}, {x.name: x.dtype for x in specs}

    def get_input(self, key: str | int, out: Any = None) -> Any:
        found = nd.wrapped(super().get_input(key))
        return found if out is None else out.copyfrom(found)

    def get_output(self, index: int, out: Any = None) -> Any:
        found = super().get_output(index, out)
        return nd.wrapped(found) if out is None else found

    def time_evaluator(
        self, func_name: str, dev: Any, number: int = 10, repeat: int = 1, min_repeat_ms: float = 0
    ) -> Callable[[], Any]:
        """Return a function that times `run`. An input that has not been set is zeros."""
        timer = self.model.time_evaluator(number, repeat, min_repeat_ms)
        fixed: list[Any] = [spec for spec in self.model.inputs if spec.is_fixed]
        return lambda: timer(**{x.name: np.zeros(x.shape, x.dtype) for x in fixed} | self._inputs)

    def benchmark(
        self,
        device: Any,
        func_name: str = "run",
        repeat: int = 5,
        number: int = 5,
        min_repeat_ms: float | None = None,
        end_to_end: bool = False,
        **inputs: Any,
    ) -> Any:
        self.set_input(**inputs)
        return self.time_evaluator(func_name, device, number, repeat, min_repeat_ms or 0)()

    def profile(self, **inputs: Any) -> Any:
        self.set_input(**inputs)
        return self.model.profile(**self._inputs)


class Library:
    """`relay.build` returns a Library. It also unpacks as `graph, lib, params`."""

    lib = module = property(lambda self: self)

    def __init__(self, built: graph_executor.GraphModule | Model, name: str = "default") -> None:
        self._built, self.libmod_name = GraphModule(built), name
        self.model = self._built.model
        self.params: dict[str, Any] = {}
        """This is empty, since the parameters are inside the model."""

    def __getitem__(self, name: str) -> Callable[..., GraphModule]:
        return lambda *devices: GraphModule(self._built)

    def __iter__(self) -> Iterator[Any]:
        return iter((self.graph_json, self, self.params))

    @property
    def graph_json(self) -> str:
        """Return the model's inputs, as JSON. Nothing reads it: the library holds the graph."""
        nodes = [{"op": "null", "name": spec.name, "inputs": []} for spec in self.model.inputs]
        return json.dumps({"nodes": nodes, "arg_nodes": list(range(len(nodes))), "attrs": {}})

    def get_graph_json(self) -> str:
        return self.graph_json

    get_json = get_executor_config = get_graph_json

    def get_lib(self) -> Library:
        return self

    def get_params(self) -> dict[str, Any]:
        return self.params

    def export_library(self, file_name: Any, *_: Any, **__: Any) -> None:
        """Save the model, under any name, for `load_module` or `ts.load`."""
        self.model.save(file_name)


def create(graph_json_str: str, libmod: Library, device: Any = None, **_: Any) -> GraphModule:
    """Make a GraphModule from the parts that `build` unpacks to. `build` settled the devices."""
    if not isinstance(libmod, Library):
        raise ModelError(f"expected the library from relay.build, not {type(libmod).__name__}")
    return libmod["default"]()


def flattened(mod: Any, entry: Any = "main") -> Function:
    """Return a module's function, or a function alone, as one graph."""
    mod = mod if isinstance(mod, IRModule) else IRModule.from_expr(mod)
    function = entry if isinstance(entry, Function) else mod[entry]
    return graph_executor.as_function(inlining.inlined(function, mod.by_name)[0])


def _compiled(function: Function, target: Any, params: Any) -> graph_executor.GraphModule:
    targets: Any = None
    if isinstance(target, Mapping) and "kind" not in target:
        targets = {nd.device(key): spelled(each) for key, each in target.items()}
    fallback = PassContext.current().config.get("relay.fallback_device_type")
    if targets is None or len(targets) == 1:  # classic TVM then took no notice of the fallback
        targets, fallback = targets or spelled(target), None
    if isinstance(function, Imported):
        for name in params or ():
            raise InputError(
                f"{name!r} can't be bound: give it to set_input, or put it in the file"
            )
        return graph_executor.compiled(function.source, targets, fallback)
    # Classic TVM passed over a name that is no parameter. A misspelled one is missed by `run`.
    kinds: dict[str, Any] = {x.name_hint: x.type_annotation for x in function.params}
    given = {name: value for name, value in (params or {}).items() if name in kinds}
    given = {k: nd.converted(x, kinds[k].dtype) if kinds[k] else x for k, x in given.items()}
    return graph_executor.build(function, targets, params=given, fallback_device=fallback)


def build(
    ir_mod: Any,
    target: Any = None,
    target_host: Any = None,
    params: Mapping[str, Any] | None = None,
    mod_name: str = "default",
) -> Library:
    """Compile a module for a target, or for a dictionary that maps each device to its own."""
    return Library(_compiled(flattened(ir_mod), target, params), mod_name)


def _nesting(function: Function) -> Any:
    """Return how a function's results nest: a list for each tuple, and None for each tensor."""
    found: dict[Expr, Any] = {}
    for node in expr.post_order(function):
        parts = [found[x] for x in node.operands]
        if isinstance(node, Call) and node.op not in (*expr.MARKERS, "if"):
            found[node] = [None] * getattr(node, "size", 0) or None
        elif isinstance(node, expr.Tuple | TupleGetItem):
            found[node] = parts if isinstance(node, expr.Tuple) else parts[0][node.index]
        else:
            found[node] = parts[-1] if parts else None
    return found[function]


def _tensors(value: Any, kind: Any) -> list[Any]:
    if not isinstance(kind, expr.TupleType):
        return [value]
    if not hasattr(value, "__len__") or len(value) != len(kind.fields):
        raise InputError(f"a parameter of the type {kind} takes a tuple of {len(kind.fields)}")
    return [x for pair in zip(value, kind.fields, strict=True) for x in _tensors(*pair)]


class Executable:
    """An Executable is a compiled function, which is called on arrays and returns them."""

    def __init__(self, mod: Any, entry: Any, target: Any, params: Any = None) -> None:
        function = flattened(mod, entry)
        written = entry if isinstance(entry, Function) else mod[entry]
        self._kinds = {
            x: x.type_annotation for x in written.params if x.name_hint not in (params or ())
        }
        self.module = GraphModule(_compiled(function, target, params))
        self._nesting = _nesting(function)

    def bind(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
        """Set the inputs, which are given by position and then by name."""
        named = [x.name_hint for x in self._kinds][len(args) :]
        if len(args) > len(self._kinds) or sorted(named) != sorted(kwargs):
            wanted = ", ".join(x.name_hint for x in self._kinds)
            raise InputError(f"the function takes ({wanted}), not {len(args)} and {list(kwargs)}")
        values = map(_tensors, (*args, *map(kwargs.get, named)), self._kinds.values())
        for position, value in enumerate(itertools.chain.from_iterable(values)):
            self.module.set_input(position, value)

    def results(self) -> Any:
        self.module.run()
        outputs = map(self.module.get_output, itertools.count())

        def nested(part: Any) -> Any:
            return next(outputs) if part is None else ADT(map(nested, part))

        return nested(self._nesting)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        self.bind(args, kwargs)
        return self.results()


def compile(
    mod: Any, target: Any = None, target_host: Any = None, params: Any = None
) -> Executable:
    """Compile a module for a VirtualMachine."""
    return Executable(
        mod if isinstance(mod, IRModule) else IRModule.from_expr(mod), "main", target, params
    )


class VirtualMachine:
    """A VirtualMachine runs the function `main` of what `relay.vm.compile` returns."""

    def __init__(self, exe: Executable, device: Any = None, memory_cfg: Any = None) -> None:
        self._exe = exe

    def set_input(self, func_name: str, *args: Any, **kwargs: Any) -> None:
        if func_name != "main":
            raise InputError(f"only main is compiled, not {func_name!r}: make a module for it")
        self._exe.bind(args, kwargs)

    def invoke(self, func_name: str, *args: Any, **kwargs: Any) -> Any:
        if args or kwargs or func_name != "main":
            self.set_input(func_name, *args, **kwargs)
        return self._exe.results()

    invoke_stateful = invoke

    def run(self, *args: Any, **kwargs: Any) -> Any:
        return self.invoke("main", *args, **kwargs)

    def get_outputs(self) -> list[Any]:
        return list(map(self._exe.module.get_output, range(self._exe.module.get_num_outputs())))

    def benchmark(self, device: Any, *args: Any, func_name: str = "main", **options: Any) -> Any:
        own = {
            k: options.pop(k)
            for k in ("repeat", "number", "min_repeat_ms", "end_to_end")
            if k in options
        }
        if args or options:
            self.set_input(func_name, *args, **options)
        return self._exe.module.benchmark(device, **own)


def create_executor(
    kind: str = "debug",
    mod: IRModule | None = None,
    device: Any = None,
    target: Any = "llvm",
    params: Any = None,
    ctx: Any = None,
) -> Any:
    """Return something whose `evaluate` gives an expression's value, or compiles a function."""
    if kind not in ("debug", "graph", "vm"):
        raise InputError(f"an executor is debug, graph or vm, not {kind!r}")
    module, place = IRModule() if mod is None else mod, device or ctx
    if place is not None and not isinstance(target, Mapping):
        if nd.device(place).device_type != Target(target).kind.device_type:
            raise InputError(f"the device {place} can't run code for the target {target}")
        target = {nd.device(place): target}

    def evaluate(expr: Any = None, binds: Mapping[Any, Any] | None = None) -> Any:
        if isinstance(expr, GlobalVar | None):
            return Executable(module, expr or "main", target, params)
        function = expr if isinstance(expr, Function) else Function([], expr)
        for var, value in (binds or {}).items():
            given = (
                nd.converted(value, var.type_annotation.dtype)
                if var.type_annotation and not isinstance(value, Expr)
                else value
            )
            function = Function(function.params, Let(var, given, function.body))
        compiled = Executable(module, function, target, params)
        return compiled if isinstance(expr, Function) else compiled()

    return SimpleNamespace(evaluate=evaluate, mod=module, device=place, target=target)


def load(path: Any) -> Library:
    return Library(api.load(path))
