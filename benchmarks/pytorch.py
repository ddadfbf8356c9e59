"""Time eager tensors and `torch.compile` against eager PyTorch, with Inductor beside them.

python -m benchmarks.pytorch [CASE ...] [--frozen]
"""

from __future__ import annotations

import argparse
import functools
import statistics
import time
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from benchmarks.real import PROMPT
from benchmarks.run import TOLERANCE, check, compared, error_of, interleave
from tvmsched import eager, pytorch

Job = Callable[[Any], list[Any]]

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


def _pretrained(kind: str, repo: str) -> Any:
    import transformers

    transformers.logging.set_verbosity_error()
    return getattr(transformers, f"AutoModel{kind}").from_pretrained(repo)


def _image(model: Any) -> list[Any]:
    return [model(torch.randn(1, 3, 224, 224, generator=torch.Generator().manual_seed(0)))[0]]


def _sentences(*lengths: int) -> Job:
    texts = [torch.randint(1000, 30_000, (1, length)) for length in lengths]
    return lambda model: [model(x, torch.ones_like(x))[0] for x in texts]


def _generate(model: Any) -> list[Any]:
    ids, counts = torch.tensor([PROMPT]), {"max_new_tokens": 32, "min_new_tokens": 32}
    return [model.generate(ids, attention_mask=torch.ones_like(ids), do_sample=False, **counts)]


_MINILM, _DISTILBERT = (
    "sentence-transformers/all-MiniLM-L6-v2",
    "distilbert/distilbert-base-uncased",
)
_LENGTHS = (9, 23, 41, 77, 130)
_CASES: dict[str, tuple[str, str, Job, bool | None]] = {
    "resnet50": ("ForImageClassification", "microsoft/resnet-50", _image, None),
    "distilbert": ("", _DISTILBERT, _sentences(128), None),
    "distilbert-dynamic": ("", _DISTILBERT, _sentences(*_LENGTHS), True),
    "minilm-dynamic": ("", _MINILM, _sentences(*_LENGTHS), True),
    "minilm-short": ("", _MINILM, _sentences(7, 12), True),
    "distilgpt2": ("ForCausalLM", "distilbert/distilgpt2", _generate, None),
    "gpt2": ("ForCausalLM", "openai-community/gpt2", _generate, None),
}
"""Each has a kind of model, its name, the work, and whether all its sizes are dynamic."""


def _compiled(name: str, peers: list[str], options: dict[str, Any]) -> None:
    kind, repo, job, dynamic = _CASES[name]
    every = [_pretrained(kind, repo) for _ in ("eager", "tvmsched", *peers)]
    for model, backend in zip(every[1:], ("tvmsched", *peers), strict=True):
        own = options if backend == "tvmsched" else None
        model.compile(backend=backend, dynamic=dynamic, options=own)
    calls = [functools.partial(job, model) for model in every]
    with torch.no_grad():
        due, began = [x.numpy() for x in calls[0]()], time.perf_counter()
        found, first = [x.numpy() for x in calls[1]()], time.perf_counter() - began
        if (error := error_of(found, due)) > TOLERANCE:
            raise SystemExit(f"{name} differs from eager PyTorch by {error:.0e}")
        times = interleave(calls, 5)
    left = pytorch.report(every[1]).left_in_torch
    print(f"{name}: error {error:.0e}, first call {first:.0f} s, left {left}")
    for who, each in zip(("eager", "tvmsched", *peers), times, strict=True):
        speed = statistics.median(np.divide(times[0], each))
        print(f"  {who:10} {statistics.median(each) * 1e3:8.1f} ms {speed:5.2f}", flush=True)
    torch.compiler.reset()


def main() -> None:
    parser, every = argparse.ArgumentParser(description=__doc__), ["eager", *_CASES]
    parser.add_argument("cases", nargs="*", help=f"default: {' '.join(every)}")
    parser.add_argument("--peers", nargs="*", default=[], help="other backends, such as inductor")
    parser.add_argument("--frozen", action="store_true", help="promise that no weight changes")
    options = parser.parse_args()
    if unknown := set(options.cases) - set(every):
        parser.error(f"no case {min(unknown)!r}")
    given = {"frozen": True} if options.frozen else {}
    for name in options.cases or every:
        _eager() if name == "eager" else _compiled(name, options.peers, given)


if __name__ == "__main__":
    main()
