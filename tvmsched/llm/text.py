"""A Vocabulary turns text and chats into tokens, and tokens back into text."""

from __future__ import annotations

import functools
import json
import re
import secrets
import time
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NoReturn

from tvmsched.errors import Error, InputError, ModelError, reason
from tvmsched.llm import files
from tvmsched.llm.files import Settings


def _refuse(message: str) -> NoReturn:
    raise InputError(f"the model's chat template refuses these messages: {message}")


@dataclass
class Vocabulary:
    tokenizer: Any
    stops: Collection[int]
    template: str | None
    names: Mapping[str, str]
    """The template may use these special tokens, such as `bos_token`."""
    start: Sequence[int] = ()
    """These go before plain text, unless the tokenizer adds its own."""

    def encode(self, text: str, *, is_whole: bool = True) -> list[int]:
        try:
            text.encode()
        except UnicodeError as error:
            raise InputError(f"the prompt is not valid text: {reason(error)}") from None
        ids = self.tokenizer.encode(text, add_special_tokens=is_whole).ids
        return [*self.start, *ids] if is_whole else ids

    @functools.cached_property
    def _special(self) -> re.Pattern[str]:
        added = self.tokenizer.get_added_tokens_decoder().values()
        return re.compile("|".join(re.escape(x.content) for x in added if x.special) or "(?!)")

    def chat(self, messages: Sequence[Mapping[str, Any]]) -> list[int]:
        """Return the tokens that ask for a reply. A special token in a message stays plain text."""
        if not self.template:
            raise InputError("the model has no chat template: give it a string to continue")
        cut = secrets.token_hex(16)

        def broken(found: re.Match[str]) -> str:
            return found[0][0] + cut + found[0][1:]

        safe = [{**x, "content": self._special.sub(broken, x["content"])} for x in messages]
        try:
            text = self._compiled.render(messages=safe, add_generation_prompt=True, **self.names)
        except Error:
            raise
        except Exception as error:  # a template can raise anything
            raise ModelError(f"the model's chat template fails: {reason(error)}") from None
        return [x for part in text.split(cut) for x in self.encode(part, is_whole=False)]

    @functools.cached_property
    def _compiled(self) -> Any:
        sandbox = files.library("jinja2.sandbox").ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
        )
        sandbox.globals |= {"raise_exception": _refuse, "strftime_now": time.strftime}
        sandbox.filters["tojson"] = functools.partial(json.dumps, ensure_ascii=False)
        # These tags only mark the replies, for training.
        return sandbox.from_string(
            re.sub(r"(\{%-?\s*(end)?)generation\b", r"\1with", self.template or "")
        )

    def decoded(self, tokens: Iterable[int], after: Sequence[int]) -> Iterator[str]:
        """Yield the text that tokens add to those before, each character when it is whole."""
        stream = files.library("tokenizers.decoders").DecodeStream(list(after), True)
        waiting = []
        for token in tokens:
            waiting.append(token)
            if text := stream.step(self.tokenizer, token):
                waiting.clear()
                yield text
        if text := self.tokenizer.decode(waiting):
            yield text


def read(folder: Path, stops: set[int]) -> Vocabulary:
    if not (path := folder / "tokenizer.json").exists():
        raise ModelError(
            f"{folder} has no tokenizer: put the model's tokenizer.json there, or give token ids "
            "to session().feed"
        )
    lib, content = files.library("tokenizers"), files.text_of(path)
    try:
        tokenizer = lib.Tokenizer.from_str(content)
    except Exception as error:  # it raises the bare type
        why = f"{path} is no tokenizer, or is cut short ({reason(error)}): download it again"
        raise ModelError(why) from None
    tokenizer.no_truncation()
    tokenizer.no_padding()
    config, special, generation = (
        Settings.read(folder / f"{name}.json", is_optional=True)
        for name in ("tokenizer_config", "special_tokens_map", "generation_config")
    )
    given = {
        k: x.get("content") if isinstance(x, dict) else x for k, x in (special | config).items()
    }
    names = {k: x for k, x in given.items() if k.endswith("_token") and isinstance(x, str)}
    template = config.get("chat_template")
    if (path := folder / "chat_template.jinja").exists():
        template = files.text_of(path)
    elif isinstance(template, list):
        template = {x.get("name"): x.get("template") for x in template}.get("default")
    ending = {tokenizer.token_to_id(names.get("eos_token", ""))} - {None}
    return Vocabulary(
        tokenizer, stops | ending | generation.tokens("eos_token_id"), template, names
    )
