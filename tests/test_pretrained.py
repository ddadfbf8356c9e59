"""Real models, and the tutorials that run them. They skip where those don't download."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest

import tvmsched as ts
from benchmarks import to_gguf
from tests import manual
from tests.nets import assert_close, reference
from tvmsched.llm import checkpoint, gguf_file


def test_minilm_matches_onnx_runtime(minilm):
    ids = np.random.default_rng(0).integers(30522, size=(2, 37))
    mask = (np.arange(37) < [[37], [20]]).astype(np.int64)
    feed = {"input_ids": ids, "attention_mask": mask, "token_type_ids": ids % 2}
    model = ts.compile(minilm)
    assert_close(model(**feed), reference(onnx.load(minilm), feed))
    with pytest.raises(ts.InputError, match=r"index 30522 .*'input_ids'"):
        model(**feed | {"input_ids": np.full_like(ids, 30522)})


def test_the_tutorial_ranks_the_relevant_sentence_first(minilm):
    pytest.importorskip("tokenizers")
    script = Path(__file__).parents[1] / "tutorials" / "rank_sentences.py"
    texts = ["Where do penguins live?", "Interest rates rose.", "These birds nest in Antarctica."]
    lines = subprocess.check_output([sys.executable, script, *texts], text=True).splitlines()
    assert lines[1].endswith(texts[2])
    assert lines[2].endswith(texts[1])


@pytest.mark.thorough
def test_the_language_models_tutorial(smollm, monkeypatch, capsys):
    printed = manual.tutorial("language_model", monkeypatch, capsys)
    assert "Paris" in printed
    assert "doesn't fit in the budget of cpu:1" in printed


@pytest.mark.thorough
def test_a_gguf_file_tokenizes_as_the_model_does(smollm, tmp_path):
    to_gguf.write(smollm, path := tmp_path / "smol.gguf", lambda _: to_gguf.Types.F16)
    ours, theirs = (
        x.read(at, None).vocabulary() for x, at in ((gguf_file, path), (checkpoint, smollm))
    )
    sample = (manual.ROOT / "README.md").read_text() + " naïve 日本語 🙂 12345\n\n  \t<|im_end|>x"
    assert ours.encode(sample) == theirs.tokenizer.encode(sample).ids
    assert "".join(ours.decoded(ours.encode(sample), ())) == sample.replace("<|im_end|>", "")
    assert theirs.tokenizer.token_to_id("<|im_end|>") in ours.stops
