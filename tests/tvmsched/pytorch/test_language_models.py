"""Small random models of each family give Transformers' logits."""

import numpy as np
import pytest

from tvmsched import llm

torch, transformers = map(pytest.importorskip, ("torch", "transformers"))

_LLAMA3 = {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0}
_SCALED = {"factor": 4.0, "original_max_position_embeddings": 64, "rope_theta": 300.0}
_SLIDING = {"use_sliding_window": True, "sliding_window": 11, "max_window_layers": 1}


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("llama", {"rope_parameters": _LLAMA3 | _SCALED, "tie_word_embeddings": True}),
        (
            "llama",
            {
                "rope_parameters": {"rope_type": "linear", "factor": 3.0},
                "mlp_bias": True,
                "attention_bias": True,
            },
        ),
        ("mistral", {"sliding_window": 16, "head_dim": 8}),
        ("qwen2", _SLIDING),
        ("qwen3", {"rope_parameters": {"rope_type": "yarn"} | _SCALED, "head_dim": 32}),
    ],
)
def test_logits(family, settings, tmp_path):
    sizes = {"vocab_size": 101, "hidden_size": 48, "intermediate_size": 100, "num_hidden_layers": 2}
    sizes |= {"num_attention_heads": 4, "num_key_value_heads": 2, "max_position_embeddings": 256}
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(family, **sizes, **settings)
    model, ids = transformers.AutoModelForCausalLM.from_config(config), torch.randint(101, (90,))
    with torch.no_grad():
        for x in model.parameters():
            x.normal_(std=0.2 if x.ndim > 1 else 1)
        due = model.eval()(ids[None]).logits[0].numpy()
    model.save_pretrained(tmp_path, max_shard_size="60KB")
    session = llm.load(tmp_path).session()
    found = [session.feed(part.numpy()) for part in ids.split([88, 1, 1])]
    np.testing.assert_allclose(found, due[87:], atol=1e-3)
