#!/usr/bin/env bash
# Installs as a stranger would, outside the checkout, and runs with no C compiler, OpenCL or PyTorch.
set -euo pipefail
unset PYTHONPATH
checkout=$PWD work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
# The files as they are now, committed or not, in a repository of their own.
mkdir "$work/source"
tar -c --exclude=__pycache__ LICENSE README.md pyproject.toml setup.py schedules topi_ext tvmsched |
    tar -x -C "$work/source"
cd "$work"
git init --quiet source
git -C source add .
git -C source -c user.name=ci -c user.email=ci@localhost commit --quiet --message=source
python3 -m venv environment
pip=(environment/bin/python -m pip --quiet --disable-pip-version-check)
bare=(env -i PATH= HOME="$work" environment/bin/python)

"${pip[@]}" wheel --no-deps ./source
"${pip[@]}" install --no-compile tvmsched-*.whl
"${bare[@]}" "$checkout/ci/first_hour.py"
"${pip[@]}" uninstall --yes tvmsched
"${pip[@]}" install --no-compile "git+file://$work/source"
"${bare[@]}" "$checkout/tutorials/operator_library.py"
