"""Compiles machine-learning models to native code for the CPU and the GPU, and runs them."""

from ferrule import ops
from ferrule._compiler import _inspect as _inspect
from ferrule._compiler import _interpret as _interpret
from ferrule._compiler import cache_stats, clear_cache, compile, verify
from ferrule._custom_ops import register_op, unregister_op
from ferrule._dlpack import CudaArray
from ferrule._errors import DeviceError, Error, InputError, ModelError, OptionError
from ferrule._model import Model, Session
from ferrule._native import Dim, Graph, Value
from ferrule._options import CompileOptions
from ferrule._records import CacheStats, KernelInfo, KernelProfile, Manifest, Report, TensorInfo, Verification

__all__ = [
    "CacheStats",
    "CompileOptions",
    "CudaArray",
    "DeviceError",
    "Dim",
    "Error",
    "Graph",
    "InputError",
    "KernelInfo",
    "KernelProfile",
    "Manifest",
    "Model",
    "ModelError",
    "OptionError",
    "Report",
    "Session",
    "TensorInfo",
    "Value",
    "Verification",
    "cache_stats",
    "clear_cache",
    "compile",
    "ops",
    "register_op",
    "unregister_op",
    "verify",
]
