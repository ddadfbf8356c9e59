"""This module maps ONNX Runtime's execution providers to devices."""

from __future__ import annotations

import re
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

from tvmsched.errors import FallbackWarning
from tvmsched.model.specialiser import depth_of_user
from tvmsched.ort.errors import InvalidArgument, Unimplemented
from tvmsched.runtime import devices
from tvmsched.runtime.devices.base import Device

Providers = dict[str, dict[str, str]]
"""This has each provider's options, in the order of priority."""

CPU, CUDA, OPENCL = "CPUExecutionProvider", "CUDAExecutionProvider", "OpenCLExecutionProvider"
_KINDS = {"TensorrtExecutionProvider": "cuda", CUDA: "cuda", OPENCL: "opencl", CPU: "cpu"}
_PRECISIONS = {"use_tf32": "tf32", "trt_bf16_enable": "bfloat16", "trt_fp16_enable": "float16"}
_OFF = ("0", "false")
# These are about the providers' own arenas, streams, searches, layouts and caches.
_WITHOUT_EFFECT = re.compile(
    r"""arena_extend_strategy | use_arena | cudnn_\w+ | do_copy_in_default_stream | prefer_nhwc
    | (has_)?user_compute_stream | use_ep_level_unified_stream | enable_cuda_graph | sdpa_kernel
    | gpu_external_\w+ | tunable_op_\w+ | enable_skip_layer_norm_strict_mode | fuse_conv_bias
    | trt_(\w+_cache_\w+ | profile_\w+ | max_\w+ | min_subgraph_size | builder_optimization_level
        | cuda_graph_enable | context_memory_sharing_enable)""",
    re.VERBOSE,
)
# ONNX Runtime's default for gpu_mem_limit is the largest size_t.
_NO_LIMIT = 1 << 62


def get_all_providers() -> list[str]:
    return list(_KINDS)


def get_available_providers() -> list[str]:
    """List the providers that have a GPU, and then the CPU's.

    OpenCL on a CPU is left out, since many clients ask for all of these, and it is slow.
    """
    gpus = {x.kind for x in devices.devices()[1:] if x._processor_id}
    return [*(name for name in (CUDA, OPENCL) if _KINDS[name] in gpus), CPU]


def get_device() -> str:
    return "GPU" if devices.device("cuda").exist else "CPU"


def _paired(providers: Any, options: Any) -> list[Any]:
    if isinstance(providers, str):
        providers = [providers]
    if not isinstance(providers, Sequence):
        raise InvalidArgument(f"providers= is a list, such as [{CUDA!r}, {CPU!r}]")
    if options is None:
        return [(x, {}) if isinstance(x, str) else x for x in providers]
    if not isinstance(options, Sequence) or len(options) != len(providers):
        raise InvalidArgument("provider_options= is a list, with a dict for each of providers=")
    return list(zip(providers, options, strict=True))


def _device(name: str, options: Mapping[str, str]) -> Device:
    return devices.device(f"{_KINDS[name]}:{options.get('device_id', 0)}")


def usable(providers: Any, provider_options: Any) -> Providers:
    """Return those of the providers whose devices are present, and the CPU's. Warn of the rest."""
    found: Providers = {}
    for pair in [] if providers is None else _paired(providers, provider_options):
        match pair:
            case (str(name), Mapping() as given):
                options = {str(key): str(value) for key, value in given.items()}
            case _:
                raise InvalidArgument(f"a provider is a name, or a name and a dict, not {pair!r}")
        why = "tvmsched has no such provider"
        if name in _KINDS:
            why = "" if name == CPU else _device(name, options).why_absent or ""
        if why:
            message = f"{name} is not available, and is passed over: {why}"
            warnings.warn(message, FallbackWarning, stacklevel=depth_of_user())
        else:
            found.setdefault(name, options if name == CPU else {"device_id": "0"} | options)
    return found | {CPU: found.get(CPU, {})}


def placing(providers: Providers) -> dict[str, Any]:
    """Return `compile`'s arguments. As in ONNX Runtime, the first provider takes all it can."""
    name, options = next(iter(providers.items()))
    found: dict[str, Any] = dict.fromkeys(("devices", "pin", "memory"))
    if name == CPU:  # ONNX Runtime reads none of its options either
        return found
    found["devices"] = device = str(_device(name, options))
    for key, value in options.items():
        is_on = value.lower() not in _OFF
        if key in _PRECISIONS:
            found |= {"precision": _PRECISIONS[key]} if is_on else {}
        elif key == "gpu_mem_limit":
            is_unlimited = value.isdecimal() and int(value) >= _NO_LIMIT
            found |= {} if is_unlimited else {"memory": {device: value}}
        elif is_on and key != "device_id" and not _WITHOUT_EFFECT.fullmatch(key):
            raise Unimplemented(
                f"tvmsched can't honour {key}={value} of {name}, which may change the answer: "
                "leave it out"
            )
    return found
