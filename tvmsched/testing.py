"""This is a pytest plugin for tests that need devices. Installing tvmsched enables it.

It imports nothing more, and asks no driver anything, until a test uses its fixture or its marker.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import pytest

import tvmsched

if TYPE_CHECKING:
    from tvmsched.runtime.devices.base import Device

_KINDS = ("cpu", "opencl", "cuda")


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.getgroup("tvmsched").addoption(
        "--require-devices",
        action="append",
        default=[],
        metavar="opencl,cuda",
        help="fail, rather than skip, the tests that need one of these devices if it is absent",
    )


def _required(config: pytest.Config) -> list[Device]:
    names = ",".join(config.getoption("require_devices")).split(",")
    return [tvmsched.device(name) for name in map(str.strip, names) if name]


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line("markers", "requires_device(*names): skip unless these devices exist")
    try:
        _required(config)
    except tvmsched.Error as error:
        raise pytest.UsageError(f"--require-devices: {error}") from None


def _absence(item: pytest.Item) -> tuple[str, bool] | None:
    """Return why the test can't run, and whether that is a failure."""
    names = [name for mark in item.iter_markers("requires_device") for name in mark.args]
    if "ts_device" in getattr(item, "fixturenames", ()) and hasattr(item, "callspec"):
        names.append(item.callspec.params.get("ts_device", "cpu"))
    absent = [each for each in map(tvmsched.device, names) if not each.exist] if names else []
    required = [each for each in absent if each in _required(item.config)]
    for device in required or absent:
        return f"{device} is absent: {device.why_absent}", bool(required)
    return None


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup(item: pytest.Item) -> None:
    if (absence := _absence(item)) and not absence[1]:
        pytest.skip(absence[0])


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_call(item: pytest.Item) -> None:
    if absence := _absence(item):
        pytest.fail(f"{absence[0]} (--require-devices)", pytrace=False)


@pytest.fixture(params=_KINDS)
def ts_device(request: pytest.FixtureRequest) -> Any:
    """Run the test once for each kind of device, skipping those that are absent."""
    return tvmsched.device(request.param)
