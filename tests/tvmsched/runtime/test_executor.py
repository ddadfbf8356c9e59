import os
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import tvmsched as ts
from tests.nets import Net, assert_close, python, reference, small_cnn
from tvmsched.runtime.host import memory
from tvmsched.runtime.plan import layout


@pytest.fixture(scope="module")
def cnn():
    net, proto = small_cnn()
    return ts.compile(proto, threads=2), proto, net.feed["image"]


def _shifted(x, by):
    copy = np.zeros(x.nbytes + by, np.uint8)[by:].view(x.dtype).reshape(x.shape)
    copy[...] = x
    return copy


LAYOUTS = {
    "off by an element": lambda x: _shifted(x, 4),
    "off by a byte": lambda x: _shifted(x, 1),
    "fortran": np.asfortranarray,
    "strided": lambda x: x.repeat(2, -1)[..., ::2],
    "backwards": lambda x: x[..., ::-1].copy()[..., ::-1],
    "read-only": lambda x: np.frombuffer(x.tobytes(), x.dtype).reshape(x.shape),
    "big-endian": lambda x: x.astype(">f4"),
    "list": lambda x: x.tolist(),
}


@pytest.mark.parametrize("kind", LAYOUTS)
def test_arrays_in_any_layout(kind, cnn):
    model, proto, x = cnn
    assert_close(model(LAYOUTS[kind](x)), reference(proto, {"image": x}))


def test_outputs_belong_to_the_caller(cnn):
    model, proto, x = cnn
    before = x.copy()
    first = model(x)
    model(-x)[0][...] = 0
    assert_close(first, reference(proto, {"image": x}))
    assert first[0].flags.owndata
    np.testing.assert_array_equal(x, before)


@pytest.mark.parametrize("threads", [1, 3, 16])
def test_the_number_of_threads_changes_no_bit(threads, cnn):
    model, proto, x = cnn
    other = ts.compile(proto, threads=threads)
    for _ in range(50):
        np.testing.assert_array_equal(other(x), model(x))


def test_calls_from_many_threads(cnn):
    model, proto, x = cnn
    expected = [reference(proto, {"image": x * i}) for i in range(8)]
    start = threading.Barrier(8)

    def work(i):
        start.wait()
        for _ in range(100):
            assert_close(model(x * i), expected[i])

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(work, range(8)))


def test_threads_that_each_bring_a_new_shape():
    net, proto = small_cnn(batch="n")
    model = ts.compile(proto)
    feeds = [{"image": net.random(n, 3, 32, 32)} for n in (1, 2, 2, 3)]
    with ThreadPoolExecutor(4) as pool:
        for feed, result in zip(feeds, pool.map(lambda feed: model(**feed), feeds), strict=True):
            assert_close(result, reference(proto, feed))


@pytest.mark.skipif(not hasattr(os, "sched_getaffinity"), reason="needs Linux")
def test_fork_affinity_and_idle_helpers():
    python("""
        import os, signal, sys, threading, time
        import numpy as np, tvmsched as ts
        from tests.nets import assert_close, reference, small_cnn

        cores = os.sched_getaffinity(0)
        net, proto = small_cnn(batch="n")
        model = ts.compile(proto, threads=2)
        x = net.feed["image"]
        expected = reference(proto, net.feed)
        assert_close(model(x), expected)
        assert os.sched_getaffinity(0) == cores
        assert ts.compile(proto).threads <= len(cores)

        if (child := os.fork()) == 0:
            signal.alarm(100)
            assert_close(model(x), expected)
            assert_close(model(x.repeat(2, 0)), [expected[0].repeat(2, 0)])
            assert threading.active_count() == 2
            sys.exit(0)
        assert os.waitpid(child, 0)[1] == 0
        assert_close(model(x), expected)

        (helper,) = (thread for thread in threading.enumerate() if thread.name == "tvmsched")
        signal.alarm(100)
        while open(f"/proc/self/task/{helper.native_id}/stat").read().split()[2] != "S":
            time.sleep(0.01)
    """)


def test_kernels_read_nothing_beside_their_inputs():
    """Each input ends, and then starts, at a page that can't be read."""
    python("""
        import ctypes, mmap
        import numpy as np, tvmsched as ts
        from tests.nets import assert_close, reference
        from tests.random_graphs import RandomNet

        def fenced(array, at_end):
            page = mmap.PAGESIZE
            size = -(-array.nbytes // page) * page
            block = np.frombuffer(mmap.mmap(-1, size + 2 * page), np.uint8)
            for fence in (0, page + size):
                address = ctypes.c_void_p(block.ctypes.data + fence)
                assert ctypes.CDLL(None).mprotect(address, ctypes.c_size_t(page), 0) == 0
            start = page + (size - array.nbytes) * at_end
            copy = block[start : start + array.nbytes].view(array.dtype).reshape(array.shape)
            copy[...] = array
            return copy

        for seed in range(40):
            net = RandomNet(2000 + seed)
            proto = net.model(*net.grow(1 + seed % 2))
            model = ts.compile(proto)
            for at_end in (True, False):
                results = model(*(fenced(x, at_end) for x in net.feed.values()))
                assert_close(results, reference(proto, net.feed))
    """)


def test_buffers_that_are_live_together_never_overlap():
    rng = np.random.default_rng(0)
    for _ in range(50):
        sizes = dict(enumerate(rng.integers(0, 1000, 30).tolist()))
        uses = [{time, *rng.integers(time + 1, size=2).tolist()} for time in sizes]
        offsets, total = layout.pack(uses, sizes)
        for time in sizes:
            live = set().union(*uses[: time + 1]) & set().union(*uses[time:])
            bytes_used = [byte for b in live for byte in range(offsets[b], offsets[b] + sizes[b])]
            assert len(set(bytes_used)) == len(bytes_used)
            assert max(bytes_used, default=0) <= total


def test_a_chain_needs_only_two_buffers():
    assert layout.pack([(i, i + 1) for i in range(20)], dict.fromkeys(range(21), 640))[1] == 1280


def test_shapes_share_their_packed_weights():
    net = Net()
    weights = net.weight(256, 512)
    model = ts.compile(
        net.model(net.MatMul(net.input(net.random(1, 256), shape=["m", 256]), weights))
    )
    model(net.random(60, 256))
    x = net.random(120, 256)
    assert_close(model(x), [x @ weights])
    assert weights.nbytes <= model.memory["cpu:0"] < 2 * weights.nbytes


def test_an_address_is_read_as_numpy_gives_it():
    block = np.arange(24.0).reshape(4, 6)
    for array in (
        block,
        block[1:, 2:],
        block[::-1],
        np.frombuffer(bytes(9), np.uint8)[1:],
        np.empty(0),
    ):
        assert memory.address(array) == array.ctypes.data
