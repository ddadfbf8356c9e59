"""Time a language model in 4 bits beside ONNX Runtime GenAI and llama.cpp, and compare logits.

python -m benchmarks.language NAME --genai FOLDER

NAME is a model on the hub, or its folder. docs/performance.md says how to get the peers.
"""

from __future__ import annotations

import argparse
import statistics
import tempfile
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks import peers, to_gguf
from tvmsched import llm
from tvmsched.llm import files
from tvmsched.runtime.host import cpu

Feed = Callable[[Sequence[int]], np.ndarray]
Start = Callable[[], Feed]
"""This begins a sequence, and returns what feeds it and gives the next logits."""

_TEXT = Path(__file__).parents[1]


def genai(folder: Path, threads: int, length: int) -> Start:
    import onnxruntime_genai as og

    config = og.Config(str(folder))
    options = f'{{"session_options": {{"intra_op_num_threads": {threads}}}}}'
    config.overlay(f'{{"model": {{"decoder": {options}}}}}')
    settings = og.GeneratorParams(model := og.Model(config))
    settings.set_search_options(max_length=length)

    def start() -> Feed:
        generator = og.Generator(model, settings)

        def feed(tokens: Sequence[int]) -> np.ndarray:
            generator.append_tokens(np.array(tokens, np.int32))
            return generator.get_logits().reshape(-1)

        return feed

    return start


def llama_cpp(path: Path, threads: int, length: int) -> Start:
    import llama_cpp as lib

    options: Any = {"n_threads": threads, "n_threads_batch": threads, "flash_attn": True}
    model = lib.Llama(str(path), n_ctx=length, verbose=False, **options)

    def feed(tokens: Sequence[int]) -> np.ndarray:
        model.eval(tokens)
        return np.ctypeslib.as_array(
            lib.llama_get_logits_ith(model.ctx, -1), (model.n_vocab(),)
        ).copy()

    def start() -> Feed:
        model.reset()
        return feed

    return start


def _rates(start: Start, ids: Sequence[int], prompt: int) -> tuple[float, float]:
    time.sleep(0.3)  # for the last one's threads to stop spinning
    feed, began = start(), time.perf_counter()
    feed(ids[:prompt])
    prompted = time.perf_counter()
    for token in ids[prompt:]:
        feed([token])
    return prompt / (prompted - began), len(ids[prompt:]) / (time.perf_counter() - prompted)


def _log_chances(start: Start, ids: Sequence[int], prompt: int) -> np.ndarray:
    feed = start()
    logits = np.array([feed(ids[:prompt]), *(feed([x]) for x in ids[prompt:-1])], np.float64)
    return logits - np.logaddexp.reduce(logits, 1, keepdims=True)


def _quality(runs: dict[str, Start], texts: Sequence[Sequence[int]]) -> None:
    found = {
        name: np.concatenate([_log_chances(start, ids, 32) for ids in texts])
        for name, start in runs.items()
    }
    due = [token for ids in texts for token in ids[32:]]
    for name, chances in found.items():
        print(f"{name:20} perplexity {np.exp(-chances[range(len(due)), due].mean()):7.2f}")
    for peer, ours in (("GenAI", "ours, GenAI folder"), ("llama.cpp", "ours, GGUF")):
        each = (np.exp(found[peer]) * (found[peer] - found[ours])).sum(1)
        print(f"{ours:20} KL from {peer}: mean {each.mean():.4f}, most {each.max():.4f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("name", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--genai", type=Path, required=True, help="its GenAI folder, in 4 bits")
    parser.add_argument("--gguf", type=Path, help="default: one in Q4_0, with a head in Q8_0")
    for name, usual in (
        ("prompt", 256),
        ("tokens", 64),
        ("rounds", 9),
        ("threads", cpu.thread_count(None)),
    ):
        parser.add_argument(f"--{name}", type=int, default=usual)
    parser.add_argument("--quality", action="store_true", help="also compare the logits")
    options = parser.parse_args()
    threads, length = options.threads, max(options.prompt + options.tokens, 512)
    with tempfile.TemporaryDirectory() as folder:
        if not (gguf := options.gguf):
            kinds, gguf = to_gguf.Types, Path(folder, "q4_0.gguf")
            to_gguf.write(
                files.find(options.name), gguf, lambda x: kinds.Q4_0 if "blk" in x else kinds.Q8_0
            )
        ours = {
            "ours, GenAI folder": llm.load(options.genai, threads=threads),
            "ours, GGUF": llm.load(gguf, threads=threads),
            "ours, int4": llm.load(options.name, weights="int4", threads=threads),
        }
        runs = {
            "GenAI": genai(options.genai, threads, length),
            "llama.cpp": llama_cpp(gguf, threads, length),
        }
    weights = {name: sum(lm.memory.values()) for name, lm in ours.items()}
    runs |= {name: lambda lm=lm: lm.session().feed for name, lm in ours.items()}
    texts = [
        ours["ours, int4"].encode((_TEXT / name).read_text(), chat=False)
        for name in ("LICENSE", "README.md", "docs/architecture.md")
    ]
    ids = np.resize(texts[0], options.prompt + options.tokens).tolist()
    rounds = [
        (
            {name: _rates(start, ids, options.prompt) for name, start in runs.items()},
            peers.peak_bandwidth(threads),
        )
        for _ in range(options.rounds + 1)
    ][1:]
    bandwidth = statistics.median(x for _, x in rounds)
    rates = {name: np.median([x[name] for x, _ in rounds], 0) for name in runs}
    best = np.maximum(rates["GenAI"], rates["llama.cpp"])
    print(f"{threads} threads read {bandwidth / 1e9:.1f} GB/s")
    print(f"{'tokens/s':20} {'prompt':>8} {'decoding':>8} {'ratios to the faster':>21} bandwidth")
    for name, rate in rates.items():
        share = f"{weights[name] * rate[1] / bandwidth:9.0%}" if name in weights else ""
        print(
            f"{name:20}", *(f"{x:8.1f}" for x in rate), *(f"{x:10.2f}" for x in rate / best), share
        )
    if options.quality:
        _quality(runs, [text[:320] for text in texts])


if __name__ == "__main__":
    main()
