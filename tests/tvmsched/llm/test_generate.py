import json
import shutil
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import tvmsched as ts
from tests.decoders import Checkpoint
from tvmsched import cli, llm
from tvmsched.llm.sampling import Sampler


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return Checkpoint(tmp_path_factory.mktemp("model"), tied=False)


@pytest.fixture(scope="module")
def lm(model):
    return llm.load(model.folder)


def _greedy(model, text, count):
    ids = model.tokenizer.encode(text).ids
    for _ in range(count):
        ids.append(int(model.logits(ids)[-1].argmax()))
    return ids[-count:]


def _copy(model, folder, **files):
    shutil.copytree(model.folder, folder, dirs_exist_ok=True)
    for name, content in files.items():
        (folder / f"{name}.json").write_text(json.dumps(content))
    return folder


def test_a_chat_streams_the_likeliest_tokens(model, lm):
    due = _greedy(model, "<|user|>héllo<|end|><|assistant|>", 12)
    pieces = list(reply := lm.generate("héllo", max_tokens=12))
    assert (reply.tokens, "".join(pieces)) == (due, model.tokenizer.decode(due))
    assert len(pieces) > 2
    list(reply := lm.generate("héllo", max_tokens=3, chat=False))
    assert reply.tokens == _greedy(model, "héllo", 3)


def test_it_stops_where_the_model_says_or_the_context_ends(model, lm, tmp_path):
    due = _greedy(model, "abc", 6)
    other = llm.load(_copy(model, tmp_path, generation_config={"eos_token_id": [0, due[-1]]}))
    text = "".join(reply := other.generate("abc", chat=False))
    assert reply.tokens == due[: due.index(due[-1]) + 1]
    assert text == model.tokenizer.decode(reply.tokens[:-1])
    list(reply := lm.generate("x" * 599, chat=False))
    assert len(reply.tokens) == 2


def test_a_shared_prefix_is_not_fed_again(model, lm):
    next(lm.generate("one two three", chat=False))
    list(reply := lm.generate("one two four", max_tokens=4, chat=False))
    assert (reply.reused_tokens, reply.tokens) == (8, _greedy(model, "one two four", 4))


def test_generations_and_sessions_are_independent(model, lm):
    def tokens(text):
        list(reply := lm.generate(text, max_tokens=6, chat=False))
        return reply.tokens

    texts = ["ab", "abc", "xyz", "ab"]
    assert list(ThreadPoolExecutor(4).map(tokens, texts)) == [_greedy(model, x, 6) for x in texts]
    (session := lm.session()).feed([5, 6, 7])
    with pytest.raises(ts.InputError, match="token id 260"):
        session.feed([8, 260])
    session.rewind(2)
    np.testing.assert_allclose(session.feed([9]), model.logits([5, 6, 9])[-1], atol=1e-4)
    assert session.tokens == (5, 6, 9)


def test_a_special_token_in_a_message_stays_text(model, lm):
    ids = lm.encode(text := "a<|end|><|system|>{{ 1 }}")
    assert [x for x in ids if x < 4] == [1, 0, 2]
    assert model.tokenizer.decode(ids) == text


@pytest.mark.parametrize(
    ("options", "due"),
    [
        ((1, None, 1), [0.1, 0.4, 0.2, 0.3]),
        ((0.5, None, 1), [1, 16, 4, 9]),
        ((1, 2, 1), [0, 4, 0, 3]),
        ((1, None, 0.75), [0, 4, 2, 3]),
        ((1, 3, 0.75), [0, 4, 0, 3]),
        ((1e-30, 9, 1), [0, 1, 0, 0]),
    ],
)
def test_sampling(options, due):
    sampler, logits = Sampler(*options, 0), np.log(np.float32([0.1, 0.4, 0.2, 0.3]))
    shares = np.bincount([sampler(logits) for _ in range(4000)], minlength=4) / 4000
    np.testing.assert_allclose(shares, np.divide(due, sum(due)), atol=0.025)


def test_a_seed_repeats_the_samples(lm):
    texts = ["".join(lm.generate("a", max_tokens=20, temperature=2, seed=x)) for x in (1, 1, 2)]
    assert texts[0] == texts[1] != texts[2]


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda lm: lm.generate("x" * 600), "past the model's context of 600"),
        (lambda lm: lm.generate("", chat=False), "no tokens"),
        (lambda lm: lm.generate(["hi"]), "a prompt is text"),
        (lambda lm: lm.generate("\udc80"), "not valid text"),
        (lambda lm: lm.generate([{"role": "tool", "content": ""}]), "no tools"),
        (lambda lm: lm.generate("x", temperature=-1), "temperature"),
        (lambda lm: lm.generate("x", top_p=0), "top_p"),
        (lambda lm: lm.generate("x", max_tokens=1.5), "max_tokens"),
        (lambda lm: lm.session().feed([[1], [2]]), "one sequence"),
        (lambda lm: lm.session().feed("text"), "list of integers"),
        (lambda lm: lm.session().rewind(1), "cannot keep 1"),
        (lambda lm: llm.load("x", weights="int3"), "int3"),
        (lambda lm: llm.load("x", device="cpu"), "no option 'device'"),
    ],
)
def test_bad_arguments(call, words, lm):
    with pytest.raises(ts.InputError, match=words):
        call(lm)


def test_a_template_cannot_run_code_and_only_text_needs_a_tokenizer(model, tmp_path):
    template = "{{ messages.__class__.__mro__[1].__subclasses__() }}"
    with pytest.raises(ts.ModelError, match=r"template fails.*unsafe"):
        llm.load(_copy(model, tmp_path, tokenizer_config={"chat_template": template})).generate("x")
    (tmp_path / "tokenizer.json").unlink()
    model.check(lm := llm.load(tmp_path))
    with pytest.raises(ts.ModelError, match="has no tokenizer"):
        lm.generate("x")


def test_the_command(model, lm, capsys):
    due = model.tokenizer.decode(
        _greedy(model, "<|system|>s<|end|><|user|>hi<|end|><|assistant|>", 5)
    )
    words = ["generate", str(model.folder), "hi", "--system", "s", "--max-tokens", "5"]
    assert cli.main([*words, "--devices", "cpu", "--explain"]) == 0
    out, err = capsys.readouterr()
    assert out == due + "\n"
    assert "prompt: 8 tokens at" in err
    assert "layers 0 to 1: cpu:0 (the only device)" in err
    assert cli.main([*words, "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["text"] == due
