"""This module identifies the software that generates code, so that no other's code is reused."""

from __future__ import annotations

import functools
import hashlib
import importlib.metadata
import sys
from pathlib import Path

PACKAGES = ("tvmsched", "schedules", "topi_ext")
DEPENDENCIES = ("apache-tvm", "apache-tvm-ffi", "onnx")


def version() -> str:
    return str(sys.modules["tvmsched"].__version__)


@functools.cache
def fingerprint() -> str:
    digest = hashlib.sha256(sys.platform.encode())
    root = Path(__file__).parents[3]
    for package in PACKAGES:
        for path in sorted((root / package).rglob("*.py")):
            digest.update(path.read_bytes())
    for name in DEPENDENCIES:
        try:
            digest.update(importlib.metadata.version(name).encode())
        except importlib.metadata.PackageNotFoundError:  # built from source, and on the path
            digest.update(b"unversioned")
    return digest.hexdigest()
