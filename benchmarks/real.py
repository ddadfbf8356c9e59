"""Check and time real models with dynamic shapes, beside ONNX Runtime.

python -m benchmarks.real [MODEL ...]
"""

from __future__ import annotations

import argparse
import functools
import sys
import time
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np

import tvmsched as ts
from benchmarks import exports
from benchmarks.models import FOLDER, Feed, tokens
from benchmarks.peers import session_for
from benchmarks.run import TOLERANCE, compared, error_of

Run = Callable[[Feed], Sequence[np.ndarray]]
Job = Callable[[Run], Sequence[np.ndarray]]

# "The quick brown fox jumps over"
PROMPT = [464, 2068, 7586, 21831, 18045, 625]


def _each(*feeds: Feed) -> Job:
    return lambda run: [result for feed in feeds for result in run(feed)]


def _noise(name: str, *shapes: tuple[int, ...]) -> Job:
    rng = np.random.default_rng(0)
    return _each(*({name: rng.standard_normal(shape, np.float32)} for shape in shapes))


def _sentences() -> Job:
    rng = np.random.default_rng(0)
    sizes = zip(rng.integers(1, 9, 200), rng.integers(5, 257, 200), strict=True)
    return _each(*(tokens(*shape) for shape in sizes))


def generate(run: Run, count: int = 20) -> list[np.ndarray]:
    """Return the prompt with some greedy tokens after it, and the scores of the last."""
    text, fresh = list(PROMPT), len(PROMPT)
    empty = np.zeros((1, exports.GPT2_HEADS, 0, exports.GPT2_HEAD_SIZE), np.float32)
    cache = [empty] * len(exports.GPT2_CACHE)
    for _ in range(count):
        feed = {
            "input_ids": np.array([text[-fresh:]]),
            "attention_mask": np.ones((1, len(text)), np.int64),
            "position_ids": np.arange(len(text))[None, -fresh:],
        }
        logits, *cache = run(feed | dict(zip(exports.GPT2_CACHE, cache, strict=True)))
        text, fresh = [*text, int(logits[0, -1].argmax())], 1
    return [np.array(text), logits]


def _speech() -> Job:
    phonemes, quiet = np.random.default_rng(0).integers(14, 120, 25), np.array([0, 1, 0], "f")
    ids = np.array([[1, 0, *(x for each in phonemes for x in (each, 0)), 2]])
    return _each({"input": ids, "input_lengths": np.array(ids.shape[1:]), "scales": quiet})


_JOBS: dict[str, Callable[[], Job]] = {
    "minilm": _sentences,
    "minilm-quantised": lambda: _each(tokens()),
    "distilgpt2": lambda: generate,
    "whisper": lambda: _noise("input_features", (1, 80, 3000)),
    "detr": lambda: _noise("pixel_values", (1, 3, 480, 640), (1, 3, 333, 500)),
    "piper": _speech,
}


def _measure(name: str, path: Path, rounds: int) -> bool:
    job = (_JOBS.get(name) or _JOBS[name.rpartition("-")[0]])()
    began, model = time.perf_counter(), ts.compile(path)
    session, plain = session_for(path, model.threads), session_for(path, model.threads, False)
    ours = functools.partial(job, lambda feed: model(**feed))
    theirs, unoptimised = (
        functools.partial(job, functools.partial(x.run, None)) for x in (session, plain)
    )
    results, first = ours(), time.perf_counter() - began
    answers = theirs(), unoptimised()
    error, own = min(error_of(results, each) for each in answers), error_of(*answers)
    plans = len(model._specialiser.plans())
    figures = f"{compared(theirs, ours, rounds)} {error:8.1e} {own:8.1e} {plans:5} {first:6.0f} s"
    print(f"{name:18}", figures, flush=True)
    return error <= max(TOLERANCE, own)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", help=f"default: {', '.join(exports.WRITERS)}")
    parser.add_argument("--folder", type=Path, default=FOLDER, help="where to keep the models")
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    if unknown := set(options.models) - exports.WRITERS.keys():
        parser.error(f"no model {min(unknown)!r}: choose from {', '.join(exports.WRITERS)}")
    paths = {x: exports.path_of(x, options.folder) for x in options.models or exports.WRITERS}
    print("The ratio is its time over ours. The error is from the nearer of its two answers, with")
    print("its optimisations on and off, and its own is the difference between those.\n")
    print(f"{'model':18} {'ORT':>11} {'tvmsched':>11} ratio    error  its own plans    first")
    wrong = [name for name, path in paths.items() if not _measure(name, path, options.rounds)]
    if wrong:
        print(f"too far from ONNX Runtime: {', '.join(wrong)}", file=sys.stderr)
    return int(bool(wrong))


if __name__ == "__main__":
    sys.exit(main())
