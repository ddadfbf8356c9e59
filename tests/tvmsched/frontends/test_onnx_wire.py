"""The parser that leaves weights in their file is checked against protobuf's own."""

import numpy as np
import onnx
import pytest
from google.protobuf.message import DecodeError

from tests.nets import Net
from tvmsched.frontends.onnx import wire
from tvmsched.runtime.formats.archive import File


def _model(seed):
    x = (net := Net(seed)).input((1, 200))
    for rows, columns in ((200, 3), (3, 9000), (9000, 200)):
        x = net.MatMul(x, net.weight(rows, columns))
    return net.model(x)


def _parsed(data, path):
    path.write_bytes(data)
    proto, left = wire.parse(File.open(path))
    for position, blob in left.items():
        assert not proto.graph.initializer[position].raw_data
        proto.graph.initializer[position].raw_data = blob.read()
    return proto, left


@pytest.mark.parametrize("count", [1, 2])
def test_only_large_weights_are_left(count, tmp_path):
    # Messages that follow each other are merged.
    data = b"".join(_model(seed).SerializeToString() for seed in range(count))
    proto, left = _parsed(data, tmp_path / "model.onnx")
    assert proto == onnx.ModelProto.FromString(data)
    assert sorted(left) == [1, 2, 4, 5][: 2 * count]


def test_a_damaged_file_is_refused_or_read_as_protobuf_reads_it(tmp_path):
    whole, rng, refused = _model(0).SerializeToString(), np.random.default_rng(0), 0
    for _ in range(60):
        data = bytearray(whole)
        data[rng.choice([rng.integers(200), -rng.integers(1, 80)])] = rng.integers(256)
        data = bytes(data[: rng.choice([len(data)] * 3 + [rng.integers(1, len(data))])])
        try:
            proto, _ = _parsed(data, tmp_path / "model.onnx")
        except DecodeError:
            refused += 1
        else:
            assert proto == onnx.ModelProto.FromString(data)
    assert 0 < refused < 60
