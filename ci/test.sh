#!/usr/bin/env bash
# Runs the README's test command, and then the tests that it leaves out. Those with other needs come later.
set -euo pipefail
python -m pytest -n auto --ignore=tests/{arm,clients,tvmsched/pytorch}
python -m pytest -n auto --ignore=tests/{arm,clients,tvmsched/pytorch} --thorough -m thorough
