"""Time eager tensors and `torch.compile` against eager PyTorch, with Inductor beside them.

python -m benchmarks.pytorch [eager] [resnet50] [distilbert]
"""

from __future__ import annotations

import argparse
import functools
import statistics
from typing import Any

import numpy as np
import torch

from benchmarks.run import check, compared, error_of, interleave
from tvmsched import eager, pytorch

_ROUNDS = 10_000


def _halving(a: Any) -> Any:
    for _ in range(_ROUNDS):
        a = (a + a) / 2
    return a


def _products(product: Any, x: Any, w: Any) -> Any:
    for _ in range(_ROUNDS):
        y = product(x, w)
    return y


def _eager() -> None:
    rng = np.random.default_rng(0)
    one, matrices = rng.random((1, 1)), [rng.random((n, 128), np.float32) for n in (64, 32)]
    cases: dict[str, tuple[Any, Any, Any]] = {
        "a = (a + a) / 2": (_halving, _halving, [one]),
        "mm_nt": (
            functools.partial(_products, torch.nn.functional.linear),
            functools.partial(_products, eager.mm_nt),
            matrices,
        ),
    }
    print(f"{f'{_ROUNDS:,} rounds':16} {'PyTorch':>11} {'tvmsched':>11} speed")
    for name, (theirs, ours, given) in cases.items():
        first = functools.partial(theirs, *map(torch.tensor, given))
        second = functools.partial(ours, *map(eager.Tensor, given))
        check(second().np(), first().numpy())
        print(f"{name:16}", compared(first, second, 5), flush=True)


def _model(name: str) -> tuple[Any, Any]:
    import transformers

    transformers.logging.set_verbosity_error()
    if name == "resnet50":
        model = transformers.AutoModelForImageClassification.from_pretrained("microsoft/resnet-50")
        return model, torch.randn(1, 3, 224, 224)
    model = transformers.AutoModel.from_pretrained("distilbert/distilbert-base-uncased")
    return model, torch.randint(30_000, (1, 128))


def _compiled(name: str, peers: list[str]) -> None:
    model, given = _model(name)
    every = [model, *(torch.compile(model, backend=x) for x in ("tvmsched", *peers))]
    calls = [functools.partial(each, given) for each in every]
    with torch.no_grad():
        due, found = ([call()[0].numpy()] for call in calls[:2])
        check(found[0], due[0])
        times = interleave(calls, 7)
    print(
        f"{name}: error {error_of(found, due):.0e}, left {pytorch.report(every[1]).left_in_torch}"
    )
    for who, own in zip(("eager", "tvmsched", *peers), times, strict=True):
        speed = statistics.median(np.divide(times[0], own))
        print(f"  {who:10} {statistics.median(own) * 1e3:8.1f} ms {speed:5.2f}", flush=True)


def main() -> None:
    parser, every = (
        argparse.ArgumentParser(description=__doc__),
        ["eager", "resnet50", "distilbert"],
    )
    parser.add_argument("cases", nargs="*", help=f"default: {' '.join(every)}")
    parser.add_argument("--peers", nargs="*", default=["inductor"], help="other backends")
    options = parser.parse_args()
    if unknown := set(options.cases) - set(every):
        parser.error(f"no case {min(unknown)!r}")
    torch.manual_seed(0)
    for name in options.cases or every:
        _eager() if name == "eager" else _compiled(name, options.peers)


if __name__ == "__main__":
    main()
