"""The tree ensembles of `ai.onnx.ml` become tables, a walk down each tree, and a sum of leaves."""

from __future__ import annotations

import itertools
from typing import Any, NamedTuple

import numpy as np
import onnx

from topi_ext.trees import ABOVE, BELOW, EQUAL, MISSING
from tvmsched.frontends.onnx import support
from tvmsched.frontends.onnx.definitions.body import ML, Body, defines
from tvmsched.frontends.onnx.definitions.classical import as_rows, classes_of, transformed
from tvmsched.frontends.onnx.node import Node

# These are in the order that TreeEnsemble numbers them. Only "not equal" is true of a NaN.
_TESTS = {
    "BRANCH_LEQ": BELOW | EQUAL,
    "BRANCH_LT": BELOW,
    "BRANCH_GTE": ABOVE | EQUAL,
    "BRANCH_GT": ABOVE,
    "BRANCH_EQ": EQUAL,
    "BRANCH_NEQ": BELOW | ABOVE | MISSING,
    "BRANCH_MEMBER": EQUAL,
}
_MEMBER = 6
_TRANSFORMS = "NONE", "SOFTMAX", "LOGISTIC", "SOFTMAX_ZERO", "PROBIT"


class _Forest(NamedTuple):
    """The first three are as `topi_ext.trees.descend` takes them."""

    roots: np.ndarray
    branches: np.ndarray
    splits: np.ndarray
    weights: np.ndarray
    """Each leaf has a weight for each target."""
    is_set: np.ndarray


def _array(node: Node, name: str, dtype: Any = np.int64) -> np.ndarray:
    value = node.get(f"{name}_as_tensor", node.get(name, ()))
    return np.array(
        support.to_array(value) if isinstance(value, onnx.TensorProto) else value, dtype
    )


def _branches(node: Node, modes: np.ndarray, falses: np.ndarray, trues: np.ndarray) -> np.ndarray:
    missing = _array(node, "nodes_missing_value_tracks_true")
    tests = np.array(list(_TESTS.values()))[modes] | (missing if missing.size else 0) * MISSING
    return np.stack([_array(node, "nodes_featureids"), tests, falses, trues], 1)


def _leaves(
    shape: tuple[int, int], leaves: np.ndarray, targets: np.ndarray, given: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    weights, is_set = np.zeros(shape), np.zeros(shape, bool)
    np.add.at(weights, (leaves, targets), given)
    is_set[leaves, targets] = True
    return weights, is_set


def _by_ids(node: Node, prefix: str, targets: int) -> _Forest:
    """Read the older form, in which a node is named by its tree and a number."""
    trees, modes = node.get("nodes_treeids", []), node.get("nodes_modes", [])
    is_leaf = np.array([mode == "LEAF" for mode in modes], bool)
    numbers = np.where(is_leaf, -np.cumsum(is_leaf), np.cumsum(~is_leaf) - 1).tolist()
    places = dict(zip(zip(trees, node.get("nodes_nodeids", []), strict=True), numbers, strict=True))

    def children(name: str) -> np.ndarray:
        rows = zip(trees, node.get(name, []), is_leaf, strict=True)
        return np.array(
            [0 if leaf else places[tree, child] for tree, child, leaf in rows], np.int64
        )

    kinds = np.array(
        [0 if mode == "LEAF" else list(_TESTS).index(mode) for mode in modes], np.int64
    )
    branches = _branches(node, kinds, children("nodes_falsenodeids"), children("nodes_truenodeids"))
    # A tree's first node is its root.
    roots = np.array(numbers, np.int64)[np.sort(np.unique(trees, return_index=True)[1])]
    owners = zip(node.get(f"{prefix}_treeids", []), node.get(f"{prefix}_nodeids", []), strict=True)
    leaves = -1 - np.array([places[owner] for owner in owners], np.int64)
    given = leaves, _array(node, f"{prefix}_ids"), _array(node, f"{prefix}_weights", float)
    weights = _leaves((int(is_leaf.sum()), targets), *(x[leaves >= 0] for x in given))
    return _Forest(
        roots, branches[~is_leaf], _array(node, "nodes_values", float)[~is_leaf], *weights
    )


def _by_positions(node: Node) -> _Forest:
    """Read the form of TreeEnsemble. A test of membership becomes a chain of tests of equality."""
    falses, trues = (
        np.where(
            _array(node, f"nodes_{x}leafs"), -1 - (ids := _array(node, f"nodes_{x}nodeids")), ids
        )
        for x in ("false", "true")
    )
    modes, splits = _array(node, "nodes_modes"), _array(node, "nodes_splits", float).tolist()
    rows = _branches(node, modes, falses, trues).tolist()
    members = iter(_array(node, "membership_values", float))
    for at in np.flatnonzero(modes == _MEMBER):
        splits[at], *others = itertools.takewhile(lambda x: not np.isnan(x), members)
        for value in others:
            rows.append(list(rows[at]))
            splits.append(value)
            rows[at][2] = len(rows) - 1
    given = _array(node, "leaf_weights", float)
    shape, targets = (len(given), node.get("n_targets", 1)), _array(node, "leaf_targetids")
    weights = _leaves(shape, np.arange(len(given)), targets, given)
    return _Forest(
        _array(node, "tree_roots"), np.array(rows).reshape(-1, 4), np.array(splits), *weights
    )


def _check(node: Node, forest: _Forest) -> None:
    """Refuse a forest whose walk could leave its tables, or never end."""
    import scipy.sparse.csgraph  # slow to import

    count, features = len(forest.branches), forest.branches[:, 0]
    places = np.concatenate([forest.roots, forest.branches[:, 2:].ravel()])
    is_within = bool(((places < count) & (places >= -len(forest.weights))).all())
    node.require(
        is_within and len(forest.splits) == count and len(forest.roots) > 0,
        "its trees are malformed",
    )
    needed = int(features.max(initial=-1)) + 1
    node.require(
        int(features.min(initial=0)) >= 0 and needed <= node.shape()[-1],
        f"it needs {needed} features",
    )
    parents, sides = np.nonzero(forest.branches[:, 2:] >= 0)
    children = forest.branches[parents, 2 + sides]
    edges = scipy.sparse.coo_array((np.ones(len(parents)), (parents, children)), (count + 1,) * 2)
    groups, _ = scipy.sparse.csgraph.connected_components(edges, connection="strong")
    node.require(groups == count + 1 and not (parents == children).any(), "its trees have a cycle")


def _scores(g: Body, node: Node, x: str, forest: _Forest, function: str) -> tuple[str, str]:
    """Return each target's total in the input's precision, and the leaves that were reached."""
    _check(node, forest)
    dtype = "float64" if node.dtype() == "float64" else "float32"
    # The spare branch keeps the tables from being empty.
    branches = np.vstack([forest.branches, [0, 0, -1, -1]]).astype(np.int32)
    tables = np.int32(forest.roots), branches, np.append(forest.splits, 0).astype(dtype)
    leaves = g.Descend(g.cast(as_rows(g, node, x), dtype), *tables)
    node.require(function in ("SUM", "AVERAGE", "MIN", "MAX"), f"there is no function {function!r}")
    unset = np.array({"MIN": np.inf, "MAX": -np.inf}.get(function, 0), dtype)
    weights = g.Gather(np.where(forest.is_set, forest.weights, unset).astype(dtype), leaves)
    reduce = getattr(g, "ReduceMean" if function == "AVERAGE" else f"Reduce{function.title()}")
    totals = reduce(weights, [1], keepdims=0)
    return g.Where(g.Equal(totals, unset), np.zeros((), dtype), totals), leaves


def _plus(g: Body, scores: str, values: np.ndarray) -> str:
    return str(g.Add(scores, g.CastLike(values, scores))) if values.size else scores


@defines(ML + "TreeEnsemble")
def _ensemble(g: Body, node: Node, x: str) -> str:
    function = ("AVERAGE", "SUM", "MIN", "MAX")[node.get("aggregate_function", 1)]
    scores, _ = _scores(g, node, x, _by_positions(node), function)
    return g.cast(
        _finished(g, node, scores, _TRANSFORMS[node.get("post_transform", 0)]), node.dtype()
    )


def _finished(g: Body, node: Node, scores: str, name: str) -> str:
    if name != "NONE" and node.get("n_targets", 1) == 1:
        raise node.unsupported("a post_transform of one target")
    return transformed(g, node, scores, name)


@defines(ML + "TreeEnsembleRegressor")
def _regressor(g: Body, node: Node, x: str) -> str:
    forest = _by_ids(node, "target", node.get("n_targets", 1))
    scores, _ = _scores(g, node, x, forest, node.get("aggregate_function", "SUM"))
    scores = g.cast(_plus(g, scores, _array(node, "base_values", float)), "float32")
    return _finished(g, node, scores, node.get("post_transform", "NONE"))


@defines(ML + "TreeEnsembleClassifier")
def _classifier(g: Body, node: Node, x: str) -> list[str]:
    classes, base = classes_of(node), _array(node, "base_values", float)
    forest, name = _by_ids(node, "class", len(classes)), node.get("post_transform", "NONE")
    scores, leaves = _scores(g, node, x, forest, "SUM")
    if len(classes) == 2 and not forest.is_set[:, 1].any():
        if len(base) > 1 or name not in ("NONE", "LOGISTIC"):
            raise node.unsupported("one score for two classes, and two base values or a softmax")
        # The one score is the second class's. If no weight is negative, it is a probability.
        score = g.cast(_plus(g, g.Slice(scores, [0], [1], [1]), base), "float32")
        is_probability = bool((forest.weights >= 0).all())
        is_second = g.Greater(g.Squeeze(score, [1]), 0.5 if is_probability else 0.0)
        other = g.Sub(1.0, score) if is_probability and name == "NONE" else g.Neg(score)
        both = transformed(g, node, g.Concat(other, score, axis=1), name)
        return [g.Gather(classes, g.cast(is_second, "int64")), both]
    if len(classes) == 2 and (base.size or not forest.is_set.all()):
        raise node.unsupported("two scores for two classes, unless each leaf has both and no base")
    scores = ranked = g.cast(_plus(g, scores, base), "float32")
    if not base.size and not forest.is_set.all():  # a class that no leaf names can't win
        is_named = g.ReduceMax(g.Gather(forest.is_set, leaves), [1], keepdims=0)
        ranked = g.Where(is_named, scores, -np.inf)
    return [
        g.Gather(classes, g.ArgMax(ranked, axis=1, keepdims=0)),
        transformed(g, node, scores, name),
    ]
