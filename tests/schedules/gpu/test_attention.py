import numpy as np
import pytest

from tests.nets import Net, assert_close
from tests.schedules.test_attention import attention, feed


def _is_one_kernel(card, model):
    return len(card.sources(model)) == 1


@pytest.mark.parametrize(
    ("heads", "sizes"), [(2, (1, 128, 128, 64)), (3, (2, 50, 77, 30)), (1, (1, 5, 150, 128))]
)
def test_it_is_one_kernel(card, heads, sizes):
    net = Net()
    given = feed(net, *sizes)
    given["q"][0, 3, 0], given["mask"][4], given["mask"][2, :70] = np.nan, -np.inf, -np.inf
    out, _ = attention(net, *(net.input(x, name) for name, x in given.items()), heads)
    results = (model := card.compile(net.model(out)))(**given)

    q, k, v = (x.astype(float).reshape(*x.shape[:2], heads, -1) for x in map(given.get, "qkv"))
    with np.errstate(invalid="ignore"):
        powers = np.exp(np.einsum("bihd,bjhd->bhij", q, k) * 0.3 + given["mask"])
        due = np.einsum("bhij,bjhd->bihd", powers / powers.sum(-1, keepdims=True), v)
    assert_close(results, [due.reshape(results[0].shape).astype(np.float32)])
    assert _is_one_kernel(card, model)


def test_symbolic_lengths(card):
    net = Net()
    shapes = {"q": "bin", "k": "bjn", "v": "bjn", "mask": "ij"}
    names = (
        net.input(np.float32(0), name, [64 if x == "n" else x for x in shape])
        for name, shape in shapes.items()
    )
    sizes = ((2, 40, 30), (1, 1, 1), (1, 97, 3), (2, 1, 130))
    model = card.check_sizes(net, attention(net, *names, 2)[0], (feed(net, *x, 64) for x in sizes))
    assert _is_one_kernel(card, model)


@pytest.mark.cards("cuda")
def test_the_weights_may_be_an_output_too(card):
    net = Net()
    card.check(net, *attention(net, *map(net.input, feed(net, 1, 20, 33, 16).values()), 2))


@pytest.mark.parametrize("options", [{}, {"is_causal": 1}, {"softcap": 3.0}], ids=str)
@pytest.mark.cards("cuda-wide")
def test_heads_that_share_their_keys(card, options):
    net = Net(opset=23)
    q, k, v = (net.input((1, heads, 140, 16)) for heads in (4, 2, 2))
    assert _is_one_kernel(card, card.check(net, net.Attention(q, k, v, **options)))


@pytest.mark.parametrize("exact", [False, True])
@pytest.mark.cards("cuda")
def test_only_an_exact_kernel_reads_the_tiles_that_a_causal_mask_hides(card, exact):
    net = Net(opset=23)
    q, k, v = (net.input((1, 1, 140, 16)) for _ in "qkv")
    net.feed[v][0, 0, -1] = np.nan
    model = card.compile(net.model(net.Attention(q, k, v, is_causal=1)), exact=exact)
    (result,) = model(**net.feed)
    assert np.isnan(result[0, 0, -1]).all()
    assert np.isnan(result[0, 0, 0]).all() == exact


@pytest.mark.parametrize(
    ("dtype", "precision", "bits"),
    [("float16", None, 11), ("float32", "bfloat16", 8), ("float32", "tf32", 11)],
)
@pytest.mark.cards("cuda", "cuda-sm75")
def test_on_tensor_cores(card, dtype, precision, bits):
    net = Net(opset=23)
    # Every type holds these exactly, so only the weights and the result are rounded.
    q, k, v = (net.rng.integers(-4, 5, (1, 2, 90, 64)) / 4 for _ in "qkv")
    out = net.Attention(*(net.input(x.astype(dtype)) for x in (q, k, v)), is_causal=1, scale=0.25)
    (result,) = (model := card.compile(net.model(out), precision=precision))(**net.feed)
    powers = np.tril(np.exp(q @ k.swapaxes(2, 3) / 4))
    due = powers / powers.sum(-1, keepdims=True) @ v
    np.testing.assert_allclose(result, due, rtol=0, atol=2 * 2.0**-bits)
    assert _is_one_kernel(card, model)
    assert card.uses_tensor_cores(model) == bool(card.description.tensor_core(precision or dtype))
