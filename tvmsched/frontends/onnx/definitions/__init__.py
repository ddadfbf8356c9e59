"""These operators are written out as other operators, with a file for each family."""

from tvmsched.frontends.onnx.definitions import attention  # noqa: F401  (it registers itself)
