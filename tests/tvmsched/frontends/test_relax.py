import numpy as np
import pytest
import tvm
from tvm import relax
from tvm.relax import op

import tvmsched as ts
from tests.nets import assert_close
from tvmsched.frontends import relax as frontend


def _module(build, *shapes):
    builder = relax.BlockBuilder()
    given = [
        relax.Var(f"x{i}", relax.TensorType(shape, "float32")) for i, shape in enumerate(shapes)
    ]
    with builder.function("main", given):
        builder.emit_func_output(build(*given))
    return builder.get()


def _everything(x, w, v):
    index, half = relax.const(np.int64([3, 0])), relax.const(0.5)
    whole, flag = op.astype(x * relax.const(9.0), "int32") - relax.const(4), op.less(x, half)
    results = []
    for name in frontend._DEFINITIONS:
        function = getattr(op.nn, name[3:]) if name.startswith("nn.") else getattr(op, name)
        rank = (
            int(name.partition("d")[0][-1])
            if "conv" in name
            else int(name[-2])
            if "pool" in name
            else 2
        )
        image, filters = ([op.sum(y, 3), y, op.expand_dims(y, 2)][rank - 1] for y in (x, w))
        tries = {
            "argmax argmin max mean min prod std sum variance split stack concat expand_dims": (
                ([x, x] if name in ("concat", "stack") else x, *[[1, 3]] * (name == "split"), 1)
            ),
            "add divide floor_divide floor_mod maximum minimum mod multiply power subtract": (
                x,
                half,
            ),
            "equal not_equal greater greater_equal less less_equal": (whole, relax.const(1)),
            "bitwise_and bitwise_or bitwise_xor": (whole, relax.const(5)),
            "logical_and logical_or logical_xor": (flag, op.greater(x, x * x + x * x)),
            "bitwise_not": (whole,),
            "logical_not": (flag,),
            "astype": (x, "float64"),
            "broadcast_to": (v, [2, 4]),
            "clip": (x, 0.25, 0.5),
            "full": ([2], half),
            "ones zeros": ([2], "int32"),
            "matmul": (x, x),
            "reshape": (x, [16, 18]),
            "squeeze": (op.expand_dims(x, 0),),
            "strided_slice": (x, [2, 3], [1, -4], [99, -1], [2, 1]),
            "take": (x, index, 1),
            "tril triu": (x, 1),
            "where": (flag, x, half),
            "nn.conv1d nn.conv2d nn.conv3d nn.conv2d_transpose": (image, filters, 2, 1),
            "nn.batch_norm": (x, v, v, v, v, 1, 1e-3, True, True, 0.1, False),
            "nn.layer_norm": (op.permute_dims(x, [0, 2, 3, 1]), v, v, [3]),
        }
        given = next((args for names, args in tries.items() if name in names.split()), (x,))
        if "pool" in name:
            given = (image, 2) if "adaptive" in name else (image, 3, 2, 1)
        results.append(function(*given))
    return [
        relax.TupleGetItem(y, 0) if y.op.name.endswith(("split", "batch_norm")) else y
        for y in results
    ]


@pytest.mark.thorough
def test_every_operator_against_tvms_own_compiler(tmp_path):
    shapes = (2, 4, 6, 6), (4, 4, 3, 3), (4,)
    module = _module(_everything, *shapes)
    given = [
        np.random.default_rng(0).uniform(0.1, 0.9, shape).astype(np.float32) for shape in shapes
    ]
    machine = relax.VirtualMachine(relax.build(module, "llvm"), tvm.cpu())
    due = [x.numpy() for x in machine["main"](*map(tvm.runtime.tensor, given))]
    ts.compile(module).save(tmp_path / "m.tvms")
    assert_close(ts.load(tmp_path / "m.tvms")(*given), due)


@pytest.mark.parametrize(
    ("build", "shape", "message"),
    [
        (op.sort, [3], "sort is not supported"),
        (op.exp, [tvm.tirx.Var("n", "int64")], "bind_symbolic_vars"),
    ],
)
def test_what_is_refused(build, shape, message):
    with pytest.raises(ts.ModelError, match=message):
        ts.compile(_module(build, shape))
