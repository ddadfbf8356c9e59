"""Exported libraries, called through ctypes and checked against ONNX Runtime."""

import itertools
from ctypes import byref

import numpy as np
import onnx
import onnx.parser
import pytest

import tvmsched as ts
from tests.exported import Exported, LibraryError, Tensor, tensors
from tests.nets import Net, assert_close, reference, small_cnn
from tests.random_graphs import RandomNet
from tests.tvmsched.test_sessions import STATE, Oracle, decoder
from tvmsched import cli
from tvmsched.model.export import arithmetic, coverage


def parsed(text):
    return onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["": 18]> {text}')


@pytest.fixture
def export(tmp_path):
    def run(proto, bounds=None, **options):
        ts.compile(proto, **options).export_library(path := tmp_path / "net.so", bounds=bounds)
        return Exported(path)

    return run


@pytest.mark.parametrize("seed", range(1, 9))
def test_random_models(seed, export):
    net = RandomNet(seed)
    proto = net.model(*net.grow(6))
    pin = {"*": "cpu", f"op:{net.nodes[0].op_type}": "cpu:1"} if seed % 2 else None
    with export(proto, pin=pin) as session:
        assert_close(session(*net.feed.values()), reference(proto, net.feed))


def test_every_size_within_the_bounds_has_code(export):
    """Empty inputs and each way to broadcast need plans of their own, and other sizes are wrong."""
    proto = parsed("g (float[a, 3] x, float[?, 3] y) => (z, x) { s = Add(x, y)  z = Exp(s) }")
    with export(proto, {"a": (0, 4), "y[0]": 3}) as session:
        for a, b in itertools.product(range(5), range(1, 4)):
            x, y = (np.random.default_rng(n).random((n, 3), np.float32) for n in (a, b))
            if a == b or 1 in (a, b):
                assert_close(session(x, y), [np.exp(x + y), x])
            else:
                with pytest.raises(LibraryError, match=rf"2: .*shapes \[{a}, 3\] \[{b}, 3\]"):
                    session(x, y)
        with pytest.raises(LibraryError, match=r"2: 'y' has y\[0\] = 4, but .* takes 1 to 3"):
            session(x, x)


@pytest.mark.thorough
def test_images_of_any_size_and_bounds_with_a_step(export, tmp_path):
    net = Net()
    x = net.input((1, 3, 8, 8), "image", ["n", 3, "h", "w"])
    x = net.Relu(net.Conv(x, net.weight(16, 3, 3, 3), pads=[1] * 4))
    low = net.Conv(x, net.weight(16, 16, 3, 3), pads=[1] * 4, strides=[4, 4])
    proto = net.model(net.Add(x, net.Resize(low, None, np.float32([1, 1, 4, 4]))))
    with export(proto, {"h": range(4, 257, 4)}) as session:
        for shape in ((1, 3, 4, 4), (3, 3, 256, 36), (2, 3, 20, 500), (1, 3, 8, 8)):
            assert_close(session(x := net.random(*shape)), reference(proto, {"image": x}))
        with pytest.raises(LibraryError, match=r"2: 'image' has h = 6, but .* in steps of 4"):
            session(net.random(1, 3, 6, 8))
    assert '"h"  4 to 256, in steps of 4' in (tmp_path / "net.h").read_text()


def test_state_grows_survives_a_failure_and_can_be_moved(export, tmp_path):
    net, proto = decoder()
    first = export(proto, {"past": 12, "batch": 3, "tokens": 4}, state=STATE)
    with first, Exported(tmp_path / "net.so") as second:
        oracles = {first: Oracle(net, proto), second: Oracle(net, proto, 3)}
        for tokens, (session, oracle) in itertools.product((3, 1, 1, 4), oracles.items()):
            oracle.step(session, tokens)
            with pytest.raises(LibraryError, match=r"3: index 20 .* size 20, at .*'embed'"):
                session(np.full((oracle.batch, 2), 20))
        oracle = oracles[second]
        assert_close(states := list(map(second.state, range(3))), oracle.state.values())
        for index, value in enumerate(states):
            first.ask("set_state", index, tensors(value))
        oracle.step(first, 4)
        with pytest.raises(LibraryError, match=r"2: 'past.key' has past = 13.*reset the state"):
            oracle.step(first)
        first.function("reset_state")(first.session)
        with pytest.raises(LibraryError, match="no value until the first call"):
            first.state(0)
        Oracle(net, proto, 2).step(first)


@pytest.mark.thorough
def test_a_mask_as_long_as_the_cache_and_the_tokens(export):
    proto = parsed("""g (float[b, new] x, float[b, total] mask, float[b, past] old) => (y, all) {
        all = Concat <axis = 1> (old, x)  masked = Mul(all, mask)  y = ReduceSum(masked) }""")
    with export(
        proto, dict.fromkeys(("new", "total", "past"), 600), state={"old": "all"}
    ) as session:
        for total, new in ((5, 5), (6, 1), (7, 1), (307, 300)):
            (y,) = session(np.ones((2, new), "f"), np.ones((2, total), "f"))
            assert y.item() == 2 * total


def test_loops_branches_and_random_numbers(export):
    proto = parsed("""g (int64 n, bool flip, float[4] x) => (y, noise) {
        yes = Constant <value = bool {1}> ()
        doubled = Loop(n, yes, x) <body = b (int64 i, bool c, float[4] a) => (bool d, float[4] e) {
            d = Identity(c)  e = Add(a, a) }>
        y = If(flip) <then_branch = t () => (float[4] p) { p = Neg(doubled) },
                      else_branch = f () => (float[4] q) { q = Identity(doubled) }>
        noise = RandomUniformLike(x) }""")
    x, noises = np.float32([1, 2, 3, 4]), set()
    with export(proto) as session:
        for n, flip in ((0, False), (3, True), (5, False)):
            y, noise = session(np.int64(n), flip, x)
            assert_close([y], [x * (-1) ** flip * 2**n])
            noises.update(noise.tolist())
    assert len(noises) == 12


def test_bad_arguments_give_a_code_and_a_message(tmp_path):
    net, name = Net(), 'x */ "??/\\%s\né'
    proto = net.model(net.MatMul(net.input((2, 4), name, ["%n*/", 4]), net.weight(4, 4)))
    ts.compile(proto).export_library(path := tmp_path / "2 odd,name.so")
    with Exported(path, name="model_2_odd_name") as session:
        spec = session.signature.inputs[0]
        assert (spec.name.decode(), spec.shape[: spec.rank]) == (name, [-1, 4])
        x, y = np.ones((2, 2, 4), np.float32)
        huge = (Tensor * 1)(Tensor(x.ctypes.data, 32, b"float32", 2, (1 << 30, 4)))
        for inputs, outputs, message in (
            (
                tensors(x.astype(float)),
                tensors(y),
                "given as float64, but in the model it is float32",
            ),
            (tensors(x[0]), tensors(y), "rank 1"),
            (tensors(x.reshape(4, 2)), tensors(y), "size 2 along axis 1, but the model takes 4"),
            (huge, tensors(y), "needs 17179869184 bytes, but its data has 32"),
            (tensors(x), tensors(y[0]), "needs 32 bytes, but its data has 16"),
            (tensors(x), tensors(y.view(np.int32)), "given as int32"),
            (tensors(x), tensors(x), "overlaps"),
            (tensors(x), (Tensor * 1)(), "its data has 0"),
            (None, tensors(y), "NULL"),
        ):
            with pytest.raises(LibraryError, match=f"(?s)^1: .*{message}"):
                session.ask("run", inputs, outputs)
        assert (y == 1).all()
        assert session.function("run")(session.session, None, None, None) == 1
        with pytest.raises(LibraryError, match="no state 0"):
            session.ask("get_state", 0, byref(Tensor()))
        assert_close(session(x), reference(proto, {name: x}))
    with pytest.raises(LibraryError, match="threads must be"):
        Exported(path, -1, "model_2_odd_name")


def test_what_cannot_be_exported_is_refused_by_name(tmp_path, monkeypatch):
    def refused(message, text, name="net.so", options=None, **given):
        with pytest.raises(ts.Error, match=message):
            ts.compile(parsed(text), **options or {}).export_library(tmp_path / name, **given)

    plain = "g (float[n] x) => (y) { y = Neg(x) }"
    with pytest.warns(ts.FallbackWarning):
        refused("may use cuda:7", plain, options={"devices": "cuda:7"})
    refused("from node 'NonZero_0' on", "g (float[n] x) => (y) { y = NonZero(x) }")
    refused("'s' is not one", "g (float[2] x) => (s) { s = SequenceConstruct(x) }")
    refused("'x' has no declared shape", "g (float[] x) => (y) { y = Neg(x) }")
    refused("more axes than the 8", "g (float[1,1,1,1,1,1,1,1,2] x) => (y) { y = Neg(x) }")
    refused("must end in .so", plain, "net.dll")
    refused("no such folder", plain, "missing/net.so")
    refused("needs the C compiler 'none'", plain, cc="none")
    refused("no symbolic dimension 'm'.* are 'n'", plain, bounds={"m": 4})
    for bound in (0, (3, 2), (-1, 2), 2.5, "8", 1 << 31, range(8, 0, -1)):
        refused("the bound of 'n' is its largest size", plain, bounds={"n": bound})
    monkeypatch.setattr(coverage, "_MOST_PLANS", 1)
    refused("need over 1 plans, as for n = 0", plain, bounds={"n": (0, 4)})
    assert not list(tmp_path.iterdir())
    (tmp_path / "net.h").write_text("/* mine */")
    refused("not from an earlier export", plain)


def test_without_bounds_sizes_that_get_no_code_are_warned_of(export, monkeypatch):
    monkeypatch.setattr(coverage, "_MOST_WITHOUT_BOUNDS", 1)
    with pytest.warns(UserWarning, match="no code for some sizes, such as a = "):
        session = export(parsed("g (float[a] x, float[b] y) => (z) { z = Add(x, y) }"))
    with session, pytest.raises(LibraryError, match="2: there is no code"):
        session(np.ones(1, "f"), np.ones(2, "f"))


def test_the_command(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    net, proto = small_cnn(batch="n")
    onnx.save(proto, "cnn.onnx")
    assert cli.main("compile cnn.onnx --bound n=4".split()) == 1
    assert cli.main("compile cnn.onnx -o libcnn.so --name 1st".split()) == 1
    assert "names of C functions" in capsys.readouterr().err
    assert cli.main("compile cnn.onnx -o libcnn.so --name cnn --bound n=1:5:2".split()) == 0
    assert '"n"  1 to 5, in steps of 2' in (tmp_path / "libcnn.h").read_text()
    with Exported(tmp_path / "libcnn.so", 3, "cnn") as session:
        assert_close(session(x := net.random(5, 3, 32, 32)), reference(proto, {"image": x}))


@pytest.mark.parametrize("seed", range(8))
def test_an_arena_laid_out_for_some_sizes_has_no_overlap_for_others(seed):
    rng = np.random.default_rng(seed)
    uses = [rng.integers(time, time + 6, 3).tolist() for time in range(30)]
    examples, sizes = (dict(enumerate(rng.integers(0, 5000, 36).tolist())) for _ in range(2))
    offsets, total = arithmetic.Arithmetic().pack(uses, sizes, examples)
    for time in range(len(uses)):
        live = {*itertools.chain(*uses[: time + 1])} & {*itertools.chain(*uses[time:])}
        spans = sorted((offsets[b], offsets[b] + sizes[b]) for b in live)
        assert all(a[1] <= b[0] for a, b in itertools.pairwise([*spans, (total,)]))
