"""A decoder gets two plans over one resident set of weights: for single tokens, and for prompts.

Decoding reads every weight for each token, so it decides what stays on which device, and leaves
room for a prompt's activations. The prompt's plan may then ship the other weights in for each call.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace

from tvmsched.runtime.formats.saved import Source
from tvmsched.runtime.plan import CONSTANT, Origin, Plan
from tvmsched.runtime.plan.signature import CallSignature

# Fewer tokens than this are placed as one is.
_PROMPT = 32


@dataclass(frozen=True)
class Regime:
    peak: Sequence[int]
    """These are the numbers of the largest call, for which the budgets must have room."""
    homes: Mapping[Origin, str] | None = None
    """If that is decided already, the weights and the state of each node are on this device."""


def plan_for(
    source: Source, call: CallSignature, make: Callable[[CallSignature, Regime], Plan]
) -> Plan:
    """Return a plan that serves calls like this one, until their caches have doubled."""
    assert source.decoding is not None
    decoding, names = source.decoding, [x for spec in source.inputs for x in spec.shape or ()]
    places = {name: len(call.shapes) + i for i, name in enumerate(names)}
    longest = max(decoding.chunk, *(call.numbers[places[name]] for name in decoding.rows))
    rows = dict.fromkeys(decoding.rows, min(1 << (longest - 1).bit_length(), decoding.context))
    token, peak = (source.call_with(rows | {decoding.tokens: n}) for n in (1, decoding.chunk))
    regime = Regime(peak.numbers)
    plan, least = make(token, regime), min(_PROMPT, decoding.chunk)
    if is_prompt := call.numbers[places[decoding.tokens]] >= least:
        plan = make(peak, replace(regime, homes=_homes(plan)))
    pattern = plan.sizing.pattern
    tokens = pattern[places[decoding.tokens]]
    gaps = [(tokens, least) if is_prompt else (least - 1, tokens)]
    gaps += [(most, pattern[places[name]]) for name, most in rows.items()]
    guards = [*plan.sizing.guards, *(("ge", ["Sub", *gap]) for gap in gaps)]
    return replace(plan, sizing=replace(plan.sizing, guards=guards))


def _homes(plan: Plan) -> dict[Origin, str]:
    shipped = {
        x.copy[-1] for x in plan.steps if x.copy and plan.buffers[x.copy[0]].kind in CONSTANT
    }
    kept = (step for step in plan.steps if shipped.isdisjoint(step.buffers))
    return {node: step.device for step in kept for node in step.origins}
