"""Clients import ONNX Runtime's exceptions from a module in a package of this name."""

from tvmsched.ort.capi import onnxruntime_pybind11_state as onnxruntime_pybind11_state
