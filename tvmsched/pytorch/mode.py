"""An EagerMode makes every new tensor a DeviceTensor."""

from __future__ import annotations

import threading
import weakref
from collections.abc import Callable
from typing import Any

from torch.utils._python_dispatch import _get_current_dispatch_mode

from tvmsched.eager import storage
from tvmsched.pytorch.device_tensor import Scope, Wrapping
from tvmsched.runtime import devices
from tvmsched.runtime.devices.base import Device
from tvmsched.runtime.plan import HOST

_thread = threading.local()


def _end(wrapping: Wrapping, scope: Scope) -> None:
    """End a scope. From another thread, or beneath another mode, `wrapping` stays but is idle."""
    wrapping.scopes[:] = [x for x in wrapping.scopes if x is not scope]
    if not wrapping.scopes and _get_current_dispatch_mode() is wrapping:
        _thread.wrapping = None
        wrapping.__exit__(None, None, None)


class EagerMode:
    """An EagerMode makes each new tensor in this thread a DeviceTensor.

    The mode lasts from now until it is closed or deleted, or to the end of a `with` block.
    """

    def __init__(self, device: Any = HOST) -> None:
        self._scope = Scope(storage.present(device))
        self._ending: Callable[[], object] | None = None
        self.__enter__()

    @property
    def device(self) -> Device:
        """Return where operators run and new tensors go. Setting this switches the device."""
        return devices.device(self._scope.device)

    @device.setter
    def device(self, device: Any) -> None:
        self._scope.device = storage.present(device)

    def __enter__(self) -> EagerMode:
        if self._ending is None:
            if getattr(_thread, "wrapping", None) is None:
                _thread.wrapping = Wrapping([]).__enter__()
            _thread.wrapping.scopes.append(self._scope)
            self._ending = weakref.finalize(self, _end, _thread.wrapping, self._scope)
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        if self._ending:
            self._ending()
        self._ending = None
