"""This module turns a Source into a Plan, through the disk cache. `pipeline` lists the passes."""

from __future__ import annotations

import sys
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from tvmsched.codegen import cache
from tvmsched.compiler import decoding, progress, startup
from tvmsched.errors import ModelError, NodeError, UnsupportedError
from tvmsched.frontends import custom
from tvmsched.model import Declared
from tvmsched.model.specialiser import Compile
from tvmsched.partition.costs import TYPICAL_CPU, Speed, Speeds
from tvmsched.partition.placer import Placer
from tvmsched.runtime.formats import archive
from tvmsched.runtime.formats.saved import Source
from tvmsched.runtime.host import locks
from tvmsched.runtime.plan import Plan, Shape, is_cpu
from tvmsched.runtime.plan.signature import CallSignature

if TYPE_CHECKING:
    from tvmsched.graph.graph import Graph

Listener = Callable[[Plan], None]
"""This is told of each plan that had to be compiled."""

# A model's plans are numbered in the cache, and each is tried in turn. Any more go by their call.
_MOST_VARIANTS = 8
# A plan goes into the cache once its code is optimised. Till then this process finds it here.
_optimising: dict[tuple[Path, str], Plan] = {}


def read(model: object) -> Source:
    if isinstance(model, Source):
        return model
    from tvmsched.frontends.onnx import reader
    from tvmsched.frontends.relay import expr

    if isinstance(model, expr.Function):
        with locks.TVM.held():
            from tvmsched.frontends.relay import export

        return export.to_source(model)
    if hasattr(model, "_to_source"):  # a builder's computation
        return model._to_source()
    if isinstance(model, getattr(sys.modules.get("torch.export"), "ExportedProgram", ())):
        from tvmsched.frontends.pytorch import exported

        return exported.to_source(model)
    if type(model).__module__.startswith("tvm."):
        from tvmsched.frontends import relax

        return relax.to_source(model)
    return reader.read(model, [cache.folder(), None])


def is_saved(path: Path) -> bool:
    """Return whether a file is one that `Model.save` wrote, and so not ONNX."""
    return archive.has_magic(archive.File.open(path))


def declared() -> Declared:
    from tvmsched.frontends.onnx import declared

    return declared


def _to_graph(source: Source, call: CallSignature, is_general: bool) -> Graph:
    if source.language == "tc":
        from tvmsched.frontends.tc.program import to_graph

        return to_graph(source, call.shapes)
    from tvmsched.frontends.onnx import program

    return program.to_graph(source, call, is_general=is_general)


def _prices(placer: Placer, speeds: Speeds, shapes: Sequence[Shape] | None) -> dict[str, Speed]:
    """Return the figures to place by. A measurement could only add noise between identical CPUs."""
    names, request, machine = (
        placer.priced(),
        placer.constraints.request,
        placer.constraints.machine,
    )
    threads = {machine.threads(name) if is_cpu(name) else 0 for name in names}
    if len(threads) != 1 or 0 in threads or request.measure or request.costs:
        return {name: speeds(name, shapes) for name in names}
    return dict.fromkeys(names, replace(TYPICAL_CPU, gflops=TYPICAL_CPU.gflops * threads.pop()))


def _kept(key: str) -> Plan | None:
    if plan := _optimising.get((cache.folder(), key)):
        return plan
    return Plan.decode(*entry) if (entry := cache.get(key)) else None


def _keep(key: str | None, plan: Plan) -> None:
    """Put a plan in the cache if it has a key, after optimising its code if that is still to do."""
    place = cache.folder(), key or ""

    def store() -> None:
        if key:
            cache.put(key, *plan.encode())
        _optimising.pop(place, None)
        cache.trim()

    if plan.optimiser:
        _optimising[place] = plan
        plan.optimiser.start(store)
    else:
        store()


def compiler(
    source: Source, speeds: Speeds | None = None, on_compiled: Listener = lambda plan: None
) -> Compile:
    """Return a source's compiler. Without `speeds`, each node takes its first option."""
    if source.language not in ("onnx", "relay", "tc"):
        raise ModelError(f"{source.name} holds a {source.language} model: upgrade tvmsched")

    def compile_for(call: CallSignature, placer: Placer, is_usable: Callable[[Plan], bool]) -> Plan:
        is_placed = placer.constraints.request.budgets or (speeds and placer.priced())
        if source.decoding and is_placed:
            return decoding.plan_for(
                source, call, lambda x, regime: compiled(x, placer, lambda _: True, regime)
            )
        return compiled(call, placer, is_usable, None)

    def compiled(
        call: CallSignature,
        placer: Placer,
        is_usable: Callable[[Plan], bool],
        regime: decoding.Regime | None,
    ) -> Plan:
        constraints, request = placer.constraints, placer.constraints.request
        cpu = constraints.machine.host(request.precision)
        shapes = None if call.subgraph else call.shapes
        prices = _prices(placer, speeds, shapes) if speeds else {}
        is_fitted = prices or request.budgets
        machine = constraints.machine.description if is_fitted else constraints.machine.targets
        faults = [(x.device, x.cause, x.nodes, x.held) for x in placer.faults]
        # Budgets and measured times hold for one set of sizes, but state has new ones at each step.
        is_general = bool(source.state) or not (
            request.budgets or any(speed.kernels for speed in prices.values())
        )
        is_general &= source.language != "tc"
        # The weights' values don't affect the code, and the program holds their types.
        model = source.language, source.inputs, source.state, call.subgraph
        placing = call.for_stream, machine, prices, constraints.key, faults, source.nodes
        family = cache.key(source.program, *model, cpu, *placing, regime)
        # Nothing tells whether a user's function is the same as before. Its kernels are still kept.
        is_cached = not custom.is_among(node.operator for node in source.nodes)
        for variant in (*range(_MOST_VARIANTS * is_general), call):
            key = cache.key(family, variant)
            if (plan := _kept(key) if is_cached else None) is None:
                break
            if is_usable(plan):
                return plan

        try:
            with (
                progress.shown(name := Path(source.name).name) as report,
                locks.TVM.held(),
                startup.seldom_collecting(),
            ):
                startup.import_tvm()  # a cached model never waits for this
                from topi_ext.sizes.facts import assuming
                from tvmsched.compiler.pipeline import build_plan

                with assuming():
                    graph = _to_graph(source, call, is_general)
                    plan = build_plan(
                        name, graph, cpu, placer, prices, call.for_stream, report, regime
                    )
        except (NodeError, UnsupportedError) as error:
            raise type(error)(f"{source.name}: {error}") from None
        plan = replace(plan, for_stream=call.for_stream)
        _keep(key if is_cached else None, plan)
        on_compiled(plan)
        return plan

    return compile_for
