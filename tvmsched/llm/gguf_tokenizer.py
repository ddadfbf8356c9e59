"""This module makes a tokenizer from the vocabulary in a GGUF file's header."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from tvmsched.errors import ModelError, UnsupportedError, reason
from tvmsched.llm import files
from tvmsched.llm.files import Settings
from tvmsched.llm.text import Vocabulary

_CONTROL, _USER_DEFINED = 3, 4
_GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)"
_SPACES = r"|\s*[\r\n]+|\s+(?!\S)|\s+"
_WORDS = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|DIGITS| ?[^\s\p{L}\p{N}]+[\r\n]*"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_CASED = rf"[^\r\n\p{{L}}\p{{N}}]?(?:{_UPPER}*{_LOWER}+|{_UPPER}+{_LOWER}*)"
_LLAMA3 = ("llama3", "llama-v3", "llama-bpe", "falcon3")
# Text is cut by each of these patterns in turn, before its pieces are merged.
_SPLITS = {
    "default": [r"[\p{P}\$\+<=>\^~\|]+", _GPT2, r"\p{N}+", "[0-9][0-9][0-9]"],
    "gpt-2": [_GPT2],
    "smollm": [r"\p{N}", _GPT2],
    "tekken": [_CASED + r"|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*" + _SPACES],
    **{x: [_WORDS.replace("DIGITS", r"\p{N}{1,3}") + _SPACES] for x in _LLAMA3},
    **{x: [_WORDS.replace("DIGITS", r"\p{N}") + _SPACES] for x in ("qwen2", "deepseek-r1-qwen")},
}
# A file names one token that ends a text, and a chat model ends its turn with one of these.
_ENDINGS = frozenset(
    "<|im_end|> <|eot_id|> <|eom_id|> <|end|> <|endoftext|> <|end_of_text|>".split()
)


def read(header: Settings) -> Vocabulary:
    own = {name.removeprefix("tokenizer.ggml."): x for name, x in header.items()}
    if not (tokens := own.get("tokens")) or own.get("model") in (None, "none", "no_vocab"):
        raise ModelError(
            f"{header.where} has no tokenizer: convert it again, or use session().feed"
        )
    kind, pre = own["model"], own.get("pre", "default")
    if kind != "llama" and (kind != "gpt2" or pre not in _SPLITS):
        raise UnsupportedError(
            f"{header.where} has the tokenizer {kind!r} ({pre!r}), which is not supported: load "
            "the model's safetensors, or give token ids to session().feed"
        )
    lib = files.library("tokenizers")
    try:
        tokenizer = _pieces(lib, own) if kind == "llama" else _bytes(lib, own, pre)
        for token, role in zip(tokens, own.get("token_type", ()), strict=False):
            if role in (_CONTROL, _USER_DEFINED):
                added = lib.AddedToken(token, normalized=False, special=role == _CONTROL)
                tokenizer.add_tokens([added])
        ends = {
            x: own[f"{x}_token_id"] for x in ("bos", "eos", "eot", "eom") if f"{x}_token_id" in own
        }
        names = {f"{x}_token": tokens[number] for x, number in ends.items()}
    except Exception as error:  # tokenizers raises the bare type
        raise ModelError(f"{header.where} has a damaged tokenizer: {reason(error)}") from None
    has_start = own.get("add_bos_token", kind == "llama" or pre in (*_LLAMA3, "tekken"))
    start = [ends.pop("bos")] if "bos" in ends else []
    stops = {*ends.values(), *(i for i, token in enumerate(tokens) if token in _ENDINGS)}
    template = header.get("tokenizer.chat_template")
    return Vocabulary(tokenizer, stops, template, names, start if has_start else [])


def _ids(tokens: Sequence[str]) -> dict[str, int]:
    return {token: number for number, token in enumerate(tokens)}


def _bytes(lib: Any, own: dict[str, Any], pre: str) -> Any:
    merges = [tuple(merge.split(" ", 1)) for merge in own.get("merges", ())]
    whole_words = pre in (*_LLAMA3, "tekken")
    tokenizer = lib.Tokenizer(
        lib.models.BPE(_ids(own["tokens"]), merges, ignore_merges=whole_words)
    )
    splits = [lib.pre_tokenizers.Split(lib.Regex(pattern), "isolated") for pattern in _SPLITS[pre]]
    as_bytes = lib.pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.pre_tokenizer = lib.pre_tokenizers.Sequence([*splits, as_bytes])
    tokenizer.decoder = lib.decoders.ByteLevel()
    return tokenizer


def _pieces(lib: Any, own: dict[str, Any]) -> Any:
    """SentencePiece merges first the pair that makes the token with the highest score."""
    ids, scores = _ids(own["tokens"]), own.get("scores") or [0] * len(own["tokens"])
    ranked = sorted(ids, key=lambda token: -scores[ids[token]])
    pairs = ((token[:i], token[i:]) for token in ranked for i in range(1, len(token)))
    merges = [pair for pair in pairs if pair[0] in ids and pair[1] in ids]
    unknown = own["tokens"][own.get("unknown_token_id", 0)]
    tokenizer = lib.Tokenizer(lib.models.BPE(ids, merges, unk_token=unknown, byte_fallback=True))
    spaces, steps = int(own.get("add_space_prefix", True)), lib.decoders
    marks = [*[lib.normalizers.Prepend("▁")] * spaces, lib.normalizers.Replace(" ", "▁")]
    tokenizer.normalizer = lib.normalizers.Sequence(marks)
    tokenizer.decoder = steps.Sequence(
        [steps.Replace("▁", " "), steps.ByteFallback(), steps.Fuse(), steps.Strip(" ", spaces)]
    )
    return tokenizer
