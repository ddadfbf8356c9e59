"""This module is the command `tvmsched generate`."""

from __future__ import annotations

import json
import sys
from argparse import ArgumentParser, Namespace

from tvmsched.cli import commands
from tvmsched.errors import InputError


def add_arguments(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("model", help="a hub's name, a folder of safetensors or of GenAI, or a GGUF file")
    add("prompt", help="the user's message")
    add("--weights", choices=["int4", "int8"], help="quantise the matrices; default: as stored")
    add("--system", help="a system message to go before it")
    add("--raw", action="store_true", help="continue the prompt, with no chat template")
    add("--max-tokens", type=int, default=256, help="default: 256")
    add("--temperature", type=float, default=0.0, help="default: 0, the likeliest token")
    add("--top-k", type=int, help="sample among so many tokens")
    add("--top-p", type=float, default=1.0, help="sample among the fewest with this chance")
    add("--seed", type=int, help="makes the samples repeatable")
    add("--explain", action="store_true", help="also print where each layer runs, and why")


def generate(options: Namespace) -> None:
    """Have a language model answer a prompt, and print its rates."""
    from tvmsched import llm

    if (options.placement and options.pin) or (options.raw and options.system):
        raise InputError("generate takes one of --pin and --placement, and of --raw and --system")
    # The file's pins can't be checked until the model is read.
    placing = commands.placing_of(Namespace(**vars(options) | {"placement": None}), ())
    placing |= {"pin": options.placement} if options.placement else {}
    lm = llm.load(options.model, weights=options.weights, threads=options.threads, **placing)
    prompt = options.prompt
    if options.system:
        prompt = [
            {"role": "system", "content": options.system},
            {"role": "user", "content": prompt},
        ]
    names = "max_tokens", "temperature", "top_k", "top_p", "seed"
    reply = lm.generate(prompt, chat=not options.raw, **{x: getattr(options, x) for x in names})
    if options.json:
        text = "".join(reply)
    else:
        for piece in reply:
            encoding = sys.stdout.encoding or "utf-8"
            print(piece.encode(encoding, "replace").decode(encoding), end="", flush=True)
    counts = {"prompt": reply.prompt_tokens, "decoding": max(len(reply.tokens) - 1, 0)}
    seconds = {"prompt": reply.prompt_seconds, "decoding": reply.decoding_seconds}
    rates = {name: counts[name] / x if x else 0.0 for name, x in seconds.items()}
    if options.json:
        print(json.dumps({"text": text, "tokens": counts, "tokens_per_second": rates}, indent=2))
    else:
        print(flush=True)
        parts = (f"{name}: {counts[name]} tokens at {x:,.1f} tokens/s" for name, x in rates.items())
        print("; ".join(parts), file=sys.stderr)
    if options.explain:
        print(lm.placement, file=sys.stderr)
