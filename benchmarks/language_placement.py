"""Predict a language model's times on a card too small for it: solved, and filled by layers.

python -m benchmarks.language_placement MODEL [--costs FILE]

No card is needed, and nothing is timed.
"""

from __future__ import annotations

import argparse
import itertools
import re
import warnings
from pathlib import Path
from typing import Any

import tvmsched as ts
from tvmsched import llm

CARD = "cuda:0"
# The card's rates are a GeForce RTX 3060's as NVIDIA gives them, with three quarters of the rate
# of PCIe 4 x16. The CPU's are those of two Zen 4 cores. The delays are typical ones.
COSTS = {
    CARD: {"gflops": 12700, "memory_gbps": 360, "launch_us": 4, "copy_gbps": 24, "copy_us": 15},
    "cpu": {"gflops": 216, "memory_gbps": 25, "launch_us": 1, "copy_gbps": 8, "copy_us": 5},
}


def filled(name: str, layers: int, most: int, with_head: bool, **options: Any) -> llm.Placements:
    """Pin the last layers to the card, as many as fit."""
    for count in itertools.count(most, -1):
        pins = {"*": "cpu"} | ({"*lm_head*": CARD} if with_head else {})
        pins |= {f"*layers.{layers - 1 - i}[./]*": CARD for i in range(count)}
        try:
            return llm.load(name, pin=pins, **options).intended_placement
        except ts.DeviceError:
            if count <= 0:
                raise
    raise AssertionError


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--costs", type=Path, help=f"a cost table with {CARD} and cpu")
    parser.add_argument("--share", type=float, default=1 / 3, help="of the weights, as the budget")
    given = parser.parse_args()
    warnings.simplefilter("ignore", ts.FallbackWarning)
    options: dict[str, Any] = {"weights": "int4", "costs": given.costs or COSTS}
    alone = llm.load(given.model, **options)
    total, rows = sum(alone.memory.values()), {"the CPU alone": alone.placement}
    names = [
        x
        for step in rows["the CPU alone"]
        if "CachedAttention" in step.operators
        for x in step.nodes
    ]
    layers = len(set(re.findall(r"layers\.\d+", " ".join(names))))
    options |= {"devices": [CARD, "cpu"], "memory": {CARD: int(given.share * total)}}
    for with_head, how in ((False, "filled by layers"), (True, "the head, then layers")):
        most = int(given.share * layers * (0.5 if with_head else 1.2))
        rows[how] = filled(given.model, layers, most, with_head, **options)
    rows["solved"] = llm.load(given.model, **options).intended_placement
    print(f"predicted, with a budget of {given.share * total / 1e6:.1f} MB")
    print(f"{'':24} {'tokens':>6} {'prompt, ms':>10} {'a token, ms':>11}")
    for how, x in rows.items():
        prompt, token = (each.seconds * 1e3 for each in (x.prompt, x.decoding))
        print(f"{how:24} {x._tokens:6} {prompt:10.1f} {token:11.2f}")
    print(rows["solved"])


if __name__ == "__main__":
    main()
