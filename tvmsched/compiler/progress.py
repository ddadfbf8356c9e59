"""This module shows a long compile's progress on a terminal, and leaves nothing there after it."""

from __future__ import annotations

import contextlib
import sys
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any

Progress = Callable[[int, int], None]
"""This is told how many kernels have their code, and of how many."""

PATIENCE_SECONDS = 1.5
# Compiles this close together are one wait, as are the graphs of one call of `torch.compile`.
_PAUSE_SECONDS = 0.5
# The terminal has one line for a bar, so of compiles that overlap, the first is shown.
_line = threading.Lock()
_began = _ended = -_PAUSE_SECONDS


@contextlib.contextmanager
def shown(name: str) -> Iterator[Progress]:
    """Show the progress that the block reports, once the user has waited for a while."""
    global _began, _ended
    # A stream that has been replaced may belong to another display, such as the tuner's.
    stream = sys.stderr
    is_ours = stream is sys.__stderr__ and stream and not stream.closed and stream.isatty()
    if not (is_ours and _line.acquire(blocking=False)):
        yield lambda done, total: None
        return
    with contextlib.ExitStack() as stack:
        stack.callback(_line.release)
        if (now := time.monotonic()) - _ended > _PAUSE_SECONDS:
            _began = now
        bar = _bar()
        task = bar.add_task(name if name.isprintable() else ascii(name), total=None)
        timer = threading.Timer(_began + PATIENCE_SECONDS - now, bar.start)
        timer.start()
        try:
            yield lambda done, total: bar.update(task, completed=done, total=total)
        finally:
            timer.cancel()
            timer.join()
            if bar.live.is_started:
                bar.stop()
            _ended = time.monotonic()


def hide() -> None:
    """Show no progress in this process, whose terminal belongs to another."""
    _line.acquire()


def _bar() -> Any:
    from rich import console, progress

    return progress.Progress(
        progress.TextColumn("compiling {task.description}", markup=False),
        progress.BarColumn(),
        progress.MofNCompleteColumn(),
        "kernels",
        progress.TimeElapsedColumn(),
        console=console.Console(stderr=True),
        transient=True,
        redirect_stdout=False,
        redirect_stderr=False,
    )
