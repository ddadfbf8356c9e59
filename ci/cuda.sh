#!/usr/bin/env bash
# Runs the tests that need a CUDA device on the simulated driver, which runs kernels on the CPU.
set -euo pipefail
folder=$(mktemp -d)
trap 'rm -rf "$folder"' EXIT
settings=$(python -m tests.simulator "$folder")
eval "$settings"
python -m pytest -n auto --require-devices=cuda -k 'cuda and not test_cuda' \
    tests/schedules tests/topi_ext tests/tvmsched/runtime
