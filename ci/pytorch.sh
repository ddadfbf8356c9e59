#!/usr/bin/env bash
# PyTorch comes last, since `import tvm` imports it wherever it is installed, which slows the tests.
set -euo pipefail
pip install --quiet --no-compile torch==2.13.0 expecttest transformers  # OpInfo imports expecttest
python -m pytest -n auto --thorough tests/tvmsched/pytorch
