"""Export a pretrained ResNet-50 as a library, and classify an image from C, with no Python.

python tutorials/ship_to_c.py FOLDER [IMAGE]

It needs a C compiler, and `pip install torch transformers pillow` to get the model (100 MB from
huggingface.co) and to check the answer. The folder that it fills runs wherever it is copied to.
"""

import os
import shlex
import subprocess
import sys
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from transformers import AutoModelForImageClassification

import tvmsched as ts

MEAN, SPREAD = torch.tensor([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]])[..., None, None]


def main() -> None:
    if len(sys.argv) not in (2, 3):
        sys.exit("give a folder to write to, and perhaps an image")
    (folder := Path(sys.argv[1])).mkdir(parents=True, exist_ok=True)
    pattern = Image.effect_mandelbrot((400, 300), (-2, -1.2, 1, 1.2), 30)
    picture = (Image.open(sys.argv[2]) if sys.argv[2:] else pattern).convert("RGB")
    picture.save(folder / "image.ppm")
    net = AutoModelForImageClassification.from_pretrained("microsoft/resnet-50").eval()
    (folder / "labels.txt").write_text("\n".join(net.config.id2label[i] for i in range(1000)))

    # This writes resnet50.so and resnet50.h. An ONNX file would do as well.
    model = ts.compile(torch.export.export(net, (torch.zeros(1, 3, 224, 224),)))
    model.export_library(folder / "resnet50.so")

    source, flags = (
        Path(__file__).resolve().with_name("classify.c"),
        os.environ.get("CFLAGS", "-O2"),
    )
    build = "-I.", str(source), "./resnet50.so", "-Wl,-rpath,$ORIGIN", "-o", "classify"
    subprocess.run(["cc", *shlex.split(flags), *build], cwd=folder, check=True)
    command = "./classify", "image.ppm", "labels.txt"
    print(printed := subprocess.check_output(command, cwd=folder, env={}, text=True), end="")

    # PyTorch gives the same five classes and scores.
    pixels, side = torch.tensor(np.array(picture)).permute(2, 0, 1) / 255, min(picture.size)
    top, left = (picture.height - side) // 2, (picture.width - side) // 2
    square = torch.nn.AdaptiveAvgPool2d(224)(pixels[:, top : top + side, left : left + side])
    due = net(((square - MEAN) / SPREAD)[None]).logits[0].detach().topk(5)
    classes, scores = np.array([x.split()[:2] for x in printed.splitlines()[:5]], float).T
    np.testing.assert_array_equal(classes, due.indices)
    np.testing.assert_allclose(scores, due.values, atol=1e-3)


if __name__ == "__main__":
    main()
