"""This runs a Python program with `tvmsched.ort` in the place of `onnxruntime`."""

import os
import runpy
import sys

from tvmsched import ort

_USAGE = "usage: python -m tvmsched.ort (SCRIPT | -m MODULE) [ARGUMENT ...]"


def main() -> None:
    is_module = sys.argv[1:2] == ["-m"]
    words = sys.argv[1 + is_module :]
    if not words or words[0].startswith("-"):
        sys.exit(_USAGE)
    if not (is_module or os.path.exists(words[0])):
        sys.exit(f"there is no script {words[0]}\n{_USAGE}")
    ort.install()
    sys.argv[:] = words
    if is_module:
        runpy.run_module(words[0], run_name="__main__", alter_sys=True)
    else:
        sys.path[0] = os.path.dirname(os.path.realpath(words[0]))
        runpy.run_path(words[0], run_name="__main__")


if __name__ == "__main__":
    main()
