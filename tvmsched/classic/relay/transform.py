"""This module has Relay's passes. One that the compiler does anyway only infers types here."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from tvmsched.classic import executors, names, nd
from tvmsched.classic import transform as passes
from tvmsched.classic.ir import IRModule
from tvmsched.classic.relay.expressions import bind
from tvmsched.classic.transform import Pass, PassContext, PassInfo
from tvmsched.frontends.relay import analysis, annotation, expr, inference, inlining
from tvmsched.frontends.relay.expr import Call, Expr, Function

Rewrite = Callable[[Function, IRModule, PassContext], Function]


def _each_function(rewrite: Rewrite) -> Callable[[IRModule, PassContext], IRModule]:
    def run(mod: IRModule, context: PassContext) -> IRModule:
        typed = _typed(mod).functions.items()
        return _typed(IRModule({var: rewrite(function, mod, context) for var, function in typed}))

    return run


def _typed(mod: IRModule) -> IRModule:
    """Type a module. A function whose parameters have no types gets them where it is called."""
    for name, function in mod.by_name.items():
        is_entry = name == "main" or all(x.type_annotation for x in function.params)
        if function._type is None and is_entry:
            inference.annotate(function, mod.by_name)
    return mod


function_pass = passes.decorator("transform_function", _each_function)


def _pass(name: str, opt_level: int, rewrite: Callable[[Function, IRModule], Any]) -> Pass:
    def changed(function: Function, mod: IRModule, _: PassContext) -> Function:
        return function if isinstance(function, executors.Imported) else rewrite(function, mod)

    return Pass(_each_function(changed), PassInfo(opt_level, name))


def _inlined(function: Function, mod: IRModule) -> Any:
    return inlining.inlined(function, mod.by_name)[0]


def _folded(function: Function, mod: IRModule) -> Expr:
    """Replace each largest part that reads no variable by its value, computed on the CPU."""
    nodes, fixed = list(expr.post_order(function := _inlined(function, mod))), set[Expr]()
    for node in nodes:
        is_marker = isinstance(node, Call) and node.op in expr.MARKERS
        if not (isinstance(node, expr.Var | Function) or is_marker) and fixed.issuperset(
            node.operands
        ):
            fixed.add(node)
    edges = (x for node in nodes if node not in fixed for x in node.operands if x in fixed)
    parts = [x for x in dict.fromkeys(edges) if not isinstance(x, expr.Constant)]

    def constant(value: Any) -> Expr:
        return expr.Tuple(map(constant, value)) if isinstance(value, list) else expr.Constant(value)

    values = executors.create_executor().evaluate(expr.Tuple(parts)) if parts else []
    return bind(function, dict(zip(parts, map(constant, values), strict=True)))


def _merged(function: Function, mod: IRModule) -> Expr:
    function, first, new = _inlined(function, mod), dict[object, Expr](), dict[Expr, Expr]()
    for node, digest in analysis.digests(function).items():
        made = expr.rebuilt(node, [new[x] for x in node.operands])
        new[node] = first.setdefault((digest, getattr(node, "device", None)), made)
    return new[function]


def RewriteAnnotatedOps(fallback_device: Any) -> Pass:
    """Turn annotations into copies. Operators that have none go to `fallback_device`."""
    device = nd.device(fallback_device)
    return _pass(
        "RewriteAnnotatedOps",
        1,
        lambda x, mod: annotation.rewrite_annotated_ops(_inlined(x, mod), device),
    )


def _maker(name: str, opt_level: int, rewrite: Callable[[Function, IRModule], Any]) -> Any:
    return lambda *args, **kwargs: _pass(name, opt_level, rewrite)


def build_config(
    opt_level: int = 2,
    fallback_device: Any = None,
    required_pass: Any = None,
    disabled_pass: Any = None,
) -> PassContext:
    fallback = (
        {}
        if fallback_device is None
        else {"relay.fallback_device_type": nd.device(fallback_device)}
    )
    return PassContext(opt_level, required_pass, disabled_pass, config=fallback)


_ALWAYS_DONE = """AlterOpLayout AnnotateSpans BackwardFoldScaleAxis BatchingOps CanonicalizeCast
    CanonicalizeOps CombineParallelBatchMatmul CombineParallelConv2D CombineParallelDense
    ConvertLayout DefuseOps DynamicToStatic EtaExpand FastMath FoldExplicitPadding FoldScaleAxis
    ForwardFoldScaleAxis FuseOps InferType LambdaLift Legalize RemoveUnusedFunctions SimplifyExpr
    SimplifyInference SplitArgs ToANormalForm ToBasicBlockNormalForm"""
_INLINING = "DeadCodeElimination Inline PartialEvaluate ToGraphNormalForm"
_LEFT_OUT = {
    "AnnotateTarget MergeCompilerRegions MergeComposite PartitionGraph": "use on_device",
    "FirstOrderGradient LazyGradientInit gradient": "use the gradients of tvmsched.eager",
    "FakeQuantizationToInteger": "compile a quantised ONNX model",
    "ToMixedPrecision": 'give ts.compile a precision, such as "bfloat16"',
}
_MEMBERS = {
    **names.public(passes),
    **{x: _maker(x, 0, lambda function, _: function) for x in _ALWAYS_DONE.split()},
    **{x: _maker(x, 1, _inlined) for x in _INLINING.split()},
    **{
        x: names.refusal(f"relay.transform.{x}", why)
        for all_, why in _LEFT_OUT.items()
        for x in all_.split()
    },
    "EliminateCommonSubexpr": _maker("EliminateCommonSubexpr", 3, _merged),
    "FoldConstant": _maker("FoldConstant", 2, _folded),
    "FunctionPass": Pass,
    "PlanDevices": RewriteAnnotatedOps,
    "RewriteAnnotatedOps": RewriteAnnotatedOps,
    "build_config": build_config,
    "function_pass": function_pass,
}
vars().update(_MEMBERS)
__all__ = list(_MEMBERS)
