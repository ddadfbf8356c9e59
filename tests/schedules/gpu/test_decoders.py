import pytest

from tests import decoders


@pytest.mark.parametrize(
    ("name", "rounds"),
    [("q4_0", 1), ("q8_0", 1), ("q6_k", 1), ("q5_1", 1), ("float16", 0), ("q4_1", 0)],
)
@pytest.mark.sampled(3)
def test_products(name, rounds, card):
    model = decoders.check_products(name, rounds, card.compile, rows=(2, 35))
    has_dots = any("__dp4a" in source for source in card.sources(model))
    assert has_dots == (rounds and card.description.kind == "cuda")


@pytest.mark.parametrize("form", decoders.HEADS)
@pytest.mark.sampled(2)
def test_attention_over_a_cache(form, card):
    dtype = "f4" if "float16" in card.description.lacks else "f2"
    decoders.check_attention(form, dtype, card.compile, steps=(67, 1, 15, 1))
