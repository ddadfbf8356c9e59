import numpy as np
import onnx.parser
import pytest

_TEXT = """
<ir_version: 10, opset_import: ["": 18], producer_name: "maker", domain: "org.example",
 model_version: 3, doc_string: "about", metadata_props: ["characters": "a b"]>
g (float[n, 2] x, int64[?] i, float[2] w, float s) => (float[n, 2] y, z, q, size)
<float[2] w = {1, 2}> { y = Add(x, w)  z = Gather(y, i)  q = Mul(x, s)  size = Shape(x) }
"""


@pytest.fixture
def proto():
    return onnx.parser.parse_model(_TEXT)


@pytest.fixture
def data(proto):
    return proto.SerializeToString()


@pytest.fixture
def feed():
    x = np.arange(6, dtype=np.float32).reshape(3, 2)
    return {"s": np.array(2, np.float32), "x": x, "i": np.array([2, 0])}
