"""Calls an exported library through ctypes, as its header declares it."""

import ctypes
from ctypes import POINTER, byref, c_char, c_char_p, c_int, c_int64, c_size_t, c_void_p

import numpy as np

_SHAPE = [("rank", c_int), ("shape", c_int64 * 8)]
BAD_ARGUMENT, OUT_OF_BOUNDS, BAD_VALUE = 1, 2, 3


class Tensor(ctypes.Structure):
    _fields_ = (("data", c_void_p), ("bytes", c_size_t), ("dtype", c_char_p), *_SHAPE)


class Spec(ctypes.Structure):
    _fields_ = (("name", c_char_p), ("dtype", c_char_p), *_SHAPE)


class Signature(ctypes.Structure):
    _fields_ = tuple(
        field
        for name in ("input", "output", "state")
        for field in ((f"{name}_count", c_int), (f"{name}s", POINTER(Spec)))
    )


class _Error(ctypes.Structure):
    _fields_ = (("code", c_int), ("message", c_char * 508))


class LibraryError(Exception):
    """Its text is the code and the message."""


def tensors(*arrays):
    made = (Tensor(x.ctypes.data, x.nbytes, x.dtype.name.encode(), x.ndim, x.shape) for x in arrays)
    return (Tensor * len(arrays))(*made)


def _like(tensor):
    return np.empty(tensor.shape[: tensor.rank], tensor.dtype.decode())


class Exported:
    """A session of a library."""

    def __init__(self, path, threads=0, name=None):
        self.library, self.name, self.session = ctypes.CDLL(path), name or path.stem, c_void_p()
        (describe := self.function("signature")).restype = POINTER(Signature)
        self.signature = describe().contents
        self._checked("open_session", byref(self.session), threads)

    def function(self, name):
        return self.library[f"{self.name}_{name}"]

    def _checked(self, name, *args):
        if code := self.function(name)(*args, byref(error := _Error())):
            assert code == error.code
            raise LibraryError(f"{code}: {error.message.decode()}")

    def ask(self, name, *args):
        self._checked(name, self.session, *args)

    def __call__(self, *arrays):
        arrays = [np.asarray(x, order="C") for x in arrays]
        outputs = (Tensor * self.signature.output_count)()
        self.ask("output_shapes", inputs := tensors(*arrays), outputs)
        results = list(map(_like, outputs))
        assert [x.nbytes for x in results] == [x.bytes for x in outputs]
        self.ask("run", inputs, tensors(*results))
        return results

    def state(self, index):
        self.ask("get_state", index, byref(about := Tensor()))
        self.ask("get_state", index, tensors(value := _like(about)))
        return value

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.function("close_session")(self.session)
