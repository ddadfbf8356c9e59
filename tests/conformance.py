"""Runs ONNX's node cases. `python -m tests.conformance` writes the results into the manual."""

import functools
import warnings
from collections import defaultdict
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
import onnx
from onnx.backend.test.case.node import collect_testcases
from onnx.numpy_helper import from_array, to_array

import tvmsched as ts
from tvmsched.frontends.onnx import allowed, support
from tvmsched.runtime.plan.dtypes import NARROW

PAGE = Path(__file__).parents[1] / "docs" / "onnx-operators.md"
_ALLOWED = {*allowed.ATTRIBUTES, *allowed.BY_DEFINITION}
MICROSOFT = sorted(x.removeprefix("com.microsoft.") for x in _ALLOWED if "microsoft" in x)
SUPPORTED = sorted((x for x in _ALLOWED if "microsoft" not in x), key=str.lower)
_PLAIN = {*range(1, 14)} - {onnx.TensorProto.STRING}


def _arrays(values):
    return [
        to_array(x) if isinstance(x, onnx.TensorProto) else _arrays(x) if isinstance(x, list) else x
        for x in values
    ]


def _types(case):
    return [x.type for x in (*case.model.graph.input, *case.model.graph.output)]


def is_plain(case):
    return all(x.tensor_type.elem_type in _PLAIN for x in _types(case))


@functools.cache
def cases():
    """By operator, those that aren't expanded and have no strings."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        every = sorted(collect_testcases(), key=lambda case: case.name)
    found = defaultdict(list)
    for case in every:
        has_strings = any(x.tensor_type.elem_type == onnx.TensorProto.STRING for x in _types(case))
        if "_expanded" not in case.name and not has_strings:
            found[support.operator_of(case.model.graph.node[-1])].append(case)
    return found


def _compare(result, due, case):
    if due is None or isinstance(due, list):
        assert type(result) is type(due), case.name
        for pair in zip(result or (), due or (), strict=True):
            _compare(*pair, case)
        return
    assert (result.dtype, result.shape) == (due.dtype, due.shape), case.name
    if case.model.graph.node[-1].op_type not in allowed.RANDOM:
        # ONNX's own runner allows bfloat16 two steps of its last bit.
        rtol = max(case.rtol, 2**-6) if due.dtype.name == "bfloat16" else case.rtol
        wide = [x.astype(float) if x.dtype.name in NARROW else x for x in (result, due)]
        np.testing.assert_allclose(*wide, rtol=rtol, atol=case.atol, err_msg=case.name)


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
        _compare(result, due, case)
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
    every = [(name, case) for name, own in cases().items() for case in own]
    failing = {f"test_{name}" for names in results.values() for name in names}
    total, passed = (
        [
            sum(
                is_plain(x) == side and (not passing or x.name not in failing)
                for name, x in every
                if not (passing and name in allowed.RANDOM)
            )
            for side in (True, False)
        ]
        for passing in (False, True)
    )
    random = sum(len(cases()[name]) for name in allowed.RANDOM)
    lines = [
        "# ONNX operators\n",
        "`python -m tests.conformance` writes this page, and the tests fail if a row changes. It",
        f"runs the node cases of onnx {onnx.__version__}, each with its own tolerance, but for the",
        "`_expanded` ones and those with strings.\n",
        f"Of {total[0]:,} cases on tensors of bool, integers and float16, 32 and 64,",
        f"**{passed[0]:,} pass** and {random} are random. Of {total[1]} on sequences, optionals,",
        f"bfloat16 and types of 8 bits or fewer, **{passed[1]} pass**. The rest are refused,",
        "and none is wrong.\n",
        "| Operator | Passing | Refused |\n|---|---|---|",
        *(row(name, results[name]) for name in SUPPORTED),
        "\n## ONNX Runtime's own\n",
        "These of `com.microsoft` are tested against ONNX Runtime:\n",
        ", ".join(f"`{name}`" for name in MICROSOFT) + ".",
        "\n## Not supported\n",
        ", ".join(f"`{name}`" for name in others) + ", and any other that is not in the table.",
    ]
    PAGE.write_text("\n".join(lines) + "\n")


if __name__ == "__main__":
    main()
