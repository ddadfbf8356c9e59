#!/usr/bin/env bash
# Runs the GPU schedules in Oclgrind's simulator, which reports data races and stray accesses.
set -euo pipefail
log=$(mktemp)
trap 'rm -f "$log"' EXIT
oclgrind --data-races --uniform-writes python -m pytest -n auto --capture=no \
    -k 'opencl or fewest_copies' tests/schedules tests/topi_ext tests/tvmsched/partition 2>&1 | tee "$log"
# Oclgrind exits with the program's status whatever it finds, but each report names its kernel.
if grep -q $'^\tKernel:' "$log"; then
    echo "Oclgrind reported faults" >&2
    exit 1
fi
