"""The operators of ai.onnx.ml, against ONNX Runtime."""

import numpy as np
import onnx
import pytest

import tvmsched as ts
from tests.nets import Net, reference
from tvmsched import cli

ML = {"domain": "ai.onnx.ml"}
_MODES = ["BRANCH_LEQ", "BRANCH_LT", "BRANCH_GTE", "BRANCH_GT", "BRANCH_EQ", "BRANCH_NEQ"]


def _rows(net):
    x = np.float32(net.rng.integers(-2, 3, (40, 5)))
    x[0], x[1, 2], x[2, :3] = 0, np.nan, np.nan
    return x


def test_scalers():
    net = Net()
    x = net.Imputer(
        net.input(_rows(net)), imputed_value_floats=[0.5], replaced_value_float=np.nan, **ML
    )
    net.check(
        net.Scaler(x, offset=net.random(5).tolist(), scale=net.random(5).tolist(), **ML),
        net.Binarizer(x, threshold=0.5, **ML),
        net.ArrayFeatureExtractor(x, [4, 0], **ML),
        *(net.Normalizer(x, norm=norm, **ML) for norm in ("L1", "L2", "MAX")),
    )


@pytest.mark.parametrize(("count", "transform"), [(3, "SOFTMAX"), (2, "LOGISTIC"), (1, "NONE")])
def test_linear_models(count, transform):
    net = Net()
    x = net.input((9, 5))
    options = {
        "coefficients": net.random(count * 5).tolist(),
        "intercepts": net.random(count).tolist(),
    }
    options |= {"post_transform": transform} | ML
    labels = [7, 3, 9][: max(count, 2)]
    classes = net.LinearClassifier(x, classlabels_ints=labels, outputs=2, **options)
    net.check(*classes, net.LinearRegressor(x, targets=count, **options))


def _forest(net, prefix, targets, least=-1):
    """Three random trees of seven branches, and one that is only a leaf."""
    nodes = [
        (tree, i, tree < 3 and i < 7) for tree in range(4) for i in range(15 if tree < 3 else 1)
    ]
    leaves = [(tree, i, j) for tree, i, is_branch in nodes if not is_branch for j in range(targets)]
    columns = {
        "treeids": [x[0] for x in nodes],
        "nodeids": [x[1] for x in nodes],
        "modes": [net.rng.choice(_MODES) if x[2] else "LEAF" for x in nodes],
        "truenodeids": [(2 * x[1] + 1) * x[2] for x in nodes],
        "falsenodeids": [(2 * x[1] + 2) * x[2] for x in nodes],
        "featureids": net.rng.integers(0, 5, len(nodes)).tolist(),
        "values": np.float32(net.rng.integers(-1, 2, len(nodes))).tolist(),
        "missing_value_tracks_true": net.rng.integers(0, 2, len(nodes)).tolist(),
    }
    own = dict(
        zip(("treeids", "nodeids", "ids"), map(list, zip(*leaves, strict=True)), strict=True)
    )
    own["weights"] = (net.rng.uniform(least, 1, len(leaves)) / 4).tolist()
    return (
        {f"nodes_{k}": x for k, x in columns.items()}
        | {f"{prefix}_{k}": x for k, x in own.items()}
        | ML
    )


@pytest.mark.parametrize(
    ("function", "targets"), [("SUM", 1), ("AVERAGE", 2), ("MIN", 2), ("MAX", 1)]
)
def test_tree_regressors(function, targets):
    net = Net()
    options = {"aggregate_function": function, "n_targets": targets, "base_values": [0.5] * targets}
    net.check(
        net.TreeEnsembleRegressor(
            net.input(_rows(net)), **options, **_forest(net, "target", targets)
        )
    )


@pytest.mark.parametrize(
    ("scores", "least", "options"),
    [
        (3, -1, {"post_transform": "SOFTMAX", "base_values": [0.1, 0.2, 0.3]}),
        (3, 0, {}),
        (1, 0, {}),
        (1, 0, {"post_transform": "LOGISTIC"}),
        (1, -1, {}),
        (1, -1, {"post_transform": "LOGISTIC", "base_values": [0.1]}),
    ],
    ids=str,
)
def test_tree_classifiers(scores, least, options):
    net = Net()
    options = (
        options
        | _forest(net, "class", scores, least)
        | {"classlabels_int64s": [7, 3, 9][: max(scores, 2)]}
    )
    net.check(*net.TreeEnsembleClassifier(net.input(_rows(net)), outputs=2, **options))


def test_labels_that_are_strings_and_scores_that_are_maps(tmp_path, monkeypatch):
    net, names = Net(), {"classlabels_strings": ["cat", "dög", "eel"]}
    label, scores = net.TreeEnsembleClassifier(
        net.input(_rows(net)), outputs=2, **names, **_forest(net, "class", 3)
    )
    proto = net.model(net.Identity(label), net.ZipMap(scores, **names, **ML))
    (labels, maps), (due_labels, due_maps) = (
        ts.compile(proto)(**net.feed),
        reference(proto, net.feed),
    )
    assert labels.tolist() == due_labels.tolist()
    assert maps == [pytest.approx(x, abs=1e-6) for x in due_maps]

    monkeypatch.chdir(tmp_path)
    onnx.save(proto, "trees.onnx")
    np.savez("rows.npz", **net.feed)
    assert cli.main(["run", "trees.onnx", "rows.npz", "-o", "found.npz"]) == 0
    assert cli.main(["check", "trees.onnx", "rows.npz", "--expected", "found.npz"]) == 0
    written, cats, *_ = np.load("found.npz").values()
    assert (written.tolist(), cats.tolist()) == (labels.tolist(), [x["cat"] for x in maps])


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("truenodeids", 0, "cycle"),
        ("truenodeids", 99, "not valid"),
        ("featureids", 5, "needs 6 features"),
    ],
)
def test_a_tree_that_could_not_be_walked_is_refused(name, value, message):
    net = Net()
    (options := _forest(net, "target", 1))[f"nodes_{name}"][1] = value
    with pytest.raises(ts.ModelError, match=message):
        net.run(net.TreeEnsembleRegressor(net.input((2, 5)), n_targets=1, **options))
