"""Runs ONNX's node cases. `python -m tests.conformance` writes the results into the manual."""

import functools
import itertools
import warnings
from collections import defaultdict
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
import onnx
from onnx.backend.test.case.node import collect_testcases
from onnx.numpy_helper import from_array, to_array

import tvmsched as ts
from tvmsched.frontends.onnx import support

PAGE = Path(__file__).parents[1] / "docs" / "onnx-operators.md"
SUPPORTED = sorted({*support.ATTRIBUTES, *support.BY_DEFINITION}, key=str.lower)
_PLAIN = set(map(np.dtype, "? i1 i2 i4 i8 u1 u2 u4 u8 f2 f4 f8".split()))


def _arrays(values):
    return [to_array(x) if isinstance(x, onnx.TensorProto) else x for x in values]


@functools.cache
def cases():
    """By operator, those that aren't expanded and have only tensors of the supported types."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        every = sorted(collect_testcases(), key=lambda case: case.name)
    found = defaultdict(list)
    for case in every:
        graph, values = case.model.graph, _arrays(itertools.chain(*case.data_sets[0]))
        is_plain = all(x.type.HasField("tensor_type") for x in (*graph.input, *graph.output))
        if is_plain and "_expanded" not in case.name and {x.dtype for x in values} <= _PLAIN:
            found[graph.node[-1].op_type].append(case)
    return found


def passes(case, *, constant_parameters=False):
    """False if it is refused. A wrong answer raises."""
    inputs, expected = map(_arrays, case.data_sets[0])
    model = onnx.ModelProto.FromString(case.model.SerializeToString())
    if constant_parameters:
        for spec, value in zip(model.graph.input[1:], inputs[1:], strict=True):
            model.graph.initializer.append(from_array(np.asarray(value), spec.name))
    try:
        results = ts.compile(model, threads=1)(*inputs[: 1 if constant_parameters else None])
    except ts.Error:
        return False
    for result, due in zip(results, expected, strict=True):
        if model.graph.node[-1].op_type in support.RANDOM:
            assert (result.dtype, result.shape) == (due.dtype, due.shape)
        else:
            tolerance = {"rtol": case.rtol, "atol": case.atol, "err_msg": case.name}
            np.testing.assert_allclose(result, due, **tolerance, strict=True)
    return True


def refused(operator):
    return [case.name.removeprefix("test_") for case in cases()[operator] if not passes(case)]


def row(operator, names):
    count = len(cases()[operator])
    passing = f"{count - len(names)} of {count}" if count else "no cases"
    return f"| `{operator}` | {passing} | {', '.join(names)} |"


def main():
    others = sorted(cases().keys() - {*SUPPORTED}, key=str.lower)
    with ProcessPoolExecutor() as pool:
        results = dict(zip(SUPPORTED + others, pool.map(refused, SUPPORTED + others), strict=True))
    total = sum(map(len, cases().values()))
    random = sum(len(cases()[name]) for name in support.RANDOM)
    passed = total - sum(map(len, results.values())) - random
    lines = [
        "# ONNX operators\n",
        "`python -m tests.conformance` writes this page, and the tests fail if a row changes. It",
        f"runs the node cases of onnx {onnx.__version__}, each with its own tolerance, but for the",
        "`_expanded` ones and those with other types than tensors of bool, integers and float16,",
        "32 and 64.\n",
        f"Of {total:,} cases, **{passed:,} pass**, {random} are random, and the rest are refused.",
        "None is wrong.\n",
        "| Operator | Passing | Refused |\n|---|---|---|",
        *(row(name, results[name]) for name in SUPPORTED),
        "\n## Not supported\n",
        ", ".join(f"`{name}`" for name in others) + ", and any other that is not in the table.",
    ]
    PAGE.write_text("\n".join(lines) + "\n")


if __name__ == "__main__":
    main()
