"""Classic programs of tensor expressions: schedules, scans, hand-written loops and TOPI."""

import numpy as np
import pytest
import scipy.sparse

import tvmsched as ts
from tests.nets import assert_close
from tests.operators import random, spread
from tvmsched import classic as tvm
from tvmsched.classic import te, topi
from tvmsched.classic.contrib import cc, sparse

X, W = random(6, 20), random(20, 20) / 4


def _check(schedule, args, device, values, *expected):
    function = tvm.build(schedule, args, tvm.target.Target(device.kind, host="llvm"))
    where = tvm.device(device.kind)
    given = [
        tvm.nd.array(x.astype(tensor.dtype), where) for x, tensor in zip(values, args, strict=False)
    ]
    results = [tvm.nd.array(np.full(x.shape, 77, x.dtype), where) for x in expected]
    function(*given, *results)
    assert_close([x.numpy() for x in results], expected)
    return function


@pytest.mark.parametrize("how", ["plain", "rfactor", "cache_write", "threads"])
def test_a_reduction_starts_from_its_init(ts_device, how):
    a, first, k = te.placeholder(X.shape), te.placeholder((6,)), te.reduce_axis((0, 20))
    total = te.compute((6,), lambda i: te.sum(a[i, k], axis=k, where=k > 2, init=first[i]))
    s, stages = te.create_schedule(total.op), [total]
    if how == "rfactor":
        stages.append(s.rfactor(total, s[total].split(k, 4)[1]))
    elif how == "cache_write":
        stages.append(s.cache_write(total, "global"))
    if ts_device.kind != "cpu" and how == "threads":
        s[total].bind(total.op.axis[0], te.thread_axis("blockIdx.x"))
        s[total].bind(k, te.thread_axis("threadIdx.x"))
    elif ts_device.kind != "cpu":
        for stage in stages:
            spread(s[stage])
    _check(s, [a, first, total], ts_device, [X, X[:, 0]], X[:, 0] + X[:, 3:].sum(1))


def test_a_scan_of_any_length(ts_device):
    m, n = te.var("m"), te.var("n")
    a, state = te.placeholder((m, n)), te.placeholder((m, n))
    first = te.compute((1, n), lambda _, i: a[0, i])
    update = te.compute((m, n), lambda t, i: state[t - 1, i] + a[t, i])
    sums = te.scan(first, update, state, inputs=[a])
    s = te.create_schedule(sums.op)
    for stage in (first, update) if ts_device.kind != "cpu" else ():
        spread(s[stage])
    _check(s, [a, sums], ts_device, [X], X.cumsum(0))


def test_a_scan_of_two_states_and_a_reduction(ts_device):
    a, w, k = te.placeholder(X.shape), te.placeholder(W.shape), te.reduce_axis((0, 20))
    hidden, count = te.placeholder(X.shape), te.placeholder((6,), "int32")
    firsts = [te.compute((1, 20), lambda _, i: a[0, i]), te.compute((1,), lambda _: 1)]
    doubled = te.compute(X.shape, lambda t, i: a[t, i] * 2)
    mixed = te.compute(X.shape, lambda t, i: te.sum(hidden[t - 1, k] * w[k, i], axis=k))
    updates = [
        te.compute(X.shape, lambda t, i: te.tanh(mixed[t, i] + doubled[t, i])),
        te.compute((6,), lambda t: count[t - 1] * 3),
    ]
    results = te.scan(firsts, updates, [hidden, count])
    s = te.create_schedule(results[0].op)
    s[doubled].compute_inline()
    s[mixed].compute_at(s[updates[0]], updates[0].op.axis[1])
    for stage in firsts if ts_device.kind != "cpu" else ():
        spread(s[stage])
    due = [X[0]]
    for row in X[1:]:
        due.append(np.tanh(due[-1] @ W + row * 2))
    _check(s, [a, w, *results], ts_device, [X, W], np.array(due), 3 ** np.arange(6, dtype="int32"))


def test_a_scan_refuses_a_stage_that_is_read_at_another_step():
    a, state = te.placeholder(X.shape), te.placeholder(X.shape)
    twice = te.compute(X.shape, lambda t, i: state[t, i] * 2, "twice")
    update = te.compute(X.shape, lambda t, i: twice[t - 1, i])
    result = te.scan(te.compute((1, 20), lambda _, i: a[0, i]), update, state)
    with pytest.raises(ts.ScheduleError, match="reads twice at another step"):
        tvm.lower(te.create_schedule(result.op), [a, result])


def test_hints_change_nothing(ts_device):
    a = te.placeholder(X.shape)
    b = te.compute(X.shape, lambda i, j: tvm.tir.round(te.max(a[i, j] - 99, j - 9.5)))
    s = te.create_schedule(b.op)
    copy, (i, j) = s.cache_read(a, "local", [b]), b.op.axis
    s[copy].compute_at(s[b], i)
    s[copy].storage_align(s[copy].op.axis[0], 8, 1)
    s[copy].double_buffer()
    s[b].pragma(i, "auto_unroll_max_step", 16)
    s[b].prefetch(a, i, 1)
    s[b].tensorize(j, te.decl_tensor_intrin(b.op, None, binds={}))
    if ts_device.kind != "cpu":
        s[b].bind(i, te.thread_axis("blockIdx.x"))
    with pytest.raises(ts.ScheduleError, match="pragma"):
        s[copy].pragma(i, "unroll")
    _check(s, [a, b], ts_device, [X], np.float32([np.r_[-10:0, 1:11]] * 6))


def test_the_ir_builder_writes_an_extern(ts_device):
    def body(ins, outs):
        ib = tvm.tir.ir_builder.create()
        source, result = ib.buffer_ptr(ins[0]), ib.buffer_ptr(outs[0])

        def row(i):
            total, j = (
                ib.allocate("float32", (1,), scope="local"),
                ib.allocate("int32", 1, scope="local"),
            )
            total[0], j[0] = 0, 0
            with ib.while_loop(j[0] < 20):
                with ib.if_scope(source[i * 20 + j[0]] > 0):
                    total[0] += source[i, j[0]]
                with ib.else_scope():
                    total[0] -= 1
                result[i * 20 + j[0]] = total[0]
                j[0] += 1

        if ts_device.kind == "cpu":
            with ib.for_range(0, ins[0].shape[0], kind="parallel") as i:
                row(i)
        else:
            ib.scope_attr(block := te.thread_axis("blockIdx.x"), "thread_extent", ins[0].shape[0])
            row(block)
        return ib.get()

    a = te.placeholder((te.var("n"), 20))
    b = te.extern(a.shape, [a], body, dtype=a.dtype)
    _check(te.create_schedule(b.op), [a, b], ts_device, [X], np.where(X > 0, X, -1).cumsum(1))


def test_an_inlined_argument_is_still_computed():
    a = te.placeholder(X.shape)
    c = (b := a + 1) * 2
    s = te.create_schedule(c.op)
    s[b].compute_inline()
    _check(s, [a, b, c], ts.device("cpu"), [X], X + 1, X * 2 + 2)


def test_topi_is_scheduled_for_the_current_target(ts_device):
    a, w = te.placeholder(X.shape), te.placeholder(W.shape)
    with tvm.target.Target(ts_device.kind) as target:
        assert tvm.target.Target.current() is target
        values, order = topi.topk(topi.nn.relu(topi.x86.dense_pack(a, w)) - a, 3)
        s = topi.cuda.schedule_topk([values, order])
    assert tvm.target.Target.current() is None
    _check(s, [a, w, values], ts_device, [X, W], -np.sort(X - np.maximum(X @ W.T, 0))[:, :3])


def test_sparse_operators(ts_device):
    dense = W * (W > 0.1)
    matrix, given = sparse.placeholder(W.shape, te.var("n")), scipy.sparse.csr_array(dense)
    a, bias = te.placeholder(X.shape), te.placeholder((20,))
    image = topi.reshape(a, (1, 2, 3, 20))
    parts = [matrix.data, matrix.indices, matrix.indptr]
    results = [topi.sparse.dense(a, matrix, bias), topi.nn.sparse_conv2d(image, *parts)]
    s = topi.generic.schedule_sparse_dense(results)
    values, due = [X, X[0], given.data, given.indices, given.indptr], X @ dense.T
    _check(s, [a, bias, *parts, *results], ts_device, values, due + X[0], due.reshape(1, 2, 3, 20))


def test_a_pool_keeps_a_last_window_of_padding():
    a = te.placeholder((1, 20, 6))
    b = topi.nn.pool1d(a, [2], [2], [1], [0, 1], "avg", True, "NWC")
    due = np.pad(X.T, [(0, 2), (0, 0)]).reshape(1, 11, 2, 6).mean(2)
    _check(topi.x86.schedule_pool(b, "NWC"), [a, b], ts.device("cpu"), [X.T[None]], due)


def test_an_object_file_is_linked_and_loaded(tmp_path):
    a = te.placeholder(X.shape)
    b = -a
    tvm.build(tvm.lower(te.create_schedule(b.op), [a, b], "negate")).save(tmp_path / "f.o")
    cc.create_shared(str(tmp_path / "f.so"), [str(tmp_path / "f.o")])
    result = tvm.nd.empty(X.shape, b.dtype)
    tvm.runtime.load_module(tmp_path / "f.so")["negate"](tvm.nd.array(X), result)
    np.testing.assert_array_equal(result.numpy(), -X)


def test_an_extern_calls_a_registered_function():
    tvm.register_func("tests.negate", lambda x, y: y.copyfrom(-x.numpy()), override=True)
    a = te.placeholder(X.shape)
    b = te.extern(a.shape, [a], lambda ins, outs: tvm.tir.call_packed("tests.negate", *ins, *outs))
    c = topi.einsum("ij,kj->ik", b, a)
    _check(topi.generic.schedule_extern(c), [a, c], ts.device("cpu"), [X], -X @ X.T)
