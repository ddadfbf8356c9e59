#!/usr/bin/env bash
# PoCL is a real OpenCL device on the CPU; Oclgrind finds races in kernels; QEMU runs Arm's code.
# Chromium reads the placement's page, and eSpeak gives Silero VAD something to hear.
set -euo pipefail
packages=(pocl-opencl-icd oclgrind qemu-user gcc-aarch64-linux-gnu libc6-dev-arm64-cross
    chromium chromium-driver fonts-dejavu-core espeak-ng)
if ! dpkg --status "${packages[@]}" >/dev/null 2>&1; then
    as_root=$([ "$(id -u)" = 0 ] || echo sudo)
    $as_root apt-get update --quiet=2
    $as_root env DEBIAN_FRONTEND=noninteractive apt-get install --quiet=2 --no-install-recommends "${packages[@]}"
fi
