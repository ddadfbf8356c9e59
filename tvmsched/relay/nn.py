"""These functions build the layers of neural networks."""

from tvmsched.frontends.relay import operators as _operators

__all__ = [
    "adaptive_avg_pool2d", "avg_pool1d", "avg_pool2d", "avg_pool3d", "batch_flatten",
    "batch_matmul", "batch_norm", "bias_add", "conv1d", "conv2d", "conv2d_transpose", "conv3d",
    "dense", "dropout", "gelu", "global_avg_pool2d", "global_max_pool2d", "layer_norm",
    "leaky_relu", "log_softmax", "matmul", "max_pool1d", "max_pool2d", "max_pool3d", "pad", "prelu",
    "relu", "softmax", "upsampling",
]  # fmt: skip
(
    adaptive_avg_pool2d, avg_pool1d, avg_pool2d, avg_pool3d, batch_flatten, batch_matmul,
    batch_norm, bias_add, conv1d, conv2d, conv2d_transpose, conv3d, dense, dropout, gelu,
    global_avg_pool2d, global_max_pool2d, layer_norm, leaky_relu, log_softmax, matmul, max_pool1d,
    max_pool2d, max_pool3d, pad, prelu, relu, softmax, upsampling,
) = (_operators.function_for(f"nn.{name}") for name in __all__)  # fmt: skip
