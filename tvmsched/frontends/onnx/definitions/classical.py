"""These are the scalers and the linear models of `ai.onnx.ml`, as ONNX Runtime computes them."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from tvmsched.frontends.onnx.definitions.body import ML, Body, defines
from tvmsched.frontends.onnx.node import Node


def as_rows(g: Body, node: Node, x: str) -> str:
    node.require(len(node.shape()) in (1, 2), "its input must have rank 1 or 2")
    return x if len(node.shape()) == 2 else str(g.Unsqueeze(x, [0]))


def _by_feature(node: Node, name: str, dtype: str = "float32") -> np.ndarray:
    values = np.array(node.get(name, ()), dtype)
    fits = len(values) == 1 or (len(values),) == node.shape()[-1:]
    node.require(fits, f"{name} needs one value, or one for each feature")
    return values if node.shape() else values[0]


@defines(ML + "Scaler")
def _scaler(g: Body, node: Node, x: str) -> str:
    working = "float64" if node.dtype() == "float64" else "float32"
    offset, scale = (_by_feature(node, name, working) for name in ("offset", "scale"))
    return g.cast(g.Mul(g.Sub(g.cast(x, working), offset), scale), "float32")


@defines(ML + "Normalizer")
def _normalizer(g: Body, node: Node, x: str) -> str:
    x, norm = g.cast(x, "float32"), node.get("norm", "MAX")
    node.require(norm in ("MAX", "L1", "L2"), f"there is no norm {norm!r}")
    size = getattr(g, f"Reduce{norm.title()}")(x, [-1])
    return str(g.Where(g.Equal(size, 0.0), x, g.Div(x, size)))


@defines(ML + "Binarizer")
def _binarizer(g: Body, node: Node, x: str) -> str:
    working = "float64" if node.dtype() == "float64" else "float32"
    threshold = np.array(node.get("threshold", 0), working)
    return g.cast(g.Greater(g.cast(x, working), threshold), node.dtype())


@defines(ML + "Imputer")
def _imputer(g: Body, node: Node, x: str) -> str:
    kind = "float" if "float" in node.dtype() else "int64"
    missing = node.get(f"replaced_value_{kind}", 0)
    is_missing = g.IsNaN(x) if math.isnan(missing) else g.Equal(x, np.array(missing, node.dtype()))
    return str(g.Where(is_missing, _by_feature(node, f"imputed_value_{kind}s", node.dtype()), x))


@defines(ML + "ArrayFeatureExtractor")
def _extractor(g: Body, node: Node, x: str, indices: str) -> str:
    x = x if len(node.shape()) > 1 else g.Unsqueeze(x, [0])
    return str(g.Gather(x, g.Reshape(indices, [-1]), axis=-1))


def transformed(g: Body, node: Node, scores: str, name: str) -> str:
    """Apply a `post_transform` to rows of scores."""
    if name in ("NONE", "LOGISTIC", "SOFTMAX"):
        return str({"NONE": g.Identity, "LOGISTIC": g.Sigmoid, "SOFTMAX": g.Softmax}[name](scores))
    if name != "SOFTMAX_ZERO":
        raise node.unsupported(f"post_transform {name}")
    powers = g.Exp(g.Sub(scores, g.ReduceMax(scores, [1])))
    is_zero = g.LessOrEqual(g.Abs(scores), g.CastLike(1e-7, scores))
    powers = g.Where(is_zero, g.Mul(scores, g.Exp(g.Neg(g.ReduceMax(scores, [1])))), powers)
    return str(g.Div(powers, g.ReduceSum(g.Where(is_zero, g.CastLike(0.0, scores), powers), [1])))


def classes_of(node: Node) -> np.ndarray:
    """Return a classifier's labels. Strings are numbered, and looked up when they are returned."""
    numbers = node.get("classlabels_ints") or node.get("classlabels_int64s")
    classes = np.array(numbers or range(len(node.get("classlabels_strings", ()))), np.int64)
    node.require(len(classes) > 0, "it has no labels")
    return classes


def _linear(g: Body, node: Node, x: str, count: int) -> Any:
    weights, intercepts = np.float32(node.get("coefficients", ())), node.get("intercepts")
    fits = count > 0 and np.size(weights) == count * node.shape()[-1]
    node.require(fits, f"its coefficients are not {count} for each of {node.shape()[-1]} features")
    x = g.cast(as_rows(g, node, x), "float32")
    bias = np.float32(intercepts) if intercepts else None
    return g.Gemm(x, np.reshape(weights, (count, -1)), bias, transB=1)


@defines(ML + "LinearRegressor")
def _regressor(g: Body, node: Node, x: str) -> str:
    scores, name = _linear(g, node, x, node.get("targets", 1)), node.get("post_transform", "NONE")
    if name != "NONE" and node.get("targets", 1) == 1:
        raise node.unsupported("a post_transform of one target")
    return transformed(g, node, scores, name)


@defines(ML + "LinearClassifier")
def _classifier(g: Body, node: Node, x: str) -> list[str]:
    classes, name = classes_of(node), node.get("post_transform", "NONE")
    scores = _linear(g, node, x, count := len(node.get("intercepts", ())))
    if count == 1 and len(classes) == 2:
        if name != "NONE":
            raise node.unsupported("a post_transform of one score for two classes")
        is_second = g.cast(g.Greater(g.Squeeze(scores, [1]), 0.0), "int64")
        return [g.Gather(classes, is_second), g.Concat(g.Sub(1.0, scores), scores, axis=1)]
    node.require(count == len(classes), "it needs an intercept for each class")
    return [
        g.Gather(classes, g.ArgMax(scores, axis=1, keepdims=0)),
        transformed(g, node, scores, name),
    ]
