"""Exchanges arrays with other frameworks through DLPack, keeping the work on CUDA streams in order."""

from __future__ import annotations

import sys
from typing import Any

import numpy as np

from ferrule._errors import InputError
from ferrule._native import DeviceTensor, order_streams

CUDA_DEVICE_TYPES = (2, 13)  # Device memory and managed memory.
DEFAULT_STREAM = 1  # CUDA also calls it 0, which DLPack forbids.
NO_SYNCHRONISATION = -1


class CudaArray:
    """An output on a CUDA device. `torch.from_dlpack` and its like take it without a copy, and their stream waits."""

    def __init__(self, tensor: DeviceTensor, stream: int | None) -> None:
        self._tensor = tensor
        self._stream = stream or DEFAULT_STREAM

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self._tensor.shape())

    @property
    def dtype(self) -> np.dtype[Any]:
        return self._tensor.dtype()

    def __dlpack_device__(self) -> tuple[int, int]:
        return CUDA_DEVICE_TYPES[0], self._tensor.gpu()

    def __dlpack__(self, *, stream: int | None = None, **settings: Any) -> Any:
        consumer = stream or DEFAULT_STREAM
        if consumer not in (self._stream, NO_SYNCHRONISATION):
            order_streams(self._tensor.gpu(), self._stream, consumer)
        return self._tensor.exporter().__dlpack__(**settings)

    def __repr__(self) -> str:
        return f"CudaArray(shape={self.shape}, dtype={self.dtype}, device='cuda:{self.__dlpack_device__()[1]}')"


def export(name: str, array: Any, stream: int | None) -> tuple[object, int | None]:
    """A capsule of the input `name`, and the stream that it is ready on.

    That stream is `stream`. Where it is None and the array is on the GPU, it is the array's own.
    """
    torch = sys.modules.get("torch")
    if torch and isinstance(array, torch.Tensor):
        return _export_tensor(torch, name, array, stream)
    if not hasattr(array, "__dlpack__"):
        raise InputError(f"input '{name}' must be a NumPy array or have __dlpack__, but is a {type(array).__name__}")
    try:
        device_type, device = array.__dlpack_device__()
        if device_type not in CUDA_DEVICE_TYPES:
            return array.__dlpack__(), stream
        own = _current_stream(array, device)
        stream = (own if stream is None else stream) or DEFAULT_STREAM
        return array.__dlpack__(stream=NO_SYNCHRONISATION if stream == own else stream), stream
    except (BufferError, ValueError) as error:
        raise InputError(f"input '{name}': {error}") from error


def _export_tensor(torch: Any, name: str, tensor: Any, stream: int | None) -> tuple[object, int | None]:
    """PyTorch's protocol methods take twenty times as long, and under `torch.compile` every weight comes by here."""
    try:
        if tensor.is_neg() or not tensor.data_ptr():
            tensor = _materialized(tensor)
        capsule = torch.to_dlpack(tensor)
    except (BufferError, RuntimeError) as error:
        raise InputError(f"input '{name}' must be a dense tensor with elements in memory: {error}") from error
    if not tensor.is_cuda:
        return capsule, stream
    device = tensor.get_device()
    own = torch._C._cuda_getCurrentRawStream(device) or DEFAULT_STREAM
    stream = (own if stream is None else stream) or DEFAULT_STREAM
    if stream != own:
        order_streams(device, own, stream)
    return capsule, stream


def _materialized(tensor: Any) -> Any:
    """DLPack describes only memory, which a lazily negated tensor has not changed, and a lazy zero does not have."""
    if tensor.is_neg() or tensor._is_zerotensor():
        return tensor.detach().clone()
    if tensor.numel():
        raise BufferError(f"this {type(tensor).__name__} on {tensor.device} has none of its own")
    return tensor


def _current_stream(array: object, device: int) -> int | None:
    """DLPack has no way to ask for it, so each framework is asked in its own way."""
    if isinstance(array, CudaArray):
        return array._stream
    if (cupy := sys.modules.get("cupy")) and isinstance(array, cupy.ndarray):
        return int(cupy.cuda.get_current_stream(device).ptr) or DEFAULT_STREAM
    return None
