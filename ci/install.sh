#!/usr/bin/env bash
# Makes a virtual environment at $1 with the project and all that its checks need.
set -euo pipefail
python3 -m venv "$1"
"$1/bin/pip" install --quiet --no-compile --editable ".[test,lint,tutorials]"
