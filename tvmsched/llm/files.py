"""This module finds a model's files, and reads its settings. No code among them is run."""

from __future__ import annotations

import importlib
import json
import os
import re
from pathlib import Path
from typing import Any

from tvmsched.errors import ModelError, reason
from tvmsched.runtime.formats import archive

_HUB_NAME = re.compile(r"(\w[\w.-]*/\w[\w.-]*)(?:/(.+\.gguf))?")
_WANTED = ["*.json", "*.jinja", "model*.safetensors"]
_REQUIRED: Any = object()


def library(name: str) -> Any:
    try:
        return importlib.import_module(name)
    except ImportError:
        raise ModelError(f"language models need {name}: pip install 'tvmsched[llm]'") from None


def find(model: object) -> Path:
    """Return a model's folder or its GGUF file, which is downloaded if `model` names no path."""
    path = archive.as_path(model).expanduser()
    if os.path.isdir(path):
        return _within(path)
    if os.path.exists(path):
        return path.parent if path.suffix in (".safetensors", ".onnx", ".json") else path
    name = _HUB_NAME.fullmatch(model) if isinstance(model, str) else None
    if not name or name[1].endswith(".gguf"):
        raise ModelError(f"{path} does not exist: give a folder, a GGUF file or a hub's owner/name")
    hub = library("huggingface_hub")
    try:
        if name[2]:
            return Path(hub.hf_hub_download(name[1], name[2]))
        folder = Path(hub.snapshot_download(name[1], allow_patterns=_WANTED))
        if (folder / "genai_config.json").exists():
            hub.snapshot_download(name[1], allow_patterns=["*.onnx*"])
        return folder
    except Exception as error:  # the hub's client and its HTTP library raise many types
        why = f"{model} is no folder here, and cannot be downloaded: {reason(error)}"
        raise ModelError(why) from None


def _within(folder: Path) -> Path:
    found = sorted(folder.glob("*.gguf"))
    if not found or any(folder.glob("*.safetensors")) or any(folder.glob("*.onnx")):
        return folder
    if found[1:]:
        raise ModelError(f"{folder} has several GGUF files: give one, such as {found[0].name}")
    return found[0]


def text_of(path: Path) -> str:
    try:
        return path.read_text("utf-8-sig")
    except (OSError, UnicodeError) as error:
        raise ModelError(f"cannot read {path}: {reason(error)}") from None


class Settings(dict[str, Any]):
    """These are a model's settings, whose faults are reported with their file's name."""

    def __init__(self, values: Any, where: object) -> None:
        if not isinstance(values, dict):
            raise ModelError(f"{where} is not a table of settings: download it again")
        super().__init__({name: x for name, x in values.items() if x is not None})
        self.where = where

    @staticmethod
    def read(path: Path, *, is_optional: bool = False) -> Settings:
        if is_optional and not path.exists():
            return Settings({}, path)
        try:
            return Settings(json.loads(text_of(path)), path)
        except (ValueError, RecursionError) as error:
            why = f"{path} is not JSON, or is cut short ({reason(error)}): download it again"
            raise ModelError(why) from None

    def part(self, name: str) -> Settings:
        return Settings(self.get(name, {}), f"{name} in {self.where}")

    def number(self, name: str, default: Any = _REQUIRED) -> Any:
        """Return a setting that must be a positive number."""
        if name not in self and default is not _REQUIRED:
            return default
        value = self.get(name)
        if not isinstance(value, int | float) or not 0 < value < float("inf"):
            raise ModelError(f"{self.where} must give {name} as a positive number, not {value!r}")
        return value

    def count(self, name: str, default: Any = _REQUIRED) -> int:
        if (value := self.number(name, default)) != int(value):
            raise ModelError(f"{self.where} must give {name} as a whole number, not {value!r}")
        return int(value)

    def tokens(self, name: str) -> set[int]:
        """Return a setting that is a token's id, or a list of them."""
        given = self.get(name, [])
        return {x for x in (given if isinstance(given, list) else [given]) if isinstance(x, int)}
