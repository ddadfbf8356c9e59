"""The layers of neural networks."""

from tvmsched.frontends.ops.nn import *  # noqa: F403
from tvmsched.frontends.ops.nn import __all__ as __all__
