"""A connection to `tvmsched serve`, over TVM's RPC.

TVM's calls block with no timeout, so a thread makes them, and is abandoned if one goes silent. A
server takes only a few clients, so all of a process's models share a session, and it is closed
once nothing uses it.
"""

from __future__ import annotations

import json
import os
import queue
import threading
import time
import weakref
from concurrent.futures import Future
from typing import Any

from tvmsched.errors import DeviceError, reason

PREFIX = "tvmsched."
"""Of the functions that the server registers."""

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


class Session:
    """Hold one for as long as anything on the server is needed."""

    def __init__(self, link: _Link) -> None:
        self.link = link

    def call(self, name: str, request: Any, *blobs: bytes) -> Any:
        """The server's functions take JSON and bytes, and return one or the other."""
        return self.link.call(name, request, blobs, timeout())


class _Link:
    def __init__(self, host: str, port: int, key: str) -> None:
        self.failure: tuple[str, float] | None = None
        self.is_closed = False
        self.released: list[int] = []
        """Sent with the next call, since the collector may run in the middle of one."""
        self.users: weakref.WeakSet[Session] = weakref.WeakSet()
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

    def call(self, name: str, request: Any, blobs: tuple[bytes, ...], seconds: float) -> Any:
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
_links: dict[tuple[str, int, str], _Link] = {}


def _forget_in_child() -> None:
    global _opening
    _opening = threading.RLock()
    _links.clear()


os.register_at_fork(after_in_child=_forget_in_child)


def connect(host: str, port: int, key: str, device: str) -> tuple[Session, dict[str, Any]]:
    """To a server, or with a `key` to one from a tracker; and what it says of `device`."""
    with _opening:
        link = _links.get((host, port, key))
        age = time.monotonic() - link.failure[1] if link and link.failure else 0
        if link is None or link.is_closed or age > _REMEMBER_FAILURE_SECONDS:
            link = _links[host, port, key] = _Link(host, port, key)
        link.users.add(session := Session(link))
    return session, link.call("describe", device, (), min(timeout(), _MOST_CONNECT_SECONDS))
