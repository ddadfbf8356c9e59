"""Runs the tutorials, and the code in the manual, in this process."""

import re
import runpy
import shlex
import sys
from pathlib import Path

import numpy as np
import onnx

import tvmsched as ts
from tests.nets import Net
from tvmsched import cli

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def tutorial(name, monkeypatch, capsys, *args):
    """What it prints. Each checks its own numbers."""
    monkeypatch.setattr(sys, "argv", [name, *map(str, args)])
    runpy.run_path(str(ROOT / "tutorials" / f"{name}.py"), run_name="__main__")
    return capsys.readouterr().out


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL)


def _stand_in():
    """For the manual's resnet50.onnx, with the kinds of node that its pins name."""
    net = Net()
    x = net.Conv(net.input((1, 3, 8, 8), "image"), net.weight(8, 3, 1, 1), name="/a/stages.3/Conv")
    onnx.save(net.model(net.Gemm(net.Flatten(x), net.weight(512, 10))), "resnet50.onnx")
    np.save("image.npy", image := net.feed["image"])
    return image


def run_page(page, tmp_path, monkeypatch, changes=()):
    """Searches are cut short. Of the shell's lines, only tvmsched's are run."""

    def changed(text):
        for old, new in (*changes, (r"(seconds[= ])\d+", r"\g<1>0.1")):
            text = re.sub(old, new, text)
        return text

    monkeypatch.chdir(tmp_path)
    names = {"ts": ts, "image": (image := _stand_in()), "images": [image] * 2, "__name__": "page"}
    for block in blocks(page, "python"):
        exec(compile(changed(block), page.name, "exec"), names)
    for line in "".join(blocks(page, "sh")).splitlines():
        if not line.startswith("tvmsched "):
            continue
        words = shlex.split(changed(line), comments=True)
        if "serve" in words or "rpc://" in line:
            cli._parser().parse_args(words[1:])
        else:
            assert cli.main(words[1:]) == 0, line
