#!/usr/bin/env bash
# Runs the README's test command, and then the tests that it leaves out. Arm's and PyTorch's come later.
set -euo pipefail
python -m pytest -n auto --ignore=tests/{arm,tvmsched/pytorch}
python -m pytest -n auto --ignore=tests/{arm,tvmsched/pytorch} --thorough -m thorough
