#!/usr/bin/env bash
# Makes $1/python, which runs Python for aarch64 under qemu-user, with the project's dependencies.
# It unpacks the system's own packages for that machine into $1, and installs none of them.
set -euo pipefail
mkdir -p "$1"/apt/{lists,archives}/partial
root=$(realpath "$1")
touch "$root/apt/status"
options=(
    --quiet=2 -o APT::Architecture=arm64 -o APT::Architectures=arm64 -o "APT::Sandbox::User=$(id -un)"
    -o Dir::State="$root/apt" -o Dir::State::status="$root/apt/status" -o Dir::Cache="$root/apt"
)
apt-get "${options[@]}" update
apt-get "${options[@]}" install --download-only --no-install-recommends python3 libstdc++6
for package in "$root"/apt/archives/*.deb; do
    dpkg-deb --extract "$package" "$root"
done
version=$(readlink "$root/usr/bin/python3")
needed=$(python -c 'import tomllib; print(*tomllib.load(open("pyproject.toml", "rb"))["project"]["dependencies"])')
# A saved model is loaded with no compile only if these are the same on both sides.
pip freeze | grep -E '^(apache-tvm|onnx)[^ ]*==' > "$root/constraints.txt"
# shellcheck disable=SC2086
pip install --quiet --no-compile --target "$root/site" --constraint "$root/constraints.txt" \
    --only-binary :all: --python-version "${version#python}" \
    --platform=manylinux_2_{17,24,26,27,28,34}_aarch64 $needed
cat > "$root/python" <<END
#!/bin/sh
PYTHONHOME="$root/usr" PYTHONPATH="$root/site:$PWD" exec qemu-aarch64 -L "$root" "$root/usr/bin/python3" -s "\$@"
END
chmod +x "$root/python"
