"""This module connects to `tvmsched serve`, over TVM's RPC.

A thread makes the calls, so that one that is given up on can still be answered, and leave the link
in step. A server takes only a few clients, so all of a process's models share a connection, and it
is closed once nothing uses it.
"""

from __future__ import annotations

import contextlib
import json
import os
import queue
import threading
import time
import weakref
from collections.abc import Callable, Sequence
from concurrent import futures
from dataclasses import dataclass, field
from typing import Any, TypeVar

from tvmsched.errors import DeviceError, reason
from tvmsched.runtime.devices.rpc import Client
from tvmsched.runtime.host import interrupts

T = TypeVar("T")

PREFIX = "tvmsched."
"""The names of the functions that the server registers start with this."""
PROTOCOL = 4
"""This numbers the forms of those functions' arguments. Both ends must have the same."""
UNFINISHED = "unfinished"
"""A server gives this answer while its kernels run on, and is then told to `wait` or to `stop`."""
POLL_SECONDS = 0.1

_LINGER_SECONDS = 1.0
# Asking whether a device exists is often done several times in a row. A silent link has this
# long to answer after all, and so to keep what it holds.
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


@dataclass
class _Job:
    name: str
    message: str
    blobs: Sequence[Any]
    wanted: int
    reply: futures.Future[tuple[str, Any]] = field(default_factory=futures.Future)
    is_wanted: bool = True


class Link:
    def __init__(self, host: str, port: int, key: str) -> None:
        self.failure: tuple[str, float] | None = None
        """This says why the link can't be used now, and since when."""
        self.is_closed = False
        self.released: list[int] = []
        """These go with the next call, since the collector may run in the middle of one."""
        self.users = weakref.WeakValueDictionary[str, Any]()
        """The link stays open while any of these, a stream for each device, is alive."""
        self._process, self._lock = os.getpid(), threading.Lock()
        self._jobs: queue.SimpleQueue[_Job] = queue.SimpleQueue()
        self._overdue: _Job | None = None
        threading.Thread(target=self._serve, args=(host, port, key), daemon=True).start()

    @property
    def is_lost(self) -> bool:
        """Return whether it is time to connect anew."""
        failure = self.failure
        age = time.monotonic() - failure[1] if failure and not self._has_answered_late() else 0
        return self.is_closed or age >= _REMEMBER_FAILURE_SECONDS

    def _has_answered_late(self) -> bool:
        return bool((job := self._overdue) and job.reply.done() and not job.reply.exception())

    def _serve(self, host: str, port: int, key: str) -> None:
        client: Client | None = None

        def ask(name: str, *arguments: Any) -> tuple[str, Any]:
            if not (client and client.has(PREFIX + name)):
                raise DeviceError("it is a TVM server, but not `tvmsched serve`")
            return client.call(PREFIX + name, *arguments)

        while not (self.is_closed and self._jobs.empty()):
            try:
                job = self._jobs.get(timeout=_LINGER_SECONDS)
            except queue.Empty:
                with _opening:
                    self.is_closed |= not self.users
                continue
            try:
                client = client or (Client.from_tracker if key else Client)(host, port, key)
                reply = ask(job.name, job.message, job.blobs, job.wanted)
                while reply[0] == UNFINISHED:
                    reply = ask("wait" if job.is_wanted else "stop", json.dumps([[], "cpu"]))
                job.reply.set_result(reply)
            except (DeviceError, OSError, TypeError, ValueError) as error:
                self.failure = _explained(error, is_open=client is not None), time.monotonic()
                self._overdue = None
                # If it had worked, a new link may well work at once.
                self.is_closed |= client is not None and isinstance(error, OSError)
                job.reply.set_exception(DeviceError(self.failure[0]))
                break
        if client:
            client.close()

    def call(
        self, name: str, request: Any, seconds: float, blobs: Sequence[Any] = (), wanted: int = 0
    ) -> Any:
        """Call a function of the server on JSON and bytes. It gives JSON, or the bytes `wanted`."""
        if self._process != os.getpid():
            raise DeviceError("its connection belongs to the process that this one forked from")
        with self._lock:
            self._recover()
            released = [self.released.pop() for _ in range(len(self.released))]
            job = _Job(name, json.dumps([released, request]), blobs, wanted)
            try:
                self._jobs.put(job)
                if not self._is_answered(job, time.monotonic() + seconds):
                    why = f"it was silent for {seconds:g} s, or has too many clients"
                    self.failure, self._overdue = (why, time.monotonic()), job
                    raise DeviceError(why)
            finally:
                job.is_wanted = False
        text, data = job.reply.result()
        failure, answer = json.loads(text)
        if failure:
            raise DeviceError(failure)
        return data if wanted else answer

    def _is_answered(self, job: _Job, deadline: float) -> bool:
        while (left := deadline - time.monotonic()) > 0:
            with contextlib.suppress(TimeoutError):
                job.reply.exception(min(left, POLL_SECONDS))
                return True
            interrupts.check()
            if self.failure and not job.reply.done():  # an abandoned job before it has failed
                raise DeviceError(self.failure[0])
        return job.reply.done()

    def _recover(self) -> None:
        """Raise if the link has failed, unless the answer that it timed out on has since come."""
        if (job := self._overdue) and (failure := self.failure):
            left = failure[1] + _REMEMBER_FAILURE_SECONDS - time.monotonic()
            futures.wait([job.reply], max(left, 0))
            with _opening:
                if self._has_answered_late() and not self.is_closed:
                    self.failure = self._overdue = None
        if self.failure or self.is_closed:
            raise DeviceError(self.failure[0] if self.failure else "the connection was closed")


def _explained(error: Exception, *, is_open: bool) -> str:
    if not is_open:
        return "it refused the connection: start `tvmsched serve` there"
    is_ours = isinstance(error, DeviceError)
    return str(error) if is_ours else f"the connection was lost ({reason(error)})"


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
    address = host, port, key
    while True:
        with _opening:
            link = _links.get(address)
            if is_new := link is None or link.is_lost:
                if link:
                    link.is_closed = True
                _links[address] = Link(*address)
            link = _links[address]
            user = link.users[device] = link.users.get(device) or make(link)
        try:
            return user, link.call("describe", device, min(timeout(), _MOST_CONNECT_SECONDS))
        except DeviceError:
            if is_new or not link.is_closed:
                raise
