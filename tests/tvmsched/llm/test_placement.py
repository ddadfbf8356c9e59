import numpy as np
import pytest

import tvmsched as ts
from tests.decoders import Checkpoint
from tests.tvmsched.test_server import serving
from tvmsched import llm

pytestmark = pytest.mark.filterwarnings("error::tvmsched.FallbackWarning")
SLOW = {"gflops": 1, "memory_gbps": 1, "launch_us": 1, "copy_gbps": 1, "copy_us": 1}
# Shipping a weight takes longer than the CPU does for a token, and less than for a prompt.
FAST = {"gflops": 500, "memory_gbps": 200, "launch_us": 1, "copy_gbps": 0.2, "copy_us": 1}


def _on(placement, device):
    return {node for step in placement if str(step.device) == device for node in step.nodes}


@pytest.mark.requires_device("opencl")
@pytest.mark.thorough
def test_a_third_on_opencl_with_the_rest_shipped_for_prompts(tmp_path, transfers):
    model = Checkpoint(tmp_path, layers=4, hidden=128)
    budget = sum(x.nbytes for x in model.tensors.values()) // 3
    options = {"memory": {"opencl": budget}, "costs": {"opencl": FAST, "cpu": SLOW}}
    lm = llm.load(tmp_path, devices=["opencl", "cpu"], **options)
    model.check(lm, steps=(40, 1, 1, 5, 1))
    assert budget / 2 < lm.memory["opencl:0"] <= budget

    placement, session = lm.placement, lm.session()
    assert _on(placement.decoding, "opencl:0") < _on(placement.prompt, "opencl:0")
    assert "weights are shipped" in str(placement)
    assert "doesn't fit in the budget of opencl:0" in str(placement)
    shipped = [
        sum(x.bytes_copied for x in each if "weights" in x.reason and not x.nodes)
        for each in (placement.prompt, placement)
    ]
    assert shipped[0] > budget > shipped[1] == 0
    # Going from a prompt to a token loads nothing again.
    session.feed(range(32))
    transfers.clear()
    session.feed([1])
    assert 0 < sum(transfers) < 16 << 10


def test_the_cache_counts_and_its_growth_moves_layers_off(tmp_path):
    model, budget = Checkpoint(tmp_path), 260_000
    costs = {"cpu:1": FAST | {"copy_gbps": 10}, "cpu:0": SLOW}
    lm = llm.load(tmp_path, devices=["cpu:1", "cpu:0"], memory={"cpu:1": budget}, costs=costs)
    ids, session, placed = np.arange(500) % 260, lm.session(), []
    for start, stop in ((0, 5), (5, 500)):
        np.testing.assert_allclose(
            session.feed(ids[start:stop]), model.logits(ids[:stop])[-1], atol=1e-4
        )
        assert 0 < lm.memory["cpu:1"] <= budget
        placed.append(_on(lm.placement, "cpu:1"))
    assert placed[0] > placed[1]


@pytest.mark.thorough
def test_a_remote_device_holds_a_layer(tmp_path):
    model = Checkpoint(tmp_path)
    with serving() as (_, device):
        model.check(lm := llm.load(tmp_path, pin={"*": "cpu", "layers.1.*": device}))
        assert "layers.1.self_attn" in _on(lm.placement, device)


def test_a_budget_too_small(tmp_path):
    with pytest.raises(ts.DeviceError, match=r"budget of cpu:0 \(9,000\).*raise it"):
        llm.load(Checkpoint(tmp_path).folder, memory={"cpu": 9000})


def test_a_finished_generation_gives_its_cache_up_for_a_session(tmp_path):
    model = Checkpoint(tmp_path, layers=1, max_position_embeddings=16)
    (roomy := llm.load(tmp_path, memory={"cpu": 1 << 20})).session().feed(range(16))
    cache = 16 * 2 * 32 * 4
    lm = llm.load(tmp_path, memory={"cpu": roomy.memory["cpu:0"] + cache * 3 // 2})
    list(lm.generate("x" * 16, chat=False))
    model.check(lm, steps=(16,))
