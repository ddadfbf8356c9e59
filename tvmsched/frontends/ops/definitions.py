"""Importing this module fills the table with every operator."""

from tvmsched.frontends.ops import (  # noqa: F401
    image,
    indexing,
    layouts,
    maths,
    nn,
    sparse,
    transform,
    vision,
    windows,
)
