"""State that a session keeps between calls, checked against ONNX Runtime."""

import pickle

import numpy as np
import pytest

import tvmsched as ts
from tests.nets import Net, assert_close, devices_of, reference
from tests.tvmsched.partition.test_automatic import FAST, SLOW

pytestmark = pytest.mark.filterwarnings("error::tvmsched.FallbackWarning")
opencl = pytest.mark.requires_device("opencl")
STATE = {"past.*": "present.*", "total": "new total"}
ROW = 2 * 8 * 4  # the bytes that a token adds to one cache


def renamed(net, tensor, name):
    net.Identity(tensor)
    net.nodes[-1].output[0] = name
    return name


def decoder(ending=lambda net, y: y):
    """One layer of attention over caches that grow, and a total that is replaced."""
    net = Net()
    ids = net.input(np.array([[1]]), "ids", ["batch", "tokens"])
    x = net.Gather(net.weight(20, 16), ids, name="embed")

    def heads(name):
        split = net.Reshape(net.MatMul(x, net.weight(16, 16), name=name), [0, 0, 2, 8])
        return net.Transpose(split, perm=[0, 2, 1, 3])

    def cache(name):
        past = net.input(
            np.zeros((1, 2, 0, 8), np.float32), f"past.{name}", ["batch", 2, "past", 8]
        )
        return renamed(
            net, net.Concat(past, heads(name), axis=-2, name=f"{name}s"), f"present.{name}"
        )

    keys, values = cache("key"), cache("value")
    scores = net.MatMul(heads("query"), net.Transpose(keys, perm=[0, 1, 3, 2]), name="scores")
    mixed = net.MatMul(net.Softmax(scores), values, name="mix")
    total = net.input(np.zeros((1, 16), np.float32), "total", ["batch", 16])
    total = net.Add(total, net.ReduceSum(x, [1], keepdims=0), name="sum")
    y = net.Add(net.Reshape(net.ReduceSum(mixed, [2]), [0, 16]), total)
    return net, net.model(ending(net, y), keys, values, renamed(net, total, "new total"))


class Oracle:
    def __init__(self, net, proto, batch=1):
        self.proto, self.batch = proto, batch
        self.state = {k: x.repeat(batch, 0) for k, x in net.feed.items() if k != "ids"}
        self.rng = np.random.default_rng(0)

    def step(self, session, tokens=1):
        ids = self.rng.integers(20, size=(self.batch, tokens))
        results = session(ids)
        y, *state = reference(self.proto, self.state | {"ids": ids})
        self.state = dict(zip(self.state, state, strict=True))
        assert_close(results, [y])

    def check_state(self, session):
        assert list(session.state) == list(self.state)
        assert_close([x.numpy() for x in session.state.values()], self.state.values())


@pytest.mark.parametrize(
    "pin",
    [
        {},
        pytest.param({"*": "opencl"}, marks=opencl),
        pytest.param({"*": "opencl", "[kv]*s": "cpu:1", "sum": "cpu"}, marks=opencl),
    ],
    ids=str,
)
def test_decoding(pin, monkeypatch):
    monkeypatch.setattr("tvmsched.model.session._FIRST_BYTES", 0)
    net, proto = decoder()
    model = ts.compile(proto, state=STATE, pin=pin)
    assert ([x.name for x in model.inputs], len(model.outputs)) == (["ids"], 1)
    sessions = {model.session(): Oracle(net, proto, batch) for batch in (1, 3)}
    for tokens in (3, 1, 1, 1, 1, 4, 1):
        for session, oracle in sessions.items():
            oracle.step(session, tokens)
    oracle.check_state(session)
    assert str(session.state["past.key"].device) == devices_of(model)["keys"]
    oracle.step(branch := model.session(**session.state))
    branch.reset()
    assert branch.state["past.key"].shape == (3, 2, 12, 8)
    session.reset()
    Oracle(net, proto).step(session, 2)
    assert len(model.profile([[1]])) > 3


@opencl
@pytest.mark.parametrize("has_computed_shape", [False, True])
def test_the_bytes_copied_for_a_token_do_not_grow(has_computed_shape, transfers):
    def ending(net, y):
        return net.Reshape(
            y, net.Max(net.Cast(net.Sign(net.ReduceMax(y, [1], keepdims=0)), to=7), [16])
        )

    net, proto = decoder(ending) if has_computed_shape else decoder()
    model, oracle = ts.compile(proto, state=STATE, pin={"*": "opencl"}), Oracle(net, proto)
    session, moved = model.session(), []
    for _ in range(12):
        transfers.clear()
        oracle.step(session)
        moved.append(sum(transfers) + transfers.within)
    assert len(set(moved[2:])) == 1
    assert sum(step.bytes_copied for step in model.placement) == moved[-1]


def test_a_cache_is_appended_to_in_place():
    net, proto = decoder()
    model, oracle = ts.compile(proto, state=STATE), Oracle(net, proto)
    session, places = model.session(), set()
    for _ in range(5):
        oracle.step(session)
        places.add(session._slots["past.key"].value.ctypes.data)
    assert len(places) == 1
    (step,) = (
        x for x in model.placement._plan.steps if "keys" in dict(x.origins) and len(x.origins) < 4
    )
    assert step.work.moved == 2 * ROW


def test_a_call_that_fails_leaves_the_state_as_it_was():
    net, proto = decoder()
    session, oracle = ts.compile(proto, state=STATE).session(), Oracle(net, proto)
    oracle.step(session, 2)
    for ids, message in (([[99]], "index 99 is out of range"), ([[1], [2]], "batch = 1")):
        with pytest.raises(ts.InputError, match=message):
            session(ids)
    with pytest.raises(ts.InputError, match="but out= has"):
        session.run([[[1]]], out={proto.graph.output[0].name: np.zeros(1, np.float32)})
    oracle.step(session)
    oracle.check_state(session)


@opencl
def test_a_device_that_fails_hands_its_state_over(launches):
    net, proto = decoder()
    model, oracle = ts.compile(proto, state=STATE, pin={"*": "opencl"}), Oracle(net, proto)
    oracle.step(session := model.session(), 2)
    oracle.step(session)
    launches["failing"] = launches["count"] + 7
    with pytest.warns(ts.FallbackWarning, match="cannot run a kernel"):
        oracle.step(session)
    oracle.step(session)
    oracle.check_state(session)
    assert model.memory["opencl:0"] == 0


def test_state_counts_against_a_budget(compiles):
    net, proto = decoder()
    options = {"costs": {"cpu": SLOW, "cpu:1": FAST}, "memory": {"cpu:1": 40_000}, "threads": 1}
    model, oracle = ts.compile(proto, state=STATE, devices=["cpu:1"], **options), Oracle(net, proto)
    session, held = model.session(), []
    with pytest.warns(ts.FallbackWarning, match="no room in its budget"):  # noqa: PT031
        for _ in range(80):
            oracle.step(session, 4)
            held.append(model.memory["cpu:1"] if len(held) % 8 == 0 else 0)
    assert 2 * 200 * ROW < max(held) <= 40_000
    assert len(compiles) < 8
    oracle.check_state(session)


def test_saving_and_pickling(tmp_path, compiles):
    net, proto = decoder()
    model, oracle = ts.compile(proto, state=STATE), Oracle(net, proto)
    session = model.session()
    for _ in range(40):
        oracle.step(session)
    model.save(tmp_path / "m.tvms")
    assert len(model._specialiser.plans()) == len(compiles) == 2
    for copy in (ts.load(tmp_path / "m.tvms"), pickle.loads(pickle.dumps(model))):
        oracle, session = Oracle(net, proto), copy.session()
        for tokens in (2, 1):
            oracle.step(session, tokens)
    plain = ts.load(tmp_path / "m.tvms", state=None)
    assert_close(plain(**net.feed), reference(proto, net.feed))


@pytest.mark.parametrize("form", ["window", "front", "swap", "unchanged", "branch"])
def test_state_that_is_not_simply_appended_to(form):
    net = Net()
    x = net.input((2, 1), "x", [2, "n"])
    a, b = (net.input(np.zeros((2, 0), np.float32), name, [2, f"{name} length"]) for name in "ab")
    longer = net.Concat(b, net.Neg(x), axis=1)
    if form == "branch":
        sides = [net.subgraph(lambda k=k: [net.Concat(a, *[x] * k, axis=1)]) for k in (1, 2)]
        is_up = net.Greater(net.ReduceSum(x, keepdims=0), 0.0)
    new = {
        "window": lambda: (net.Slice(net.Concat(a, x, axis=1), [-3], [99], [1]), longer),
        "front": lambda: (net.Concat(x, a, axis=1), net.Concat(longer, x, axis=1)),
        "swap": lambda: (longer, net.Concat(a, x, axis=1)),
        "unchanged": lambda: (a, longer),
        "branch": lambda: (net.If(is_up, then_branch=sides[0], else_branch=sides[1]), longer),
    }[form]()
    y = net.Concat(a, b, *new, axis=1)
    proto = net.model(y, renamed(net, new[0], "new a"), renamed(net, new[1], "new b"))
    state = {"a": net.random(2, 2), "b": net.random(2, 3)}
    session = ts.compile(proto, state={"a": "new a", "b": "new b"}).session(**state)
    for n, sign in ((1, 1), (2, -1), (1, 1), (3, 1)):
        given = sign * np.abs(net.random(2, n))
        expected, state["a"], state["b"] = reference(proto, state | {"x": given})
        assert_close(session(given), [expected])


def test_pairs_that_do_not_match():
    _, proto = decoder()
    y = proto.graph.output[0].name
    for state, message in (
        (
            {"past.key": "new total"},
            r"'new total' is float32\[batch, 16\], so it can't be the state",
        ),
        ({"ids": y}, "which is int64"),
        ({"pest.*": "present.*"}, "no input 'pest"),
        ({"past.*": "future.*"}, "no output 'future.key'"),
        ({"past.*": "present.key"}, r"as many \*"),
        ({"past.key": "present.key", "past.value": "present.key"}, "listed twice"),
        (["past.key"], "maps inputs to outputs"),
    ):
        with pytest.raises(ts.InputError, match=message):
            ts.compile(proto, state=state)
    model = ts.compile(proto, state=STATE)
    with pytest.raises(ts.InputError, match=r"model\.session\(\)"):
        model([[1]])
    for initial, message in (({"totl": 0}, "did you mean 'total'"), ({"total": [[1.0]]}, "shape")):
        with pytest.raises(ts.InputError, match=message):
            model.session(**initial)


def test_a_pair_that_is_found_not_to_match_in_a_call():
    net = Net()
    proto = net.model(
        renamed(net, net.Mul(net.input((1, 1), "h"), net.input((1, 1), "x", [1, "n"])), "new")
    )
    session = ts.compile(proto, state={"h": "new"}).session(h=[[3.0]])
    assert session([[2.0]]) == []
    with pytest.raises(ts.InputError, match=r"'new' is float32\[1, 2\]"):
        session([[2.0, 2.0]])
    assert session.state["h"].numpy() == 6
