"""This module has the few helpers of `tvm.testing` that ordinary programs use."""

from __future__ import annotations

from typing import Any

import numpy as np

from tvmsched.classic import nd

__all__ = ["assert_allclose", "device_enabled", "enabled_targets"]


def assert_allclose(actual: Any, desired: Any, rtol: float = 1e-7, atol: float = 1e-7) -> None:
    np.testing.assert_equal(np.shape(actual), np.shape(desired))
    np.testing.assert_allclose(actual, desired, rtol, atol)


def device_enabled(target: Any) -> bool:
    return nd.device(target).exist


def enabled_targets() -> list[tuple[str, nd.Device]]:
    return [(x, nd.device(x)) for x in ("llvm", "cuda", "opencl") if device_enabled(x)]
