from dataclasses import replace

import pytest

import tvmsched as ts
from tests.nets import assert_close, reference

# With few units a small problem gets the large tiles, and with many its sums are split.
_CARDS = {
    "cuda": ("cuda", {"units": 2}),
    "cuda-wide": ("cuda", {"units": 132}),
    "cuda-sm75": ("cuda", {"units": 2, "capability": 75, "shared_bytes": 64 << 10}),
    "opencl": ("opencl", {"units": 8, "is_cpu": False}),
}


class Card:
    """Compiles for a device, with no fallback, and keeps the source of the kernels."""

    def __init__(self, device):
        self.device, self.description = device, device._describe()

    def compile(self, proto, **options):
        return ts.compile(proto, devices=self.device, fallback=None, **options)

    def check(self, net, *outputs, **options):
        model = self.compile(proto := net.model(*outputs), **options)
        assert_close(model(**net.feed), reference(proto, net.feed))
        return model

    def check_sizes(self, net, output, feeds):
        model = self.compile(proto := net.model(output))
        for feed in feeds:
            assert_close(model(**feed), reference(proto, feed))
        return model

    @staticmethod
    def sources(model):
        return [x.source for x in model.placement._plan.kernels.values()]

    def uses_tensor_cores(self, model):
        return any("mma.sync" in x for x in self.sources(model))


def pytest_generate_tests(metafunc):
    """A test runs on the first CUDA card and on OpenCL, unless its `cards` marker names others."""
    marker = metafunc.definition.get_closest_marker("cards")
    names = marker.args if marker else ("cuda", "opencl")
    cards = [pytest.param(x, marks=pytest.mark.requires_device(_CARDS[x][0])) for x in names]
    metafunc.parametrize("card", cards, indirect=True)


@pytest.fixture
def card(request, monkeypatch):
    """Schedule for each kind of GPU in turn. OpenCL gets a GPU's schedules even on a CPU."""
    kind, changes = _CARDS[request.param]
    device = ts.device(kind)
    described = replace(device._describe(), **changes)
    monkeypatch.setattr(type(device), "_describe", lambda _: described)
    return Card(device)
