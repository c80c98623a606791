"""`ferrule.h` and `artifact.h` through ctypes, with a file system in memory."""

import ctypes
import errno
from ctypes import CFUNCTYPE, POINTER, c_char, c_char_p, c_int, c_int32, c_int64, c_size_t, c_uint64, c_void_p
from pathlib import Path

import numpy as np

import ferrule

OK, ARGUMENT, MODEL, OPTION, INPUT, DEVICE, ARTIFACT = range(7)
DTYPES = {4: np.int64, 11: np.float32}


class Error(ctypes.Structure):
    _fields_ = (("code", c_int), ("message", c_char * 2044))


class Tensor(ctypes.Structure):
    _fields_ = (
        ("dtype", c_int),
        ("on_gpu", c_int32),
        ("rank", c_size_t),
        ("shape", POINTER(c_int64)),
        ("data", c_void_p),
    )


Allocator = CFUNCTYPE(c_void_p, c_void_p, c_size_t, POINTER(Tensor), c_size_t)


class Run(ctypes.Structure):
    _fields_ = (
        ("size", c_size_t),
        ("inputs", POINTER(Tensor)),
        ("count", c_size_t),
        ("allocate", Allocator),
        ("user", c_void_p),
        ("stream", c_void_p),
    )


CALLBACKS = {
    "open": CFUNCTYPE(c_int, c_void_p, c_char_p, c_int, POINTER(c_void_p)),
    "size": CFUNCTYPE(c_int, c_void_p, c_void_p, POINTER(c_uint64)),
    "read": CFUNCTYPE(c_int, c_void_p, c_void_p, c_uint64, c_void_p, c_size_t),
    "map": c_void_p,
    "write": CFUNCTYPE(c_int, c_void_p, c_void_p, c_void_p, c_size_t),
    "commit": CFUNCTYPE(c_int, c_void_p, c_void_p),
    "close": CFUNCTYPE(None, c_void_p, c_void_p),
}


class FileSystem(ctypes.Structure):
    _fields_ = (("struct_size", c_size_t), ("user", c_void_p), *CALLBACKS.items())


class InitOptions(ctypes.Structure):
    _fields_ = (
        ("size", c_size_t),
        ("folder", c_char_p),
        ("file_system", POINTER(FileSystem)),
        ("threads", c_int32),
        ("gpu", c_int32),
    )


class MemoryFiles:
    def __init__(self):
        self.files, self.opened, self.room = {}, {}, 2**40
        callbacks = {name: kind(getattr(self, name)) for name, kind in CALLBACKS.items() if name != "map"}
        self.table = ctypes.pointer(FileSystem(ctypes.sizeof(FileSystem), **callbacks))
        self.options = ctypes.pointer(InitOptions(ctypes.sizeof(InitOptions), file_system=self.table))

    def open(self, _, name, for_writing, handle):
        if not for_writing and name not in self.files:
            return errno.ENOENT
        handle[0] = max(self.opened, default=0) + 1
        self.opened[handle[0]] = name, bytearray() if for_writing else self.files[name]
        return 0

    def size(self, _, handle, size):
        size[0] = len(self.opened[handle][1])
        return 0

    def read(self, _, handle, offset, to, count):
        ctypes.memmove(to, bytes(self.opened[handle][1][offset : offset + count]), count)
        return 0

    def write(self, _, handle, source, count):
        self.opened[handle][1].extend(ctypes.string_at(source, count))
        return errno.ENOSPC if len(self.opened[handle][1]) > self.room else 0

    def commit(self, _, handle):
        name, self.files[name] = self.opened[handle]
        return 0

    def close(self, _, handle):
        del self.opened[handle]


def library():
    """The one that the Python package has loaded."""
    assert ferrule.compile
    paths = (line.split(maxsplit=5)[-1] for line in Path("/proc/self/maps").read_text().splitlines())
    return ctypes.CDLL(next(path for path in paths if "libferrule.so" in path))


class CallFailedError(Exception):
    pass


def call(function, *arguments, after=()):
    error = Error()
    if code := function(*arguments, ctypes.byref(error), *after):
        assert code == error.code
        raise CallFailedError(code, error.message.decode())


def compile_with_fs(model, path, options=None, files=None):
    arguments = model, c_size_t(len(model)), bytes(path), options and options.encode()
    call(library().ferrule_compile_with_fs, *arguments, after=[files and files.table])


def run(function, handle, *arrays):
    codes = {np.dtype(dtype): code for code, dtype in DTYPES.items()}
    inputs = [Tensor(codes[x.dtype], 0, x.ndim, (c_int64 * x.ndim)(*x.shape), x.ctypes.data) for x in arrays]
    outputs = {}

    def allocate(_, position, tensor, size):
        assert position not in outputs
        outputs[position] = np.empty(tensor[0].shape[: tensor[0].rank], DTYPES[tensor[0].dtype])
        assert outputs[position].nbytes == size
        return outputs[position].ctypes.data

    call(
        function,
        handle,
        ctypes.byref(Run(ctypes.sizeof(Run), (Tensor * len(inputs))(*inputs), len(inputs), Allocator(allocate))),
    )
    return [outputs[position] for position in range(len(outputs))]


class Native:
    """A NATIVE artifact, run by its own runtime."""

    def __init__(self, path, options=None):
        self.library, self.handle = ctypes.CDLL(str(path)), c_void_p()
        self.library.inference_get_metadata_json.restype = c_char_p
        call(self.library.inference_init, options, ctypes.byref(self.handle))

    def __call__(self, *arrays):
        return run(self.library.inference_compute, self.handle, *arrays)

    def __del__(self):
        self.library.inference_cleanup(self.handle)


class Loaded:
    """A model of the library's C interface."""

    def __init__(self, function, *arguments):
        self.library, self.handle = library(), c_void_p()
        call(getattr(self.library, function), *arguments, ctypes.byref(self.handle))

    def __call__(self, *arrays):
        return run(self.library.ferrule_run, self.handle, *arrays)

    def __del__(self):
        self.library.ferrule_free(self.handle)
