"""Calls of the operators that only `tvmsched.classic` offers, with NumPy's answers."""

import itertools

import numpy as np
import scipy.ndimage
import scipy.signal
import scipy.sparse
from numpy.lib.stride_tricks import sliding_window_view

_rng = np.random.default_rng(0)
CASES = {}


def case(name, operands, expected, *args, **kwargs):
    """Arrays in `operands` become parameters, and the other arguments follow them."""
    several = expected if isinstance(expected, list) else [expected]
    CASES.setdefault(name, []).append((operands, args, kwargs, list(map(np.asarray, several))))


def random(*shape):
    return _rng.standard_normal(shape).astype(np.float32)


def integers(low, high, *shape, dtype=np.int32):
    return _rng.integers(low, high, shape).astype(dtype)


A, M, IMAGE = random(2, 3, 4), random(4, 5), random(2, 4, 6, 8)
N = integers(-50, 50, 3, 4)
ODD = np.float32([1, np.nan, -np.inf, 0])

# Maths
case("acosh", [np.abs(A) + 1], np.arccosh(np.abs(A) + 1))
case("asinh", [A], np.arcsinh(A))
case("atanh", [np.tanh(A / 2)], A / 2)
case("isfinite", [ODD], np.isfinite(ODD))
case("isfinite", [N], np.isfinite(N))
case("round", [N], N)
case("clip", [N.astype("int8")], np.maximum(N, 0).astype("int8"), 0, 255)
case("cast_like", [A * 9, N], (A * 9).astype("int32"))
case("reinterpret", [A], A.view("int32"), "int32")
_counts = np.int32([0, 3, 31, 40])
case("left_shift", [N, _counts], N << _counts)
case("right_shift", [N, _counts], N >> _counts)
case(
    "right_shift",
    [N.view("uint32"), _counts.view("uint32")],
    N.view("uint32") >> _counts.view("uint32"),
)
case("fixed_point_multiply", [N], np.floor(N * 0.75 / 4 + 0.5).astype("int32"), 3 << 29, -2)
case("einsum", [[A, M]], np.einsum("abc,cd->da", A, M), "abc,cd->da")
case("variance", [A], A.var(1, ddof=1), 1, unbiased=True)
case("mean_variance", [A], [A.mean((0, 2)), A.var((0, 2))], 1, exclude=True)
case("mean_std", [A], [A.mean(2, keepdims=True), A.std(2, keepdims=True)], -1, True)
case("argmax", [np.float32([[1, 7, 7, 0]])], np.int32([2]), 1, select_last_index=True)
case("cumsum", [N], N.cumsum(1, "int64") - N, 1, "int64", True)
case("cumprod", [A], A.cumprod())
case("cumprod", [N], np.c_[[1] * 3, N.cumprod(1)[:, :-1]].astype("int32"), 1, exclusive=True)

# Shapes
case("reverse_reshape", [A], A.reshape(6, 4), (-1, 0))
case("reshape_like", [A, random(5, 6)], A.reshape(6, 4), 0, 2, 1)
case("full_like", [N, np.float32(3)], np.full_like(N, 3))
case("broadcast_to_like", [A[0, 0], A], np.broadcast_to(A[0, 0], A.shape))
case("collapse_sum_like", [A, random(3, 1)], A.sum((0, 2))[:, None])
case("collapse_sum_to", [A], A.sum(0), (3, 4))
case("ndarray_size", [A], np.int32(24))
case("slice_like", [A, random(2, 2)], A[:, :2])
case("strided_slice", [A], A[1:, 0:2, 1:], [1, 0, 1], [-1, 2, 9], slice_mode="size")
case("strided_slice", [A], A[1::-1, 1:3], [1, 1], [-9, 3], [-1])
case("meshgrid", [[A[0, 0], M[0]]], list(np.meshgrid(A[0, 0], M[0])), "xy")
_blocked = IMAGE.reshape(2, 2, 2, 6, 8).transpose(0, 1, 3, 4, 2)
case("layout_transform", [IMAGE], _blocked, "NCHW", "NCHW2c")
case("layout_transform", [_blocked], IMAGE.transpose(0, 2, 3, 1), "NCHW2c", "NHWC")

# Indices
_at = integers(0, 4, 2, 3, 2)
case("take", [A, _at[:, 0]], np.stack([A[i][:, _at[i, 0]] for i in (0, 1)]), 2, 1)
case("gather", [A], np.take_along_axis(A, _at, 2), 2, _at)
_points = np.int32([[0, 1, 1], [2, 0, 2]])
case("gather_nd", [A, _points], A[tuple(_points)])
case("adv_index", [[A, _points[0], _points[1][:, None]]], A[_points[0], _points[1][:, None]])
_rows, _new = np.int32([[3, 0, -1], [1, 2, 0]]), random(2, 3)
for _name, _ufunc, _more in (
    ("scatter_add", np.add, ()),
    ("scatter_elements", np.maximum, ("max",)),
):
    _ufunc.at(_due := M.copy(), (_rows, np.arange(3)), _new)
    case(_name, [M, _rows, _new], _due, 0, *_more)
(_due := M.copy())[_rows, np.arange(3)] = _new
case("scatter", [M, _rows, _new], _due, 0)
np.add.at(_due := A.copy(), tuple(_points), M[:3, :4])
case("scatter_nd", [A, _points, M[:3, :4]], _due, "add")
(_due := M.copy())[3:0:-2, 1:4] = _new
case("strided_set", [M, _new], _due, [3, 1], [0, 4], [-2, 1])
case("invert_permutation", [np.int32([2, 0, 3, 1])], np.int32([1, 3, 0, 2]))
case("segment_sum", [M, np.int32([0, 0, 2, 2])], np.stack([M[0] + M[1], M[0] * 0, M[2] + M[3]]))
_hot = np.where(_rows[:, None] == np.arange(4)[:, None], 0.5, -2).astype("float32")
case("one_hot", [_rows], _hot, 0.5, np.float32(-2), 4, 1, "float32")
_lengths = np.int32([3, 1])
case(
    "sequence_mask",
    [A, _lengths],
    np.where((np.arange(3) < _lengths[:, None])[..., None], A, 9),
    9,
    1,
)
case("reverse_sequence", [A, _lengths], np.stack([A[0, ::-1], A[1]]))
_due = np.float32([[4, 1, 0, 0], [8, 5, 2, 0], [0, 9, 6, 3]])
_diagonals = np.float32([[1, 2, 3], [4, 5, 6], [8, 9, 77]])
case("matrix_set_diag", [_due * 0, _diagonals], _due, (-1, 1))
case(
    "matrix_set_diag",
    [_due * 0, np.float32([[1, 2, 3], [4, 5, 6], [77, 8, 9]])],
    _due,
    (-1, 1),
    "LEFT_RIGHT",
)
case("trilu", [A], np.tril(A, -1), np.int32(-1), False)
case(
    "unravel_index",
    [_flat := np.int32([23, 5, 0]), np.int32(A.shape)],
    np.int32(np.unravel_index(_flat, A.shape)),
)
case("argwhere", [N > 0], np.argwhere(N > 0).astype("int32"))
case("argwhere", [N > 99], np.empty((0, 2), "int32"))
_ties = integers(0, 4, 3, 9).astype("float32")
_order = np.argsort(-_ties, 1, kind="stable").astype("int32")
case("sort", [_ties], np.sort(_ties, 0), 0)
case("argsort", [_ties], _order, -1, False)
case("topk", [_ties], [np.take_along_axis(_ties, _order, 1)[:, :4], _order[:, :4]], 4)
case(
    "searchsorted",
    [np.sort(_ties[0]), _ties],
    np.searchsorted(np.sort(_ties[0]), _ties, "right"),
    True,
    "int64",
)
_found = [[7, 2, 5], [0, 1, 2], [0, 1, 2], [3], [1, 1, 1]]
case("unique", [np.int32([7, 2, 5])], list(map(np.int32, _found)), False, True)

# Sparse tensors
_places, _values = np.int64([[2, 1], [0, 3], [2, 4]]), np.float32([1, 2, 3])
(_due := np.full((4, 5), 7, "float32"))[tuple(_places.T)] = _values
case("sparse_to_dense", [_places], _due, (4, 5), _values, 7.0)
_moved = np.transpose(np.unravel_index(np.ravel_multi_index(_places.T, (4, 5)), (2, 10)))
case("sparse_reshape", [_places, np.int64([4, 5]), np.int64([2, -1])], [_moved, np.int64([2, 10])])
_filled = [
    np.int64([[0, 3], [1, 0], [2, 1], [2, 4], [3, 0]]),
    np.float32([2, 9, 1, 3, 9]),
    np.arange(4) % 2 > 0,
]
case("sparse_fill_empty_rows", [_places, _values, np.int64([4, 5]), np.float32([9])], _filled)
_dense = random(4, 4) * (random(4, 4) > 0)
_csr, _bsr, _turned = (
    [x.data, x.indices, x.indptr]
    for x in (
        scipy.sparse.csr_array(_dense),
        scipy.sparse.bsr_array(_dense, blocksize=(2, 2)),
        scipy.sparse.csr_array(_dense.T),
    )
)
case("nn.sparse_dense", [A[0], _csr], A[0] @ _dense.T)
case("nn.sparse_dense", [A[0], _bsr], _dense @ A[0].T, sparse_lhs=True)
case("nn.sparse_add", [M[:, :4], _csr], M[:, :4] + _dense)
case("nn.sparse_transpose", [_csr], _turned)


# Convolutions and pools
def correlated(x, w, dtype="float32"):
    planes = [
        [scipy.signal.correlate(i.astype(dtype), o.astype(dtype), "valid", "direct")[0] for o in w]
        for i in x
    ]
    return np.array(planes, dtype)


_filters = random(6, 4, 3, 3)
for _a, _b in (("uint8", "int8"), ("int16", "int16")):
    _x, _w = integers(0, 256, 1, 4, 5, 6, dtype=_a), integers(-128, 128, 3, 4, 2, 2, dtype=_b)
    _due = correlated(np.pad(_x, [(0, 0)] * 2 + [(1, 1)] * 2), _w, "int32")
    case("nn.conv2d", [_x, _w], _due, padding=1, out_dtype="int32")
    case(
        "nn.dense",
        [_x[0, 0], _x[0, 1].astype(_b)],
        _x[0, 0].astype("int32") @ _x[0, 1].astype(_b).T,
        out_dtype="int32",
    )
_due = np.concatenate([correlated(IMAGE[:, [c]], _filters[c, :2, None]) for c in range(4)], 1)
case("nn.conv2d", [IMAGE, _filters[:4, :2]], _due, groups=4, channels=8)
_due = correlated(IMAGE, _filters).reshape(2, 2, 3, 4, 6).transpose(0, 1, 3, 4, 2)
_tiled = _filters.reshape(2, 3, 2, 2, 3, 3).transpose(0, 2, 4, 5, 3, 1)
_layouts = {"data_layout": "NCHW2c", "kernel_layout": "OIHW2i3o", "out_layout": "NCHW3c"}
case("nn.contrib_conv2d_nchwc", [_blocked, _tiled], _due, **_layouts)
_w = random(3, 5, 2)
case(
    "nn.conv1d_transpose",
    [A, _w],
    np.einsum("ncw,coi->nowi", A, _w).reshape(2, 5, 8),
    2,
    channels=5,
)
_x, _w = random(1, 2, 2, 3, 2), random(2, 3, 2, 2, 2)
case(
    "nn.conv3d_transpose",
    [_x, _w],
    np.einsum("ncdhw,coijk->nodihjwk", _x, _w).reshape(1, 3, 4, 6, 4),
    2,
)
_moves = np.tile(np.float32([1, 0.5]), 9)[:, None, None] * np.ones((2, 1, 4, 6), "float32")
_wider = np.pad(IMAGE, [(0, 0), (0, 0), (0, 1), (0, 1)])[:, :, 1:]
case(
    "nn.deformable_conv2d",
    [IMAGE, _moves, _filters],
    correlated((_wider[..., :-1] + _wider[..., 1:]) / 2, _filters),
)
_x, _w = integers(0, 9, 1, 4, 5, 5, dtype="int16"), integers(0, 2, 2, 4, 3, 3, dtype="int16")
case("nn.bitserial_conv2d", [_x, _w], correlated(_x & 3, 2 * _w - 1, "int16"), activation_bits=2)
case("nn.bitserial_dense", [_x[0, 0], _x[0, 1]], (_x[0, 0] & 1) @ (_x[0, 1] & 1).T, unipolar=False)
_bits = integers(0, 2, 2, 8, dtype="uint8")
case("nn.bitpack", [_bits], np.packbits(_bits, 1)[..., None], pack_type="uint8")
_shifts = sliding_window_view(np.pad(IMAGE[::-1], [(0, 0)] * 2 + [(1, 1)] * 2), (6, 8), (2, 3))
_due = (_shifts * IMAGE[:, :, None, None]).mean(1).reshape(2, 9, 6, 8)
case("nn.correlation", [IMAGE, IMAGE[::-1]], _due, 1, 1, 1, 1, 1, True, "NCHW")
_due = (sliding_window_view(IMAGE, (3, 3), (2, 3)) + _filters[0][:, None, None]).max((4, 5))
case("image.dilation2d", [IMAGE, _filters[0]], _due)
for _rank, _kind in itertools.product((1, 2, 3), ("avg", "max")):
    _x, _reduce = random(2, 2, *[5] * _rank), {"avg": np.mean, "max": np.max}[_kind]
    _space = tuple(range(2, 2 + _rank))
    if _rank != 2:
        case(f"nn.global_{_kind}_pool{_rank}d", [_x], _reduce(_x, _space, keepdims=True))
    _halves = sliding_window_view(_x, [3] * _rank, _space)[:, :, *[slice(None, None, 2)] * _rank]
    case(f"nn.adaptive_{_kind}_pool{_rank}d", [_x], _reduce(_halves, tuple(range(-_rank, 0))), 2)
_x = integers(0, 99, 1, 2, 6)
case("nn.avg_pool1d", [_x], _x.reshape(1, 2, 2, 3).sum(3, "int32") // 3, 3, 3)
case(
    "nn.max_pool1d", [_x], _x.reshape(1, 2, 2, 3).max(3).transpose(0, 2, 1), 3, 3, out_layout="NWC"
)
_due = np.pad(A, [(0, 0), (0, 0), (0, 2)]).reshape(2, 3, 3, 2).mean(3)
case("nn.avg_pool1d", [A], _due, 2, 2, 1, (0, 1), "NCW", "", True, True)
_heads, _tiles = random(2, 4, 3, 4), IMAGE.reshape(2, 4, 3, 2, 4, 2)
_spread = _heads.repeat(2, 2).repeat(2, 3)
case("nn.avg_pool2d_grad", [_heads, IMAGE], _spread / 4, (2, 2), (2, 2))
_peaks = (_tiles == _tiles.max((3, 5), keepdims=True)).reshape(IMAGE.shape)
case("nn.max_pool2d_grad", [_heads, IMAGE], _spread * _peaks, (2, 2), (2, 2))

# Other layers
case("nn.matmul", [A[0], M.T], A[0] @ M, 5, "", False, True)
case("nn.dropout_raw", [A], [A, np.ones_like(A)])
case(
    "nn.pad",
    [M],
    np.pad(M[1:], [(0, 2), (1, 0)], constant_values=3),
    [(-1, 2), (1, 0)],
    np.float32(3),
)
case("nn.mirror_pad", [M], np.pad(M, [(2, 1), (0, 3)], "symmetric"), [(2, 1), (0, 3)])
(_due := np.full((7, 5), 2, "float32"))[::2] = M
case("nn.dilate", [M], _due, (2, 1), 2.0)
case("nn.fifo_buffer", [M[:1] * 2, M], np.r_[M[1:], M[:1] * 2], 0)
_gamma, _beta = random(4), random(4)
for _name, _groups in (("nn.instance_norm", ()), ("nn.group_norm", (2,))):
    _x = IMAGE.reshape(2, *(_groups or [4]), -1)
    _x = ((_x - _x.mean(2, keepdims=True)) / np.sqrt(_x.var(2, keepdims=True) + 1e-5)).reshape(
        IMAGE.shape
    )
    case(_name, [IMAGE, _gamma, _beta], _x * _gamma[:, None, None] + _beta[:, None, None], *_groups)
_squares = scipy.ndimage.uniform_filter1d(IMAGE**2, 3, 3, mode="constant")
case("nn.lrn", [IMAGE], IMAGE / (2 + 0.5 * _squares) ** 0.75, 3, 3, alpha=0.5)
case("nn.l2_normalize", [M], M / np.sqrt(np.maximum((M**2).sum(1, keepdims=True), 4)), 4.0, [1])
case("nn.cross_entropy", [np.abs(M), M], -(np.log(np.abs(M)) * M).sum() / 4)
case("nn.cross_entropy_with_logits", [M, M + 1], -(M * (M + 1)).sum() / 4)
_labels, _weights = np.int32([4, 0, 2, 0]), np.abs(random(5))
_used = _weights[_labels] * (_labels != 2)
case(
    "nn.nll_loss",
    [M, _labels, _weights],
    -(M[np.arange(4), _labels] * _used).sum() / _used.sum(),
    "mean",
    2,
)

# Images
for _rank in (1, 2, 3):
    _x = random(1, 2, *[3, 4, 5][:_rank])
    _due = scipy.ndimage.zoom(_x, [1, 1, *(7 / n for n in _x.shape[2:])], order=1)
    case(
        f"image.resize{_rank}d",
        [_x],
        _due,
        [7] * _rank,
        coordinate_transformation_mode="align_corners",
    )
_x = np.arange(14, dtype="int8").reshape(1, 14, 1)
case(
    "image.resize1d",
    [_x],
    _x[:, np.arange(46) * 14 // 46],
    [46],
    "NWC",
    "nearest_neighbor",
    "asymmetric",
)
_due = scipy.ndimage.zoom(IMAGE, (1, 1, 2, 0.5), order=1, mode="nearest", grid_mode=True)
case("image.resize2d", [IMAGE], _due, (12, 4), None, "NCHW", "linear")
_x = random(1, 2, 2, 3, 2)
case(
    "nn.upsampling3d",
    [_x],
    _x.repeat(2, 2).repeat(3, 4),
    2,
    1,
    3,
    coordinate_transformation_mode="asymmetric",
)
_boxes = np.float32([[0.2, 0, 0.6, 1], [0, 0, 0.4, 1]])
_due = np.stack([IMAGE[1, :, 1:4], IMAGE[0, :, :3]])
case("image.crop_and_resize", [IMAGE, _boxes * 0.999999, np.int32([1, 0])], _due, (3, 8), "NCHW")
_theta, _grid = (
    random(2, 2, 3),
    np.stack([*np.meshgrid(np.linspace(-1, 1, 8), np.linspace(-1, 1, 6)), np.ones((6, 8))]),
)
case(
    "image.affine_grid",
    [_theta],
    np.einsum("nij,jhw->nihw", _theta, _grid).astype("float32"),
    (6, 8),
)
case("image.grid_sample", [IMAGE, np.float32([-_grid[:2]] * 2)], IMAGE[:, :, ::-1, ::-1])
_deep = IMAGE.reshape(2, 4, 3, 2, 4, 2).transpose(0, 3, 5, 1, 2, 4).reshape(2, 16, 3, 4)
case("nn.space_to_depth", [IMAGE], _deep, 2)
case("nn.depth_to_space", [_deep], IMAGE, 2)
_padded = np.pad(A, [(0, 0), (1, 0), (0, 0)])
_batched = np.concatenate([_padded[:, ::2], _padded[:, 1::2]])
case("nn.space_to_batch_nd", [A], _batched, [2], [[1, 0]])
case("nn.batch_to_space_nd", [_batched], A, [2], [[1, 0]])


# Detectors
def overlap(a, b):
    common = np.prod(np.maximum(np.minimum(a[2:], b[2:]) - np.maximum(a[:2], b[:2]), 0))
    return common / (np.prod(a[2:] - a[:2]) + np.prod(b[2:] - b[:2]) - common)


def survivors(boxes, scores, threshold, kinds=None):
    kept = []
    for i in np.argsort(-scores, kind="stable"):
        rivals = (j for j in kept if kinds is None or kinds[i] == kinds[j])
        kept += [i] * all(overlap(boxes[i], boxes[j]) < threshold for j in rivals)
    return kept


def filled(rows, count, dtype="float32"):
    rows = np.array(rows, dtype)
    return np.concatenate([rows, np.full((count - len(rows), *rows.shape[1:]), -1, dtype)])


_corners = _rng.random((2, 12, 2), np.float32) / 2
_corners = np.concatenate([_corners, _corners + 0.5], 2)
_data = np.concatenate([integers(0, 2, 2, 12, 1), _rng.random((2, 12, 1)), _corners], 2).astype(
    "float32"
)
_valid = [np.flatnonzero(x[:, 1] > 0.4) for x in _data]
_due = [
    np.int32(list(map(len, _valid))),
    [filled(x[i], 12) for x, i in zip(_data, _valid, strict=True)],
]
case("vision.get_valid_counts", [_data], [*_due, [filled(x, 12, "int32") for x in _valid]], 0.4)
_given = [_data, np.int32([12, 9]), np.int32([np.arange(12) + 100] * 2)]
_kept = [
    survivors(x[:n, 2:], x[:n, 1], 0.4, x[:, 0]) for x, n in zip(_data, _given[1], strict=True)
]
_due = [[filled(np.add(x[:3], 100), 12, "int32") for x in _kept], np.int32([[3], [3]])]
case("vision.non_max_suppression", _given, _due, np.int32(3), 0.4)
_due = np.stack([filled(x[i], 12) for x, i in zip(_data, _kept, strict=True)])
case(
    "vision.non_max_suppression",
    _given,
    _due,
    -1,
    0.4,
    return_indices=False,
    invalid_to_bottom=True,
)
_ranked = [np.argsort(-x[:n, 1]) for x, n in zip(_data, _given[1], strict=True)]
_due = [
    filled(np.where(np.isin(r, k)[:, None], x[r], -1), 12)
    for x, r, k in zip(_data, _ranked, _kept, strict=True)
]
case("vision.non_max_suppression", _given, np.stack(_due), -1, 0.4, return_indices=False)
_scores = _rng.random((2, 3, 12), np.float32)
_rows = [
    (i, c, j)
    for i, c in np.ndindex(2, 3)
    for j in [j for j in survivors(_corners[i], _scores[i, c], 0.3) if _scores[i, c, j] > 0.5][:2]
]
_due = [filled(_rows, 72, "int64"), np.int64([len(_rows)])]
case("vision.all_class_non_max_suppression", [_corners, _scores], _due, 2, 0.3, 0.5)
_halves = np.array([[0.5, 0.5], [0.2, 0.2], [1, 0.25]]) / 2 * [2 / 4, 1]
_centres = [((x + 0.5) / 4, (y + 0.5) / 2) for y, x in np.ndindex(2, 4)]
_due = np.float32([[np.r_[c - h, c + h] for c in _centres for h in _halves]]).clip(0, 1)
case("vision.multibox_prior", [IMAGE[:, :, :2, :4]], _due, (0.5, 0.2), (1, 4), clip=True)
_deltas = random(2, 12, 4)
_middle = (_corners[0, :, :2] + 0.25) + _deltas[..., :2] * 0.1 * 0.5
_half, _best = np.exp(_deltas[..., 2:] * 0.2) * 0.25, _scores[:, 1:]
_decoded = np.concatenate(
    [_best.argmax(1)[..., None], _best.max(1)[..., None], _middle - _half, _middle + _half], 2
)
_due = [[filled(x[x[:, 1] >= 0.6], 12) for x in _decoded], (_best.max(1) >= 0.6).sum(1, "int32")]
case(
    "vision.multibox_transform_loc",
    [_scores, _deltas.reshape(2, 48), _corners[:1]],
    _due,
    False,
    0.6,
)
_rois = np.float32([[1, 2, 0, 5, 3], [0, 0, 2, 3, 5]])
_crops = np.stack([IMAGE[1, :, :4, 2:6], IMAGE[0, :, 2:, :4]]).reshape(2, 4, 2, 2, 2, 2)
case("vision.roi_pool", [IMAGE, _rois], _crops.max((3, 5)), (2, 2), 1.0)
_edges = _rois + np.float32([0, -0.5, -0.5, 0.5, 0.5])
case("vision.roi_align", [IMAGE, _edges], _crops.mean((3, 5)), (2, 2), 1.0)
case("vision.roi_align", [IMAGE, _edges], _crops.max((3, 5)), (2, 2), 1.0, 2, mode="max")
_chances, _deltas = _rng.random((1, 2, 3, 4), np.float32), random(1, 4, 3, 4) / 4
_middle = np.stack(np.meshgrid(np.arange(4), np.arange(3))) * 8 + 3.5 + _deltas[0, :2] * 16
_half = (np.exp(_deltas[0, 2:]) * 16 - 1) / 2
_regions = np.r_[_middle - _half, _middle + _half].reshape(4, 12).T.clip(0, [31, 23, 31, 23])
_kept = survivors(_regions + np.array([0, 0, 1, 1]), _chances[0, 1].ravel(), 0.2)
_due = np.float32(np.c_[[0] * 10, _regions[np.resize(_kept, 10)]])
case(
    "vision.proposal",
    [_chances, _deltas, np.float32([[24, 32, 1]])],
    _due,
    [2],
    [1],
    8,
    0.2,
    0,
    10,
    1,
    False,
)
_b, _k, _j, _i = np.indices(IMAGE.shape)
_due = IMAGE.reshape(2, 1, 12, 16)[_b, 0, _j * 2 + _k // 2, _i * 2 + _k % 2]
case("vision.yolo_reorg", [IMAGE], _due.reshape(2, 16, 3, 4), 2)
