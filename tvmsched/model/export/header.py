"""This module writes an exported library's header, which says what the model takes and gives."""

from __future__ import annotations

import re
import string
from collections.abc import Sequence
from pathlib import Path

from tvmsched.errors import ModelError
from tvmsched.model.export.dimensions import LARGEST
from tvmsched.model.export.tables import MOST_AXES, Tables, quoted
from tvmsched.runtime.formats import archive
from tvmsched.runtime.plan.signature import Input

_MARK = b"/* tvmsched wrote this header"


def check_replaceable(path: Path) -> None:
    """Refuse to write over a header of the user's own, since they named only the library."""
    if path.exists():
        file = archive.File.open(path)
        if archive.Blob(file, 0, min(file.size, len(_MARK))).read() != _MARK:
            raise ModelError(f"{path} is not from an earlier export: move it, or use another name")


def symbols(text: str, name: str) -> list[str]:
    """List what the library exports: a header's functions, and a count that all models share."""
    return [
        *dict.fromkeys(re.findall(rf"^\w.* ({name}_\w+)\(", text, re.MULTILINE)),
        "tvmsched_demand",
    ]


def _listed(title: str, specs: Sequence[Input]) -> list[str]:
    def line(number: int, spec: Input) -> str:
        sizes = (
            quoted(x) if isinstance(x, str) else "?" if x is None else x for x in spec.shape or ()
        )
        shape = "..." if spec.shape is None else ", ".join(map(str, sizes))
        return f"  {number}  {quoted(spec.name)}  {spec.dtype}[{shape}]"

    return [title, *(line(*pair) for pair in enumerate(specs))] if specs else []


def _bound(name: str, sizes: range) -> str:
    span = f"{sizes[0]} or more" if sizes[-1] == LARGEST else f"{sizes[0]} to {sizes[-1]}"
    return f"  {quoted(name)}  {span}" + (f", in steps of {sizes.step}" if sizes.step > 1 else "")


def text(template: Path, name: str, model: Tables, remarks: Sequence[str]) -> str:
    bounds = [_bound(*pair) for pair in model.dimensions.ranges.items()]
    lines = [
        *_listed("Inputs:", model.inputs),
        *_listed("Outputs:", model.outputs),
        *_listed("State:", model.states),
        *(["Bounds:", *bounds] if bounds else ()),
        *(quoted(remark)[1:-1] for remark in remarks),
        f"The CPU must be {model.isa.machine}, with {model.isa.name}.",
    ]
    return string.Template(template.read_text()).substitute(
        name=name,
        about="\n * ".join(lines),
        inputs=len(model.inputs),
        outputs=len(model.outputs),
        states=len(model.states),
        most_axes=MOST_AXES,
    )
