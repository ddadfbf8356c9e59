#!/usr/bin/env bash
# The README's test command, with OpenCL required rather than skipped.
set -euo pipefail
python -m pytest -n auto --require-devices=opencl "$@"
