"""This package holds the converters, with a file for each family of operators."""

from tvmsched.frontends.onnx.operators import (  # noqa: F401  (they register themselves)
    attention,
    bodies,
    contractions,
    decoders,
    elementwise,
    indexing,
    integers,
    library,
    normalisation,
    own,
    quantisation,
    random,
    recurrent,
    reductions,
    resize,
    sampling,
    selection,
    sequences,
    shapes,
    signal,
    windows,
)

BROADCASTING = frozenset(
    """
    Add And BitShift BitwiseAnd BitwiseOr BitwiseXor Div Equal Greater GreaterOrEqual Less
    LessOrEqual Max Mean Min Mod Mul Or Pow PRelu Sub Sum Where Xor
    """.split()
)
