"""ONNX's own node cases: each is right or refused, as the manual says."""

import re

import onnx
import pytest

from tests import conformance
from tvmsched.frontends.onnx import operators  # noqa: F401  (it fills PARAMETERS)
from tvmsched.frontends.onnx.node import PARAMETERS

TEXT = conformance.PAGE.read_text()


@pytest.mark.sampled(8)
@pytest.mark.parametrize("operator", conformance.SUPPORTED)
def test_node_cases(operator):
    refused = conformance.refused(operator)
    if f"onnx {onnx.__version__}," in TEXT:
        assert conformance.row(operator, refused) in TEXT.splitlines()
    for case in conformance.cases()[operator] if PARAMETERS.get(operator) else ():
        if conformance.is_plain(case) and case.name.removeprefix("test_") not in refused:
            assert conformance.passes(case, constant_parameters=True)


def test_the_manual_lists_the_operators():
    assert re.findall(r"(?m)^\| `([\w.]+)`", TEXT) == conformance.SUPPORTED
