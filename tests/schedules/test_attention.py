import numpy as np
import pytest

import tvmsched as ts
from tests.nets import Net, assert_close, reference


def attention(net, q, k, v, mask, heads):
    def split(x, order):
        return net.Transpose(net.Reshape(x, [0, 0, heads, -1]), perm=[0, *order])

    scores = net.Mul(net.MatMul(split(q, [2, 1, 3]), split(k, [2, 3, 1])), 0.3)
    weights = net.Softmax(net.Add(scores, mask))
    mixed = net.Transpose(net.MatMul(weights, split(v, [2, 1, 3])), perm=[0, 2, 1, 3])
    return net.Reshape(mixed, [0, 0, -1]), weights


def feed(net, batch, queries, keys, width):
    q, k, v = (net.random(batch, n, width) for n in (queries, keys, keys))
    mask = np.where(net.random(queries, keys) > 1, -np.inf, 0).astype(np.float32)
    mask[:, 0] = 0
    return {"q": q, "k": k, "v": v, "mask": mask}


@pytest.mark.parametrize(
    ("heads", "sizes"), [(3, (2, 50, 50, 24)), (1, (1, 301, 77, 10)), (4, (1, 97, 600, 4))]
)
def test_it_is_one_launch(heads, sizes, any_cpu):
    net = Net()
    given = feed(net, *sizes)
    given["q"][0, 5, 0], given["mask"][9] = np.nan, -np.inf
    out, _ = attention(net, *(net.input(x, name) for name, x in given.items()), heads)
    (result,) = (model := ts.compile(net.model(out)))(**given)

    q, k, v = (x.astype(float).reshape(*x.shape[:2], heads, -1) for x in map(given.get, "qkv"))
    with np.errstate(invalid="ignore"):
        powers = np.exp(np.einsum("bihd,bjhd->bhij", q, k) * 0.3 + given["mask"])
        due = np.einsum("bhij,bjhd->bihd", powers / powers.sum(-1, keepdims=True), v)
    assert_close([result], [due.reshape(result.shape).astype(np.float32)])
    (step,) = model.placement._plan.steps
    assert len(step.launches) == 1 or sizes[-1] == heads


def test_long_sequences_of_symbolic_length():
    net = Net()
    shapes = {"q": "bin", "k": "bjn", "v": "bjn", "mask": "ij"}
    names = (
        net.input(np.float32(0), name, [32 if x == "n" else x for x in shape])
        for name, shape in shapes.items()
    )
    model = ts.compile(proto := net.model(attention(net, *names, 2)[0]))
    for sizes in ((2, 40, 30), (1, 1, 1), (1, 97, 3), (3, 2, 130), (1, 777, 555)):
        given = feed(net, *sizes, 32)
        assert_close(model(**given), reference(proto, given))


def test_the_weights_may_be_an_output_too():
    net = Net()
    inputs = (net.input(x) for x in feed(net, 1, 20, 33, 16).values())
    net.check(*attention(net, *inputs, 2))


@pytest.mark.parametrize("options", [{}, {"is_causal": 1}, {"softcap": 3.0}])
def test_heads_that_share_their_keys(options):
    net = Net(opset=23)
    q, k, v = (net.input((2, heads, 70, 16)) for heads in (6, 2, 2))
    net.check(net.Attention(q, k, v, **options))
