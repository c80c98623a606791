"""Compiles machine-learning models to native code for the CPU and the GPU, and runs them."""

from ferrule import _pickling as _pickling
from ferrule import llm, nn, ops, optim, ort
from ferrule._compiler import _inspect as _inspect
from ferrule._compiler import _interpret as _interpret
from ferrule._compiler import cache_stats, clear_cache, compile, devices, load, verify
from ferrule._custom_ops import register_op, unregister_op
from ferrule._dlpack import CudaArray
from ferrule._errors import ArtifactError, DeviceError, Error, InputError, ModelError, OptionError, TrainingError
from ferrule._inference_session import InferenceSession, SessionOptions
from ferrule._model import Model, Session
from ferrule._native import Dim, Graph, Job, Value
from ferrule._options import CompileOptions
from ferrule._quantize.quantize import quantize
from ferrule._quantize.result import Quantization
from ferrule._records import (
    Binding,
    BlockChoice,
    BlockInfo,
    CacheStats,
    Component,
    DeviceInfo,
    DispatchInfo,
    Finding,
    FusionReport,
    HirReflection,
    KernelInfo,
    KernelProfile,
    LaunchInfo,
    LirReflection,
    Manifest,
    ManifestDifference,
    MirReflection,
    MissedFusion,
    Report,
    TensorInfo,
    Verification,
)
from ferrule._reflection import manifest_difference, probe_specialization, reflect, reflect_component, run_passes
from ferrule._sentences.models import Embedder, Reranker
from ferrule._training.trainer import Trainer
from ferrule._transforms import grad, jvp, vmap

__version__ = "0.2.0"

__all__ = [
    "ArtifactError",
    "Binding",
    "BlockChoice",
    "BlockInfo",
    "CacheStats",
    "CompileOptions",
    "Component",
    "CudaArray",
    "DeviceError",
    "DeviceInfo",
    "Dim",
    "DispatchInfo",
    "Embedder",
    "Error",
    "Finding",
    "FusionReport",
    "Graph",
    "HirReflection",
    "InferenceSession",
    "InputError",
    "Job",
    "KernelInfo",
    "KernelProfile",
    "LaunchInfo",
    "LirReflection",
    "Manifest",
    "ManifestDifference",
    "MirReflection",
    "MissedFusion",
    "Model",
    "ModelError",
    "OptionError",
    "Quantization",
    "Report",
    "Reranker",
    "Session",
    "SessionOptions",
    "TensorInfo",
    "Trainer",
    "TrainingError",
    "Value",
    "Verification",
    "cache_stats",
    "clear_cache",
    "compile",
    "devices",
    "grad",
    "jvp",
    "llm",
    "load",
    "manifest_difference",
    "nn",
    "ops",
    "optim",
    "ort",
    "probe_specialization",
    "quantize",
    "reflect",
    "reflect_component",
    "register_op",
    "run_passes",
    "unregister_op",
    "verify",
    "vmap",
]
