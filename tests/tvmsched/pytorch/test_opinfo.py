"""Operators drawn from PyTorch's OpInfo database, under torch.compile, against eager PyTorch.

OPINFO_SEED draws others.
"""

import itertools
import os
import random
import warnings

import pytest

torch = pytest.importorskip("torch")

from torch.utils import _pytree  # noqa: E402

from tvmsched import pytorch  # noqa: E402

# These give memory that was never written.
UNSPECIFIED = """
    empty empty_like empty_permuted empty_strided new_empty new_empty_strided resize_ resize_as_
""".split()
# Random numbers are always left to PyTorch, so that a seed gives what it does there.
RANDOM = """
    alpha_dropout bernoulli cauchy dropout dropout2d dropout3d exponential feature_alpha_dropout
    fractional_max_pool2d fractional_max_pool3d geometric log_normal multi_head_attention_forward
    multinomial normal pca_lowrank rand_like randint randint_like randn randn_like rrelu
    scaled_dot_product_attention svd_lowrank uniform
""".split()


def database():
    """Return the operators that take float32 on a CPU. Those of `jiterator` need CUDA."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        from torch.testing._internal.common_methods_invocations import op_db

    on_cpu = (x for x in op_db if torch.float32 in x.supported_dtypes("cpu"))
    return [x for x in on_cpu if not x.name.startswith("jiterator")]


def samples(info, count, choose, dtype=torch.float32):
    found = list(itertools.islice(info.sample_inputs("cpu", dtype), 40))
    return choose.sample(found, min(count, len(found)))


def left_in_torch(info, sample):
    """Check one sample's values, and return what PyTorch ran of it."""
    operator, given = info.op, (sample.input, sample.args, sample.kwargs)

    def function(first, args, kwargs):
        return operator(first, *args, **kwargs)

    def run(how):
        copies = _pytree.tree_map_only(torch.Tensor, copied, given)
        torch.manual_seed(0)
        return _pytree.tree_leaves(how(*copies))

    torch.compiler.reset()
    fast = torch.compile(function, backend="tvmsched", dynamic=False)
    torch._dynamo.utils.counters.clear()
    due, found = run(function), run(fast)
    if info.name in UNSPECIFIED:
        due, found = ([(x.shape, x.dtype == torch.float32) for x in y] for y in (due, found))
    torch.testing.assert_close(found, due, equal_nan=True, rtol=1e-4, atol=1e-4)
    breaks = ["a graph break"] * bool(torch._dynamo.utils.counters["graph_break"])
    return pytorch.report(fast).left_in_torch + breaks


def copied(x):
    """Copy a tensor with its whole storage, which `as_strided` can read."""
    if x.layout != torch.strided:
        return x.clone()
    return x.new_empty(0).set_(x.untyped_storage().clone(), x.storage_offset(), x.shape, x.stride())


@pytest.mark.thorough
@pytest.mark.filterwarnings("ignore")
def test_most_operators_run_wholly_here_and_none_is_wrong():
    choose, left = random.Random(seed := int(os.environ.get("OPINFO_SEED", "0"))), {}
    operators = [x for x in database() if x.name.removeprefix("nn.functional.") not in RANDOM]
    for info in choose.sample(operators, 150):
        torch.manual_seed(seed)
        (sample,) = samples(info, 1, choose)
        try:
            left[info.full_name] = left_in_torch(info, sample)
        except Exception as error:
            error.add_note(f"The operator is {info.full_name}, on {sample.summary()}.")
            raise
    left = {name: what for name, what in left.items() if what}
    assert 150 - len(left) >= 130, left
