#!/usr/bin/env bash
# Makes a virtual environment at $1 with the project and all that its checks need.
set -euo pipefail
# PoCL is a real OpenCL device on the CPU; Oclgrind finds races in kernels.
packages=(pocl-opencl-icd oclgrind)
if ! dpkg --status "${packages[@]}" >/dev/null 2>&1; then
    as_root=$([ "$(id -u)" = 0 ] || echo sudo)
    $as_root apt-get update --quiet=2
    $as_root env DEBIAN_FRONTEND=noninteractive apt-get install --quiet=2 --no-install-recommends "${packages[@]}"
fi
python3 -m venv "$1"
"$1/bin/pip" install --quiet --no-compile --editable ".[test,lint,tutorials]"
