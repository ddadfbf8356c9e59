"""Skip absent devices in tests. Installing tvmsched is enough to give pytest all of this.

pytest -rs tutorials/skip_absent_devices.py                           # says why each is skipped
pytest --require-devices=opencl tutorials/skip_absent_devices.py      # in CI, where it must exist
"""

import numpy as np
import pytest

import tvmsched as ts
from tvmsched import relay

x = relay.var("x", shape=(4,))
SQUARE = relay.Function([x], x * x)


def test_on_each_kind_of_device(ts_device: ts.Device) -> None:
    # With no fallback, the test can't pass by quietly using the CPU.
    model = ts.compile(SQUARE, devices=[ts_device], fallback=None)
    assert model(np.arange(4, dtype=np.float32))[0].tolist() == [0, 1, 4, 9]


@pytest.mark.requires_device("cuda:7")
def test_only_where_there_are_eight_gpus() -> None:
    assert ts.device("cuda:7") in ts.devices()


def test_what_a_user_without_the_device_gets() -> None:
    with pytest.warns(ts.FallbackWarning, match="absent"):
        model = ts.compile(SQUARE, devices=["cuda:99"])
    assert str(model.placement[0].device) == "cpu:0"
