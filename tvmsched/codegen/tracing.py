"""A CUDA operator's launches are found by running its host code with nothing behind its calls.

Host code may loop and branch on sizes, so the launches can't in general be read off it. It reaches
TVM's runtime only through a few pointers, which the object made here points at Python instead.
"""

from __future__ import annotations

import ctypes
import threading
from collections.abc import Callable, Sequence
from ctypes import c_char_p, c_int, c_int64, c_void_p
from dataclasses import replace
from typing import Any

import numpy as np

from schedules import hardware
from tvmsched.codegen import llvm
from tvmsched.errors import DeviceError
from tvmsched.runtime.devices import dlpack
from tvmsched.runtime.formats.library import Code, Entry
from tvmsched.runtime.host import native

_REDIRECT = "tvmsched.redirect"
# Each array and temporary is given an address that tells its number.
_SHIFT = 44
_thread = threading.local()
_names: dict[bytes, int] = {}


def _look_up(_: int, name: bytes, handle: Any) -> int:
    handle[0] = _names.setdefault(name, len(_names) + 1)
    return 0


def _call(handle: int, packed: Any, count: int, _: int) -> int:
    _thread.calls.append((handle, packed[1 : 2 * count : 2]))
    return 0


def _allocate(kind: int, index: int, size: int, code: int, bits: int) -> int:
    _thread.sizes.append(size)
    return len(_thread.sizes) << _SHIFT


_words = ctypes.POINTER(c_int64)
_STAND_INS = {
    "TVMFFIEnvModLookupFromImports": ctypes.CFUNCTYPE(c_int, c_void_p, c_char_p, _words)(_look_up),
    "TVMFFIFunctionCall": ctypes.CFUNCTYPE(c_int, c_void_p, _words, c_int, c_void_p)(_call),
    "TVMBackendAllocWorkspace": ctypes.CFUNCTYPE(c_void_p, c_int, c_int, c_int64, c_int, c_int)(
        _allocate
    ),
    "TVMBackendFreeWorkspace": ctypes.CFUNCTYPE(c_int, c_int, c_int, c_void_p)(lambda *_: 0),
}


def _redirection() -> bytes:
    """Return an object whose function sets the pointers. TIR can't name them, so LLVM does.

    A system library calls by name instead, so the object also has a function of each name.
    """
    text = stores = ""
    for number, (name, stand_in) in enumerate(_STAND_INS.items()):
        words = ", ".join(f"i64 %a{i}" for i in range(len(stand_in.argtypes)))
        text += f"""
            @__{name} = weak global ptr null
            define i64 @{name}({words}) {{
              %f = load ptr, ptr @__{name}
              %result = call i64 %f({words})
              ret i64 %result
            }}
        """
        stores += f"""
            %at{number} = getelementptr ptr, ptr %given, i64 {2 * number + 1}
            %value{number} = load ptr, ptr %at{number}
            store ptr %value{number}, ptr @__{name}
        """
    head = f"define i32 @__tvm_ffi_{_REDIRECT}(ptr %self, ptr %given, i32 %count, ptr %result)"
    return llvm.assembled(f"{text}{head} {{{stores}ret i32 0 }}", hardware.host_cpu().isa)


def tracer(code: Code, entry: Entry) -> Callable[[Sequence[Any]], tuple[Entry, dict[str, Any]]]:
    """Return a function from a call's arguments to its launches, and the variables in those.

    Calls that launch the same kernels on the same arrays give equal entries.
    """
    library = native.operators((*code.objects, _redirection()))
    library.function(_REDIRECT)(*(ctypes.cast(x, c_void_p).value for x in _STAND_INS.values()))
    function = library.function(entry.name)

    def trace(values: Sequence[Any]) -> tuple[Entry, dict[str, Any]]:
        call, tensors = native.IntegerCall(function, len(values)), []
        for position, (parameter, value) in enumerate(zip(entry.parameters, values, strict=True)):
            if parameter.variable is None:
                tensors.append(tensor := dlpack.describe(value.dtype, value.shape))
                tensor.data, tensor.device = (position + 1) << _SHIFT, (2, 0)
                call.put(position, native.TENSOR, ctypes.addressof(tensor))
            else:
                call.put(position, native.type_index(parameter.dtype), native.word(value))
        _thread.calls, _thread.sizes = [], [0] * len(values)
        if call.again():
            raise DeviceError(f"{entry.name} failed: {native.last_error()}")
        return _described(code, entry, _thread.calls, _thread.sizes[len(values) :])

    return trace


def _described(
    code: Code, entry: Entry, calls: Sequence[tuple[int, list[int]]], sizes: Sequence[int]
) -> tuple[Entry, dict[str, Any]]:
    variables: dict[str, Any] = {}

    def variable(word: int, dtype: str = "int64") -> str:
        number = np.int64(word).view(np.float64) if dtype.startswith("float") else word
        variables[name := f"traced {len(variables)}"] = number
        return name

    names, launches = {number: name.decode() for name, number in list(_names.items())}, []
    for name, words in ((names[handle], words) for handle, words in calls):
        if name == "__tvm_set_device":
            continue
        types, axes = (code.kernels.get(name, {}).get(key, ["?"]) for key in ("types", "axes"))
        extents = dict(zip(axes, words[len(types) :], strict=False))
        pairs = list(zip(words, types, strict=False))
        is_plain = all(axis.startswith(("blockIdx.", "threadIdx.")) for axis in axes)
        if not is_plain or any(x % (1 << _SHIFT) for x, dtype in pairs if dtype == "handle"):
            raise DeviceError(f"{entry.name} calls {name}, which is no plain launch of a kernel")
        arguments = [
            ((x >> _SHIFT) - 1, None) if t == "handle" else (variable(x, t), t) for x, t in pairs
        ]
        launches.append({"kernel": name, "arguments": arguments})
        for key, tag in (("blocks", "blockIdx"), ("threads", "threadIdx")):
            launches[-1][key] = [variable(extents.get(f"{tag}.{axis}", 1)) for axis in "xyz"]
    return replace(entry, temporaries=list(map(variable, sizes)), launches=launches), variables
