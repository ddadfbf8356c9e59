"""Run a language model, on the CPU or split across devices.

from tvmsched import llm

lm = llm.load("HuggingFaceTB/SmolLM2-135M-Instruct", weights="int4")
print("".join(lm.generate("Why is the sky blue?", max_tokens=64)))
"""

from __future__ import annotations

import os
from typing import Any

from tvmsched import api
from tvmsched.errors import InputError
from tvmsched.llm import checkpoint, files, genai, gguf_file
from tvmsched.llm.model import Generation, LanguageModel, Session
from tvmsched.llm.placement import Placements

__all__ = ["Generation", "LanguageModel", "Placements", "Session", "load"]


def load(
    model: str | os.PathLike[str], *, weights: str | None = None, **options: Any
) -> LanguageModel:
    """Compile a language model: a name on the Hugging Face Hub, a folder, or a GGUF file.

    `weights` may be "int4" or "int8", to quantise the matrices that are stored as floats. The
    `options` are those of `ts.compile`, such as `devices` and `memory`.
    """
    api.check_options("llm.load", options)
    if weights not in (None, "int4", "int8"):
        raise InputError(f'weights= is "int4", "int8", or None for as stored, not {weights!r}')
    path = files.find(model)
    reader = (
        gguf_file if path.is_file() else genai if (path / genai.CONFIG).exists() else checkpoint
    )
    return LanguageModel(os.fsdecode(model), reader.read(path, weights), options)
