"""Define an operator in index notation, take its gradient, and tune its schedule.

python tutorials/notation_and_tuning.py [seconds to tune; default 20]

The tuner needs `pip install ".[tune]"`.
"""

import sys
import tempfile
from pathlib import Path

import numpy as np

from tvmsched import tc

# k is only on the right, so it is summed over. The sizes give every index its range.
SOURCE = """
def distances(float(M, K) A, float(N, K) B) -> (D) {
    D(m, n) +=! fabs(A(m, k) - B(n, k))
}
"""
distances = tc.define(SOURCE, name="distances")
a, b = np.random.default_rng(0).random((2, 200, 64), np.float32)
expected = np.abs(a[:, None] - b).sum(axis=2)
np.testing.assert_allclose(distances(a, b), expected, rtol=1e-5)

# Gradients are derived. With training=True, PyTorch's autograd uses them.
by_a, _ = distances.gradient(a, b, np.ones_like(expected))
np.testing.assert_allclose(by_a, np.sign(a[:, None] - b).sum(axis=1))

with tempfile.TemporaryDirectory() as folder:
    log = Path(folder, "distances.jsonl")
    print(distances.autotune(a, b, seconds=float(sys.argv[1]) if sys.argv[1:] else 20, cache=log))

    # A later run takes the winner from the log, with no search.
    again = tc.define(SOURCE, name="distances")
    np.testing.assert_allclose(again(a, b, cache=log), expected, rtol=1e-5)
