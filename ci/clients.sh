#!/usr/bin/env bash
# Runs other people's programs on tvmsched. Some need the PyTorch that the stage before installed.
set -euo pipefail
pip install --quiet --no-compile pillow rapidocr "ray[data]" silero-vad
python -m pytest -n auto --thorough tests/clients
