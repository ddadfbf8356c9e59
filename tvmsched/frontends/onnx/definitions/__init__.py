"""These operators are written out as other operators, with a file for each family."""

from tvmsched.frontends.onnx.definitions import (  # noqa: F401  (they register themselves)
    attention,
    classical,
    forms,
    fused,
    quantised,
    sequences,
    signals,
    transformers,
    trees,
)
