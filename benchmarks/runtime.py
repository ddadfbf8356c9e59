"""Measure the runtime itself: a loop's steps, a decoder's session, and memory over many sizes.

python -m benchmarks.runtime [loop] [memory] [session]
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np
import onnx
import onnx.parser

import tvmsched as ts
from benchmarks import exports
from benchmarks.models import Feed, tokens
from benchmarks.peers import session_for
from benchmarks.real import PROMPT, generate
from benchmarks.run import check, compared, run_parts

_STEPS, _TOKENS = 5000, 32
_LOOP = """
<ir_version: 10, opset_import: ["": 18]>
loop (int64 trips, float[1, 16] start, float[16, 16] w, float[n, 16] x) => (y, all) {
    yes = Constant <value = bool {1}> ()
    y, all = Loop (trips, yes, start) <body = step (int64 i, bool going, float[1, 16] h)
        => (bool still, float[1, 16] next, float[1, 16] slice) {
        mixed = MatMul (h, w)
        row = Gather (x, i)
        summed = Add (mixed, row)
        next = Tanh (summed)
        slice = Identity (next)
        still = Identity (going)
    }>
}
"""


def _devices() -> list[str]:
    return [str(device) for device in ts.devices()]


def _loop(folder: Path) -> None:
    """Time a recurrence of small steps, each of which gathers a row and stacks its result."""
    folder.mkdir(parents=True, exist_ok=True)
    onnx.save(onnx.parser.parse_model(_LOOP), path := folder / "loop.onnx")
    start, w, x = (
        np.random.default_rng(0).standard_normal((n, 16), np.float32) / 4 for n in (1, 16, _STEPS)
    )
    feed = {"trips": np.array(_STEPS), "start": start, "w": w, "x": x}
    for device in _devices():
        model = ts.compile(path, devices=device)
        theirs = functools.partial(session_for(path, model.threads).run, None, feed)
        check(model(**feed)[1], theirs()[1])
        print(
            f"a loop of {_STEPS:,} steps on {device}:",
            compared(theirs, functools.partial(model, **feed), 5),
        )


def _memory(folder: Path) -> None:
    """Compare what MiniLM holds after 34 lengths with what it holds for the longest alone."""
    path, lengths = exports.path_of("minilm", folder), np.linspace(5, 256, 34).astype(int).tolist()
    orders = {
        "alone": lengths[-1:],
        "rising": lengths,
        "shuffled": np.random.default_rng(0).permutation(lengths).tolist(),
    }
    for device in _devices():
        held = {}
        for name, order in orders.items():
            model = ts.compile(path, devices=device)
            held[name] = max((model(**tokens(1, n)), model.memory[device])[1] for n in order)
        figures = (f"{name} {x / 1e6:.1f} MB ({x / held['alone']:.3f})" for name, x in held.items())
        print(f"MiniLM's peak on {device}:", ", ".join(figures))


def _decode(model: ts.Model, count: int, after: Callable[[], None] = lambda: None) -> list[int]:
    session, text, fresh = model.session(), list(PROMPT), len(PROMPT)
    for _ in range(count):
        mask, positions = np.ones((1, len(text)), np.int64), np.arange(len(text))[None, -fresh:]
        (logits,) = session([text[-fresh:]], mask, positions)
        text, fresh = [*text, int(logits[0, -1].argmax())], 1
        after()
    return text


def _session(folder: Path) -> None:
    """Decode with DistilGPT-2, beside ONNX Runtime with its cache fed back."""
    path = exports.path_of("distilgpt2-dynamo", folder)
    peer = session_for(path, ts.compile(path).threads)

    def run(feed: Feed) -> Sequence[np.ndarray]:
        return peer.run(None, feed)

    state = dict(zip(exports.GPT2_CACHE, [x.name for x in peer.get_outputs()[1:]], strict=True))
    for device in _devices():
        model, copied = ts.compile(path, devices=device, state=state), list[int]()

        def count_bytes(model: ts.Model = model, copied: list[int] = copied) -> None:
            copied.append(sum(step.bytes_copied for step in model.placement))

        np.testing.assert_array_equal(
            _decode(model, _TOKENS, count_bytes), generate(run, _TOKENS)[0]
        )
        ours, theirs = (
            functools.partial(_decode, model, _TOKENS),
            functools.partial(generate, run, _TOKENS),
        )
        print(
            f"{_TOKENS} tokens on {device}:", compared(theirs, ours, 3 if device == "cpu:0" else 1)
        )
        print(f"  bytes copied for the second and the last: {copied[1]:,} and {copied[-1]:,}")


def main() -> None:
    print("A comparison has ONNX Runtime's time on the CPU, ours, and the ratio of the two.")
    run_parts(__doc__, {"loop": _loop, "memory": _memory, "session": _session})


if __name__ == "__main__":
    main()
