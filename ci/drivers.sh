#!/usr/bin/env bash
# PoCL is a real OpenCL device on the CPU; Oclgrind finds races in kernels; QEMU runs Arm's code.
set -euo pipefail
packages=(pocl-opencl-icd oclgrind qemu-user)
if ! dpkg --status "${packages[@]}" >/dev/null 2>&1; then
    as_root=$([ "$(id -u)" = 0 ] || echo sudo)
    $as_root apt-get update --quiet=2
    $as_root env DEBIAN_FRONTEND=noninteractive apt-get install --quiet=2 --no-install-recommends "${packages[@]}"
fi
