"""This module takes from a first compile the costs that are TVM's and Python's, and not its own."""

from __future__ import annotations

import contextlib
import functools
import gc
import importlib
import sys
import threading
from collections.abc import Iterator
from concurrent.futures import Executor, ThreadPoolExecutor

# TVM goes on without either. It imports PyTorch wherever that is installed, to convert tensors that
# we never hand it. The second always fails, which would have it wait for `_prepare_backtraces`.
_UNNEEDED = ("torch", "tvm.runtime.disco")
# TVM imports this just after it has loaded its library.
_AFTER_LOADING = "tvm.runtime"
# A compile makes millions of objects, and few are garbage that only the collector can free.
_OBJECTS_BETWEEN_COLLECTIONS = 1_000_000


class _Hook:
    """This finder follows TVM's import in the thread that made it, and refuses what is unneeded."""

    def __init__(self, helper: Executor) -> None:
        self._thread, self._helper = threading.get_ident(), helper

    def find_spec(self, name: str, *_: object) -> None:
        if threading.get_ident() != self._thread:
            return
        if name in _UNNEEDED:
            raise ModuleNotFoundError(f"{name} is left out", name=name)
        if name == _AFTER_LOADING:
            importlib.import_module("decimal")  # no library can be loaded while the helper works
            self._helper.submit(_prepare_backtraces)


def _prepare_backtraces() -> None:
    """Raise an error in C++, since TVM's import ends with some and the first is slow.

    It has every loaded library's symbols read, which can take a quarter of a second.
    """
    import tvm_ffi

    with contextlib.suppress(IndexError):
        tvm_ffi.get_global_func("ffi.ArrayGetItem")([], 0)


def import_tvm() -> None:
    if "tvm" in sys.modules:
        return
    with ThreadPoolExecutor(1) as helper:
        sys.meta_path.insert(0, hook := _Hook(helper))
        try:
            with _listing_once():
                importlib.import_module("tvm")
        finally:
            # Removing it in place would make another thread's import skip a finder.
            sys.meta_path = [finder for finder in sys.meta_path if finder is not hook]


@contextlib.contextmanager
def _listing_once() -> Iterator[None]:
    """Spare TVM from listing its 2,000 functions anew for each of the 50 modules that want some."""
    from tvm_ffi import get_global_func, registry

    names, lister = (
        registry.list_global_func_names,
        get_global_func("ffi.FunctionListGlobalNamesFunctor"),
    )
    of_count = functools.cache(lambda count: names())
    registry.list_global_func_names = lambda: of_count(lister()(-1))
    try:
        yield
    finally:
        registry.list_global_func_names = names


@contextlib.contextmanager
def seldom_collecting() -> Iterator[None]:
    """Run the garbage collector rarely within the block, and count what is left after it as old."""
    first, *others = gc.get_threshold()
    if not 0 < first < _OBJECTS_BETWEEN_COLLECTIONS:  # the user or another compile has seen to it
        yield
        return
    gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS, *others)
    try:
        yield
    finally:
        if gc.get_count()[0] > 100 * first and not gc.get_freeze_count():
            gc.freeze()
            gc.unfreeze()
        gc.set_threshold(first, *others)
