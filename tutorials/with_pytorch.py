"""Compile a PyTorch module, export it to run without PyTorch, and run one eagerly on a device.

python tutorials/with_pytorch.py

It needs `pip install ".[pytorch]"`.
"""

import torch
from torch import nn

import tvmsched as ts
from tvmsched import pytorch

torch.manual_seed(0)
features = nn.Sequential(nn.Conv2d(3, 16, 3), nn.BatchNorm2d(16), nn.ReLU(), nn.MaxPool2d(2))
model = nn.Sequential(features, nn.Flatten(), nn.Linear(16 * 15 * 15, 10)).eval()
images = torch.randn(4, 3, 32, 32)

with torch.no_grad():
    # A pin names a module, as `model.named_modules()` does. Here "0" is the features.
    compiled = torch.compile(model, backend="tvmsched", options={"pin": {"*": "cpu", "0": "cpu:1"}})
    torch.testing.assert_close(compiled(images), model(images))
    print(pytorch.report(compiled))

    # The weights were packed for speed, but a change to them is still seen.
    model[2].weight.data.mul_(2)
    torch.testing.assert_close(compiled(images), expected := model(images))

    # This is a model like any other: it takes NumPy arrays, and can be saved.
    (logits,) = ts.compile(torch.export.export(model, (images,)))(images.numpy())
    torch.testing.assert_close(torch.from_numpy(logits), expected)

    # Here each operator runs as it is reached. Try "opencl" or "cuda".
    with pytorch.EagerMode("cpu") as mode:
        result = model(images)
    torch.testing.assert_close(torch.from_numpy(result.elem.to_host()), expected)
    print(pytorch.report(mode))
