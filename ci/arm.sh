#!/usr/bin/env bash
# Runs the product on aarch64 under qemu-user: its kernels, linker, thread pool and compiler.
set -euo pipefail
folder=$(mktemp -d)
trap 'rm -rf "$folder"' EXIT
ci/arm_root.sh "$folder"
ARM_PYTHON="$folder/python" python -m pytest -n auto --thorough tests/arm
