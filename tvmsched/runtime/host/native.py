"""Object code is linked into the process and called through the C interface of TVM's FFI.

The FFI's Python package would do the same, but it imports PyTorch wherever that is installed,
which takes longer than everything else in loading a model.
"""

from __future__ import annotations

import array
import ctypes
import functools
import importlib.util
import struct
import weakref
from collections.abc import Sequence
from ctypes import byref, c_char_p, c_int32, c_int64, c_size_t, c_void_p
from pathlib import Path

from tvmsched.errors import DeviceError

# TVMFFITypeIndex
_NONE, INT, BOOL, FLOAT, TENSOR = 0, 1, 2, 3, 7
RAW_STRING, _BYTE_ARRAY, _FIRST_OBJECT = 8, 9, 64
_OBJECT_HEADER_BYTES = 24


class _Any(ctypes.Structure):
    _fields_ = (("type", c_int32), ("padding", c_int32), ("value", c_int64))


class _ByteArray(ctypes.Structure):
    _fields_ = (("data", c_char_p), ("size", c_size_t))


@functools.cache
def _open(package: str, mode: int, suffix: str = "") -> ctypes.CDLL:
    spec = importlib.util.find_spec(package)
    for folder in (spec and spec.submodule_search_locations) or ():
        for path in Path(folder, "lib").glob(f"lib{package}{suffix}.*"):
            return ctypes.CDLL(str(path), mode)
    name = "apache-" + package.replace("_", "-")
    raise DeviceError(f"the library of {name} is missing: reinstall it with pip")


@functools.cache
def _library() -> ctypes.CDLL:
    library = _open("tvm_ffi", ctypes.RTLD_GLOBAL)
    _open("tvm_ffi_orcjit", ctypes.RTLD_LOCAL)  # registers its functions
    library.TVMFFIFunctionCall.argtypes = (
        c_void_p,
        ctypes.POINTER(_Any),
        c_int32,
        ctypes.POINTER(_Any),
    )
    library.TVMFFIObjectDecRef.argtypes = (c_void_p,)
    library.TVMFFIEnvSetStream.argtypes = (c_int32, c_int32, c_void_p, c_void_p)
    # With these, native code can run Python's signal handlers.
    for name in ("PyErr_CheckSignals", "PyGILState_Ensure", "PyGILState_Release"):
        library.TVMFFIEnvRegisterCAPI(name.encode(), ctypes.pythonapi[name])
    return library


class NativeError(DeviceError):
    """Native code reported a failure."""


class Object:
    """This refers to one of TVM's objects. Calling a function releases the GIL."""

    def __init__(self, type_index: int, handle: int, owner: object = None) -> None:
        self.type_index, self.handle, self._owner = type_index, handle, owner
        # Not at exit, when worker threads may still be in the code.
        weakref.finalize(self, _library().TVMFFIObjectDecRef, handle).atexit = False

    def __call__(self, *args: Object | str | bytes | int | None) -> Object | None:
        borrowed: list[object] = []
        packed = (_Any * len(args))(*(_Any(*_pack(arg, borrowed)) for arg in args))
        result = _Any()
        if _library().TVMFFIFunctionCall(self.handle, packed, len(args), byref(result)):
            raise last_error()
        return Object(result.type, result.value, args) if result.type >= _FIRST_OBJECT else None


class IntegerCall:
    """This calls a function on 64-bit words, at a fraction of the usual cost, for one thread."""

    def __init__(self, function: Object, count: int) -> None:
        self._function = function
        self._packed = (_Any * (count + 1))(*[_Any(INT)] * count)
        self._values = memoryview(self._packed).cast("B").cast("q")[1 : 2 * count : 2]
        # This copy of the function checks no types.
        call, result = _library()["TVMFFIFunctionCall"], byref(self._packed[count])
        self.again = functools.partial(call, c_void_p(function.handle), self._packed, count, result)
        """This calls the function on the same words, and returns whether that failed."""

    def set(self, *values: int) -> None:
        self._values[:] = memoryview(array.array("q", values))

    def put(self, position: int, type_index: int, word: int) -> None:
        self._packed[position] = _Any(type_index, 0, word)

    def __call__(self, *values: int) -> None:
        self.set(*values)
        if self.fails():
            raise last_error()

    def fails(self) -> bool:
        """Call `again`, and raise what any signal handler raised during the call."""
        try:
            return self.again()
        except SystemError as error:  # this is how ctypes reports an exception that was left set
            raised = error.__cause__ or error
        raise raised


def type_index(dtype: str) -> int:
    return {"f": FLOAT, "b": BOOL}.get(dtype[0], INT)


def word(value: float) -> int:
    """Return a number as one signed word, and a float as the bits of a double."""
    if isinstance(value, float):
        return struct.unpack("q", struct.pack("d", value))[0]
    return int(value) - (value >= 1 << 63) * (1 << 64)


def _pack(arg: Object | str | bytes | int | None, borrowed: list[object]) -> tuple[int, int, int]:
    if isinstance(arg, int):
        return BOOL if isinstance(arg, bool) else INT, 0, arg
    if isinstance(arg, Object):
        return arg.type_index, 0, arg.handle
    if arg is None:
        return _NONE, 0, 0
    if isinstance(arg, str):
        borrowed.append(text := ctypes.create_string_buffer(arg.encode()))
        return RAW_STRING, 0, ctypes.addressof(text)
    borrowed.append(view := _ByteArray(arg, len(arg)))
    return _BYTE_ARRAY, 0, ctypes.addressof(view)


def last_error() -> NativeError:
    """Take the error that native code left on this thread."""
    handle = c_void_p()
    _library().TVMFFIErrorMoveFromRaised(byref(handle))
    if not handle.value:
        return NativeError("a kernel failed")
    _kind, message = (_ByteArray * 2).from_address(handle.value + _OBJECT_HEADER_BYTES)
    text = message.data[: message.size].decode(errors="replace")
    _library().TVMFFIObjectDecRef(handle)
    return NativeError(text.strip().partition("\n")[0])


def set_stream(device_type: int, number: int, stream: int | None) -> None:
    """Set the stream that the FFI keeps for this thread and a device."""
    _library().TVMFFIEnvSetStream(device_type, number, stream, None)


def call(name: str, *args: Object | str | bytes | int | None) -> Object:
    """Call one of TVM's global functions, which returns an object."""
    handle = c_void_p()
    _library().TVMFFIFunctionGetGlobal(byref(_ByteArray(name.encode(), len(name))), byref(handle))
    result = Object(_FIRST_OBJECT, handle.value)(*args) if handle.value else None
    if result is None:
        raise NativeError(f"TVM's {name} gave nothing: reinstall tvmsched to get its versions")
    return result


class Library:
    """A library is some object files, linked. Each function keeps its library alive."""

    def __init__(self, objects: Sequence[bytes]) -> None:
        session = call("tvm_ffi_orcjit.GlobalDefaultSession")
        code = call("ffi.Array", *objects)
        self._module = call("tvm_ffi_orcjit.SessionLoadModule", session, code, "", None, None)

    def function(self, name: str) -> Object:
        return call("ffi.ModuleGetFunction", self._module, name, False)


def operators(objects: tuple[bytes, ...]) -> Library:
    """Link the code of operators from `ts.build`, which calls into TVM's runtime library."""
    _library()
    _open("tvm", ctypes.RTLD_GLOBAL, "_runtime")
    # A system library registers pointers to its code with TVM, so it must never be unloaded.
    is_system = any(b"TVMFFIEnvModRegisterSystemLibSymbol" in each for each in objects)
    return (_linked_for_ever if is_system else Library)(objects)


_linked_for_ever = functools.cache(Library)
