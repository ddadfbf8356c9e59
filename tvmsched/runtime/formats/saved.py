"""A Source is a model before compilation. A `.tvms` file holds one beside its compiled plans."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import IO, Any, Literal

from tvmsched.errors import ModelError, reason
from tvmsched.runtime.formats import archive, build
from tvmsched.runtime.formats.archive import Blob
from tvmsched.runtime.plan import HOST, Origin, Plan, dtypes
from tvmsched.runtime.plan.signature import CallSignature, Container, Input, State

_KIND = "saved model"
VERSION = 2


@dataclass(frozen=True)
class Request:
    """A request says where and how the user wants a model to run."""

    devices: tuple[str, ...] | Literal["auto"] | None = None
    pins: tuple[tuple[str, str], ...] = ()
    """Each pin is a pattern and its device."""
    fallback: str | None = HOST
    budgets: Mapping[str, int] = field(default_factory=dict)
    measure: bool = False
    costs: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)
    """These are the user's own figures, by device."""
    exact: bool = False
    tuning: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)
    """These are the settings of the knobs, by workload."""
    precision: str | None = None
    """A contraction of float32 may round its factors to this type."""


@dataclass(frozen=True)
class Decoding:
    """A decoder is placed apart for prompts and for single tokens. Only `tvmsched.llm` has one."""

    tokens: str
    """This symbolic dimension counts a call's tokens, of which there are at most `chunk`."""
    chunk: int
    rows: tuple[str, ...]
    """These count the rows of its caches, of which there are at most `context`."""
    context: int


@dataclass(frozen=True)
class Source:
    """A source has all that is needed to compile a model again."""

    name: str
    """Messages call the model by this, which is usually the file that it came from."""
    language: str
    """This names the front end that reads `program`."""
    program: bytes
    inputs: tuple[Input, ...]
    outputs: tuple[str, ...]
    weights: Mapping[str, Blob]
    nodes: tuple[Origin, ...]
    """Pins may name any of these: every node that the user wrote, needed or not."""
    request: Request = field(default_factory=Request)
    state: tuple[State, ...] = ()
    containers: tuple[Container, ...] = ()
    """These inputs and outputs are not tensors, and `inputs` and `outputs` have their parts."""
    defaults: tuple[Input, ...] = ()
    """These are constants, except in a call that gives them by name."""
    decoding: Decoding | None = None

    def call_with(self, sizes: Mapping[Any, int]) -> CallSignature:
        """Return the signature of a call in which the symbolic dimensions have these sizes."""
        shapes = (spec.shape or () for spec in self.inputs)
        return CallSignature(
            tuple(tuple(x if isinstance(x, int) else sizes[x] for x in shape) for shape in shapes)
        )


def save(path: Path, source: Source, plans: Sequence[Plan]) -> None:
    try:
        with archive.replacing(path) as stream:
            write(stream, source, plans)
    except (OSError, ValueError) as error:
        raise ModelError(f"cannot save to {path}: {reason(error)}") from None


def write(stream: IO[bytes], source: Source, plans: Sequence[Plan]) -> None:
    blobs: list[bytes | Blob] = []

    def add(data: bytes | Blob) -> int:
        blobs.append(data)
        return len(blobs) - 1

    content = {
        "language": source.language,
        "program": add(source.program),
        "inputs": [asdict(spec) for spec in source.inputs],
        "outputs": source.outputs,
        "weights": {name: add(blob) for name, blob in source.weights.items()},
        "nodes": source.nodes,
        "request": asdict(source.request),
        "state": [state._asdict() for state in source.state],
        "containers": list(map(asdict, source.containers)),
        "defaults": list(map(asdict, source.defaults)),
        "build": build.fingerprint(),
        "plans": [
            {"plan": plan, "blobs": list(map(add, data))} for plan, data in map(Plan.encode, plans)
        ],
    }
    archive.write(stream, _KIND, VERSION, content, blobs)


def _with_tuples(fields: Mapping[str, Any]) -> dict[str, Any]:
    return {name: tuple(x) if isinstance(x, list) else x for name, x in fields.items()}


def load(path: Path) -> tuple[Source, list[Plan]]:
    return read(archive.File.open(path))


def read(file: archive.File) -> tuple[Source, list[Plan]]:
    """Return the model, and its plans if they were made by this very build of tvmsched."""
    if not archive.has_magic(file):
        raise ModelError(f"{file.name} is not a saved tvmsched model: for ONNX, use ts.compile")
    content, blobs = archive.read(file, _KIND, VERSION)
    request = Request(**content.get("request", {}))
    source = Source(
        name=file.name,
        language=content["language"],
        program=blobs[content["program"]].read(),
        inputs=tuple(Input(**_with_tuples(x)) for x in content["inputs"]),
        containers=tuple(Container(**_with_tuples(x)) for x in content.get("containers", ())),
        defaults=tuple(Input(**_with_tuples(x)) for x in content.get("defaults", ())),
        outputs=tuple(content["outputs"]),
        weights={name: blobs[number] for name, number in content["weights"].items()},
        nodes=tuple(Origin(*node) for node in content.get("nodes", ())),
        state=tuple(State(**state) for state in content.get("state", ())),
        request=replace(
            request,
            devices=tuple(request.devices)
            if isinstance(request.devices, list)
            else request.devices,
            pins=tuple((pattern, device) for pattern, device in request.pins),
        ),
    )
    plans = content["plans"] if content["build"] == build.fingerprint() else ()
    plans = [Plan.decode(x["plan"], [blobs[n].read() for n in x["blobs"]]) for x in plans]
    dtypes.register(
        x.dtype
        for each in (source.inputs, source.defaults, *(y.results for y in plans))
        for x in each
    )
    return source, plans
