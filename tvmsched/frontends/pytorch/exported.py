"""This module turns a program from `torch.export` into a Source, which then needs no PyTorch."""

from __future__ import annotations

import warnings
from typing import Any

import torch

from tvmsched.errors import UnsupportedError
from tvmsched.frontends.pytorch import calls, graphs
from tvmsched.frontends.pytorch.decompositions import decompositions
from tvmsched.model import foreign
from tvmsched.runtime.formats.saved import Source

_INSTEAD = 'torch.compile(model, backend="tvmsched") can leave that to PyTorch'


def to_source(program: Any) -> Source:
    """Return a program as a Source, with its present weights, and flat inputs and outputs."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        program = program.run_decompositions(dict(decompositions(for_inference=True)))
    signature, nodes = program.graph_signature, list(program.graph.nodes)
    for spec in (x for x in signature.output_specs if x.kind.name != "USER_OUTPUT"):
        raise UnsupportedError(f"the program changes {spec.target}: use .eval(), or {_INSTEAD}")
    outputs = [x for x in nodes[-1].args[0] if x is not None]
    if not (outputs and all(isinstance(x, torch.fx.Node) for x in outputs)):
        raise UnsupportedError(f"the program must return tensors, and no other values: {_INSTEAD}")
    # Dropping a check of a factorisation would turn its failure into wrong numbers.
    needed = {*outputs, *(x for x in nodes if "_linalg_check_errors" in f"{x.target}{x.args}")}
    for node in reversed(nodes):
        needed.update(node.all_input_nodes if node in needed else ())
    stored = {**program.state_dict, **program.constants}
    targets = {spec.arg.name: spec.target for spec in signature.input_specs}
    translation = graphs.Translation()
    for node in nodes[:-1]:
        is_input = node.op == "placeholder" and targets[node.name] is None
        try:
            if (is_input or node in outputs) and torch.is_tensor(graphs.value_of(node)):
                calls.type_of(graphs.value_of(node))
            if is_input and isinstance(graphs.value_of(node), torch.Tensor | torch.SymInt):
                translation.take(node)
            elif node in needed and node.op == "placeholder":
                calls.type_of(weight := stored.get(targets[node.name]))
                translation.hold(node, foreign.to_numpy(weight))
            elif node in needed:
                translation.write(node)
        except UnsupportedError as error:
            what = f"{graphs.origin(node, {}).name!r} ({node.target})"
            raise UnsupportedError(f"cannot compile {what}: {error}; {_INSTEAD}") from None
    return translation.source("the exported program", outputs)
