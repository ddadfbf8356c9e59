"""A LanguageModel feeds tokens to a compiled model's sessions, and generates text with them."""

from __future__ import annotations

import collections
import functools
import itertools
import operator
import threading
import time
import weakref
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from tvmsched import api
from tvmsched.errors import InputError, ModelError
from tvmsched.llm import graph
from tvmsched.llm.placement import Placements
from tvmsched.llm.sampling import Sampler, is_count
from tvmsched.llm.text import Vocabulary
from tvmsched.partition import request
from tvmsched.partition.placer import Constraints
from tvmsched.runtime.execution.holdings import OverBudgetError
from tvmsched.runtime.formats.saved import Decoding, Request
from tvmsched.runtime.host import memory
from tvmsched.runtime.plan.signature import CallSignature

# A prompt goes through the model so many tokens at a time, and caches grow by as many rows.
_CHUNK, _LEAST_CHUNK = 256, 16
# A token has about this many bytes for each of its widest activations. They get 1/8 of a budget.
_BYTES_IN_FLIGHT, _SHARE = 12, 8


class LanguageModel:
    """A language model is compiled code, weights and a tokenizer. Get one from `llm.load`."""

    def __init__(
        self, name: str, description: graph.Description, options: Mapping[str, Any]
    ) -> None:
        self._context, self._tokens, options = (
            description.context,
            description.tokens,
            dict(options),
        )
        threads = options.pop("threads", None)
        # Reading a tokenizer takes much memory for a moment, so it goes before the weights. Without
        # one, sessions still work.
        self._tokenizer: Vocabulary | str
        try:
            self._tokenizer = description.vocabulary()
        except ModelError as error:
            self._tokenizer = str(error)
        source = description.source("float16" if description.is_quantised else "float32")
        asked = request.updated(Request(), source.nodes, **options)
        gpus = Constraints(asked, source.nodes, threads).machine.targets.values()
        if description.is_quantised and any("float16" in getattr(x, "lacks", ()) for x in gpus):
            source = description.source("float32")
        each, chunk = description.widest * _BYTES_IN_FLIGHT * _SHARE, _CHUNK
        while chunk > _LEAST_CHUNK and any(chunk * each > x for x in asked.budgets.values()):
            chunk //= 2
        self._chunk = min(chunk, self.context)
        decoding = Decoding(graph.TOKENS, self._chunk, (graph.ROWS, graph.ROOM), self.context)
        self._model = api.prepare(
            replace(source, name=name, request=asked, decoding=decoding), (), None, threads
        )
        self._room = self._chunk
        memory.trim()
        self._model._specialiser.reserve(self._call(1))
        self._idle = collections.deque[Session](maxlen=1)
        """A generation leaves its session here, where the next finds any prefix that they share."""

    def _call(self, tokens: int) -> CallSignature:
        sizes = {graph.TOKENS: tokens, graph.ROWS: self._room, graph.ROOM: self._room}
        return self._model._source.call_with(sizes)

    def __repr__(self) -> str:
        return f"<tvmsched.llm.LanguageModel {self._model._source.name}>"

    @property
    def context(self) -> int:
        """Return the most tokens that a session can hold."""
        return self._context

    @property
    def memory(self) -> dict[str, int]:
        """Return the bytes held on each device: weights, activations and sessions' caches."""
        return self._model.memory

    @property
    def placement(self) -> Placements:
        """Return where each step runs, and why, with a cache as long as the latest call's."""
        return self._placements(intended=False)

    @property
    def intended_placement(self) -> Placements:
        """Return what `placement` would be if no device were absent or had failed."""
        return self._placements(intended=True)

    def _placements(self, *, intended: bool) -> Placements:
        whole = functools.partial(self._model._specialiser.whole, intended=intended)
        plans = (whole({self._call(tokens): None}) for tokens in (1, self._chunk))
        decoding, prompt = map(self._model._placement, plans)
        return Placements(decoding, prompt, self._chunk)

    @property
    def _vocabulary(self) -> Vocabulary:
        if isinstance(self._tokenizer, str):
            raise ModelError(self._tokenizer)
        return self._tokenizer

    def encode(self, prompt: Any, *, chat: bool = True) -> list[int]:
        """Return the token ids that `generate` would feed for a prompt."""
        vocabulary = self._vocabulary
        if self._is_continued(prompt, chat):
            return vocabulary.encode(prompt)
        messages = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
        if not (isinstance(messages, Sequence) and messages and all(map(_is_message, messages))):
            raise InputError(
                'a prompt is text, or a list such as [{"role": "user", "content": "Hi"}]'
            )
        return vocabulary.chat(messages)

    def session(self) -> Session:
        """Return a session with an empty cache of its own."""
        return Session(self)

    def generate(
        self,
        prompt: Any,
        *,
        max_tokens: int | None = None,
        temperature: float = 0.0,
        top_k: int | None = None,
        top_p: float = 1.0,
        seed: int | None = None,
        chat: bool = True,
    ) -> Generation:
        """Return an iterator over the pieces of the reply to a text, or to a list of messages.

        A text is a user's message if the model has a chat template, and without `chat` is just
        continued. With a temperature of 0 the likeliest token is always taken.
        """
        if max_tokens is not None and not is_count(max_tokens, 0):
            raise InputError(f"max_tokens is None or a whole number, 0 or more, not {max_tokens!r}")
        sampler = Sampler(temperature, top_k, top_p, seed)
        ids = self._checked(self.encode(prompt, chat=chat), 0).tolist()
        most = min(self.context + 1 - len(ids), self.context if max_tokens is None else max_tokens)
        return Generation(self, ids, most, sampler, self._is_continued(prompt, chat))

    def _is_continued(self, prompt: Any, chat: bool) -> bool:
        return isinstance(prompt, str) and not (chat and self._vocabulary.template)

    def _checked(self, tokens: Any, held: int) -> np.ndarray:
        try:
            ids = np.asarray(tokens)
        except ValueError:
            ids = np.empty((2, 2))
        if not ids.size:
            raise InputError("the prompt has no tokens: give at least one")
        if ids.dtype.kind not in "iu" or ids.shape[:-1] not in ((), (1,)):
            raise InputError("feed takes the token ids of one sequence: a list of integers")
        if held + ids.size > self.context:
            raise InputError(
                f"{held + ids.size:,} tokens are past the model's context of {self.context:,}: "
                "shorten the prompt"
            )
        ids, count = ids.ravel(), self._tokens
        for bad in ids[(ids < 0) | (ids >= count)][:1]:
            raise InputError(f"the token id {bad} is out of range for a vocabulary of {count:,}")
        return ids.astype(np.int64)


def _is_message(message: object) -> bool:
    return isinstance(message, Mapping) and all(
        isinstance(message.get(key), str) for key in ("role", "content")
    )


class Session:
    """A session has the cache of one sequence of tokens. Get one from `lm.session()`."""

    def __init__(self, lm: LanguageModel) -> None:
        self._lm, self._lock, self._tokens, self._room = lm, threading.Lock(), list[int](), 0
        # With no rows at all, the first step would need code of its own.
        caches = lm._model._source.inputs[3:]
        first = {x.name: np.zeros([1, *map(int, (x.shape or ())[1:])], x.dtype) for x in caches}  # type: ignore[arg-type]
        self._steps = lm._model.session(**first)

    @property
    def tokens(self) -> tuple[int, ...]:
        """Return the ids of the tokens that have been fed."""
        return tuple(self._tokens)

    def feed(self, tokens: Any) -> np.ndarray:
        """Add tokens to the sequence, and return the logits of the one to follow, in float32."""
        lm = self._lm
        with self._lock:
            held = len(self._tokens)
            ids = lm._checked(tokens, held)
            needed = -(-(held + len(ids)) // lm._chunk) * lm._chunk
            room = max(self._room, min(needed, lm.context))
            for at in range(0, len(ids), lm._chunk):
                given = ids[None, at : at + lm._chunk], np.array([held + at])
                logits = self._step(*given, np.empty((room, 0), np.uint8))
                lm._room = self._room = room
            self._tokens += ids.tolist()
        return logits.reshape(-1)

    def _step(self, *inputs: np.ndarray) -> np.ndarray:
        try:
            return self._steps(*inputs)[0]
        except OverBudgetError:
            if not self._lm._idle:
                raise
        self._lm._idle.clear()  # its cache was only kept in case it is of use
        return self._steps(*inputs)[0]

    def rewind(self, count: int) -> None:
        """Forget all but the first `count` tokens."""
        with self._lock:
            if not (is_count(count, 0) and count <= len(self._tokens)):
                raise InputError(f"cannot keep {count!r} of the {len(self._tokens)} tokens fed")
            del self._tokens[count:]


class Generation(Iterator[str]):
    """A generation yields a reply's text as it is made, and counts its tokens and their times."""

    tokens: list[int]
    prompt_tokens: int
    reused_tokens: int
    prompt_seconds: float
    decoding_seconds: float

    def __init__(
        self, lm: LanguageModel, prompt: list[int], most: int, sampler: Sampler, is_continued: bool
    ) -> None:
        self.prompt_tokens, self.reused_tokens, self.tokens = len(prompt), 0, []
        self.prompt_seconds = self.decoding_seconds = 0.0
        # With no cycle, a generation that is dropped gives its session back at once.
        tokens = _sampled(lm, prompt, most, sampler, weakref.proxy(self))
        self._pieces = lm._vocabulary.decoded(tokens, prompt if is_continued else ())

    def __next__(self) -> str:
        return next(self._pieces)


def _sampled(
    lm: LanguageModel, prompt: list[int], most: int, sampler: Sampler, counts: Generation
) -> Iterator[int]:
    """Yield tokens until the model stops, or has made `most`."""
    try:
        session = lm._idle.pop()
    except IndexError:
        session = lm.session()
    # The prompt's last token is always fed, since its logits were not kept.
    counts.reused_tokens = _common(session.tokens, prompt[:-1])
    session.rewind(counts.reused_tokens)
    fresh = prompt[counts.reused_tokens :]
    try:
        for _ in range(most):
            began = time.perf_counter()
            fresh = [sampler(session.feed(fresh))]
            if counts.tokens:
                counts.decoding_seconds += time.perf_counter() - began
            else:
                counts.prompt_seconds = time.perf_counter() - began
            counts.tokens += fresh
            if fresh[0] in lm._vocabulary.stops:
                break
            yield fresh[0]
    except GeneratorExit:
        pass
    lm._idle.append(session)


def _common(a: Sequence[int], b: Sequence[int]) -> int:
    """Return the length of the prefix that two sequences share."""
    return sum(1 for _ in itertools.takewhile(bool, map(operator.eq, a, b)))
