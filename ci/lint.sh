#!/usr/bin/env bash
set -euo pipefail
ruff check .
ruff format --check .
mypy
lint-imports
python ci/cycles.py
