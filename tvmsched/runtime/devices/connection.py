"""This module connects to `tvmsched serve`, over TVM's RPC.

TVM's calls block with no timeout, so a thread makes them, and is abandoned if one goes silent. A
server takes only a few clients, so all of a process's models share a connection, and it is closed
once nothing uses it.
"""

from __future__ import annotations

import json
import os
import queue
import threading
import time
import weakref
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from typing import Any, TypeVar

from tvmsched.errors import DeviceError, reason

T = TypeVar("T")

PREFIX = "tvmsched."
"""The names of the functions that the server registers start with this."""
PROTOCOL = 2
"""This numbers the forms of those functions' arguments. Both ends must have the same."""

_LINGER_SECONDS = 1.0
# Asking whether a device exists is often done several times in a row.
_REMEMBER_FAILURE_SECONDS = 1.0
_MOST_CONNECT_SECONDS = 10.0


def timeout() -> float:
    given = os.environ.get("TVMSCHED_RPC_TIMEOUT", "30")
    try:
        if 0 < (seconds := float(given)) < threading.TIMEOUT_MAX:
            return seconds
    except ValueError:
        pass
    raise DeviceError(f"TVMSCHED_RPC_TIMEOUT is a number of seconds, not {given!r}")


class Link:
    def __init__(self, host: str, port: int, key: str) -> None:
        self.failure: tuple[str, float] | None = None
        self.is_closed = False
        self.released: list[int] = []
        """These go with the next call, since the collector may run in the middle of one."""
        self.users = weakref.WeakValueDictionary[str, Any]()
        """The link stays open while any of these, a stream for each device, is alive."""
        self._process, self._lock = os.getpid(), threading.Lock()
        self._jobs: queue.SimpleQueue[tuple[Any, ...]] = queue.SimpleQueue()
        from tvm import rpc  # before the clock starts

        threading.Thread(target=self._serve, args=(rpc, host, port, key), daemon=True).start()

    def _serve(self, rpc: Any, host: str, port: int, key: str) -> None:
        session, functions = None, {}
        while not (self.failure or self.is_closed):
            try:
                name, args, future = self._jobs.get(timeout=_LINGER_SECONDS)
            except queue.Empty:
                with _opening:
                    self.is_closed = not self.users
                continue
            try:
                if session is None:
                    tracker = rpc.connect_tracker(host, port) if key else None
                    session = tracker.request(key) if tracker else rpc.connect(host, port)
                if name not in functions:
                    functions[name] = session.get_function(PREFIX + name)
                future.set_result(functions[name](*args))
            except Exception as error:  # TVM raises many types
                future.set_exception(DeviceError(_explained(error, is_open=session is not None)))

    def call(self, name: str, request: Any, blobs: Sequence[bytes], seconds: float) -> Any:
        """Call a function of the server, which takes JSON and bytes and returns one of them."""
        if self._process != os.getpid():
            raise DeviceError("its connection belongs to the process that this one forked from")
        with self._lock:
            if self.failure:
                raise DeviceError(self.failure[0])
            released = [self.released.pop() for _ in range(len(self.released))]
            future: Future[Any] = Future()
            self._jobs.put((name, (json.dumps([released, request]), *blobs), future))
            try:
                reply = future.result(seconds)
            except (TimeoutError, DeviceError) as error:
                why = str(error) or f"it was silent for {seconds:g} s, or has too many clients"
                self.failure = why, time.monotonic()
                raise DeviceError(why) from None
        if not isinstance(reply, str):
            return reply
        failure, answer = json.loads(reply)
        if failure:
            raise DeviceError(failure)
        return answer


def _explained(error: Exception, *, is_open: bool) -> str:
    if not is_open:
        return "it refused the connection: start `tvmsched serve` there"
    if isinstance(error, AttributeError) or "has no function" in str(error):
        return "it is a TVM server, but not `tvmsched serve`"
    return f"the connection was lost ({reason(error)})"


_opening = threading.RLock()
_links: dict[tuple[str, int, str], Link] = {}


def _forget_in_child() -> None:
    global _opening
    _opening = threading.RLock()
    _links.clear()


os.register_at_fork(after_in_child=_forget_in_child)


def connect(
    host: str, port: int, key: str, device: str, make: Callable[[Link], T]
) -> tuple[T, dict[str, Any]]:
    """Return the link's user for `device`, made if need be, and what the server says of the device.

    With a `key`, the address is that of a tracker, which chooses the server.
    """
    with _opening:
        link = _links.get((host, port, key))
        age = time.monotonic() - link.failure[1] if link and link.failure else 0
        if link is None or link.is_closed or age > _REMEMBER_FAILURE_SECONDS:
            link = _links[host, port, key] = Link(host, port, key)
        user = link.users[device] = link.users.get(device) or make(link)
    return user, link.call("describe", device, (), min(timeout(), _MOST_CONNECT_SECONDS))
