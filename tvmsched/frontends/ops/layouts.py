"""A layout is a word with a capital for each axis, such as "NHWC".

A number and a small letter are an axis that holds a block of that capital's: "NCHW8c".
"""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Mapping
from typing import Any

from tvmsched.errors import ModelError
from tvmsched.frontends.ops.table import Tensor, Writer, operator
from tvmsched.frontends.ops.transform import shaped

SPACES = ("W", "HW", "DHW")


def _axes(layout: str) -> dict[str, int]:
    """Return each axis's letter, in order, with the size of its block or else 0."""
    found = re.findall(r"([1-9]\d*(?=[a-z])|(?=[A-Z]))([A-Za-z])", layout)
    axes = {letter: int(size or 0) for size, letter in found}
    if "".join(f"{n or ''}{x}" for x, n in axes.items()) != layout or set(layout.upper()) - set(
        layout
    ):
        raise ModelError(f"{layout!r} is not a layout, such as NCHW or NCHW8c")
    return axes


def shape_in(layout: str, sizes: Mapping[str, Any]) -> list[Any]:
    """Return the shape in a layout of a tensor whose axes have `sizes`. None stays None."""
    axes = _axes(layout)
    if sorted(filter(str.isupper, axes)) != sorted(sizes):
        raise ModelError(f"the layout {layout} is not an order of {''.join(sizes)}")
    for letter, size in sizes.items():
        if size is not None and size % (block := axes.get(letter.lower(), 1)):
            raise ModelError(f"the layout {layout} has blocks of {block}, but {letter} is {size}")
    return [n or (sizes[x] and sizes[x] // axes.get(x.lower(), 1)) for x, n in axes.items()]


@operator("layout_transform")
def relaid(g: Writer, data: Tensor, src_layout: str, dst_layout: str) -> Tensor:
    old, new = _axes(src_layout), _axes(dst_layout)
    held = dict(zip(old, data.shape, strict=False))
    if data.rank != len(old) or any(n and held[x] != n for x, n in old.items()):
        raise ModelError(f"{data.shape} is not in the layout {src_layout}")
    if src_layout == dst_layout:
        return data
    sizes = {x: math.prod(n for y, n in held.items() if y.upper() == x) for x in old if x.isupper()}
    due = dict(zip(new, shape_in(dst_layout, sizes), strict=True))
    before, after = ([y for x in sizes for y in (x, x.lower()) if y in each] for each in (old, new))
    if before != list(old):
        data = g.Transpose(data, perm=list(map(list(old).index, before)))
    if any((*old.values(), *new.values())):
        data = shaped(g, data, [due[x] for x in after])
    return data if after == list(new) else g.Transpose(data, perm=list(map(after.index, new)))


def in_layout(
    g: Writer, data: Tensor, layout: str, layer: Callable[[Tensor], Tensor], out_layout: str = ""
) -> Tensor:
    """Apply to images in any layout a layer that takes them with their channels first."""
    usual = "NC" + "".join(x for x in "DHW" if x in layout)
    return relaid(g, layer(relaid(g, data, layout, usual)), usual, out_layout or layout)
