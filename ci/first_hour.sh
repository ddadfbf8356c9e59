#!/usr/bin/env bash
# Installs as a stranger would, outside the checkout, and runs with no C compiler, OpenCL or PyTorch.
# Then it runs the README's commands as they are written, from a wheel and from a git URL.
set -euo pipefail
unset PYTHONPATH
checkout=$PWD work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
# The files as they are now, committed or not, in a repository of their own.
mkdir "$work/source"
tar -c --exclude=__pycache__ LICENSE README.md pyproject.toml setup.py schedules topi_ext tvmsched |
    tar -x -C "$work/source"
cd "$work"
export TVMSCHED_CACHE_DIR=$work/cache HF_HUB_DISABLE_TELEMETRY=1
git init --quiet source
git -C source add .
git -C source -c user.name=ci -c user.email=ci@localhost commit --quiet --message=source
python3 -m venv environment
pip=(environment/bin/python -m pip --quiet --disable-pip-version-check)
bare=(env -i PATH= HOME="$work" environment/bin/python)

"${pip[@]}" wheel --no-deps ./source
"${pip[@]}" install --no-compile tvmsched-*.whl
"${bare[@]}" "$checkout/ci/first_hour.py"
"${pip[@]}" install --no-compile "$(echo tvmsched-*.whl)[llm]"
environment/bin/python "$checkout/ci/readme.py"
"${pip[@]}" uninstall --yes tvmsched
"${pip[@]}" install --no-compile "tvmsched[llm] @ git+file://localhost$work/source"
"${bare[@]}" "$checkout/tutorials/operator_library.py"
environment/bin/python "$checkout/ci/readme.py"
