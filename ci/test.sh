#!/usr/bin/env bash
# Runs the README's test command, and then the tests that it leaves out. PyTorch's come later.
set -euo pipefail
python -m pytest -n auto --ignore=tests/tvmsched/pytorch
python -m pytest -n auto --ignore=tests/tvmsched/pytorch --thorough -m thorough
