"""A model's outputs as the tensors that PyTorch expects."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from ferrule._dlpack import CudaArray
from ferrule._torch.strides import dense_order, in_order, inverse, is_dense


class Layout:
    """The strides and the device that PyTorch traced for a tensor, which later views rely on."""

    def __init__(self, example: Any, order: Sequence[int] | None = None) -> None:
        """With `order`, the tensor is dense in that order instead."""
        self.order = list(order or dense_order(example))
        """In which the model gives the axes."""
        self._inverse = inverse(self.order)
        self._is_permuted = self.order != sorted(self.order)
        self._is_real_on_gpu = example.is_cuda and not example.is_complex()
        self._dtype, self._device = example.dtype, example.device
        is_fixed = order is None and all(isinstance(each, int) for each in (*example.shape, *example.stride()))
        self._strides = example.stride() if is_fixed and 0 not in example.stride() else None
        self._is_dense = is_dense(example)

    def tensor_of(self, array: Any) -> Any:
        """An array on a GPU must have been made on PyTorch's current stream."""
        if self._is_real_on_gpu and type(array) is CudaArray:
            # DLPack's protocol takes five times as long, and a training step has hundreds of results.
            return self._with_strides(torch.from_dlpack(array._tensor.capsule(self._inverse)))
        tensor = to_torch(array, self._dtype).to(self._device)
        return self._with_strides(tensor.permute(self._inverse).detach() if self._is_permuted else tensor)

    def restored(self, tensor: Any) -> Any:
        """A tensor that was made in another order, as it was traced."""
        if not self._is_dense or dense_order(tensor) == self.order:
            return tensor
        return self._with_strides(in_order(tensor, self.order))

    def _with_strides(self, tensor: Any) -> Any:
        if self._strides is None or tensor.stride() == self._strides:
            return tensor
        if self._is_dense:  # Only the strides of axes of size 1 differ. They can make a tensor channels-last.
            return tensor.as_strided(tensor.shape, self._strides).detach()
        return tensor.new_empty_strided(tensor.shape, self._strides).copy_(tensor)


def to_torch(array: Any, dtype: Any) -> Any:
    if dtype.is_complex:
        return torch.view_as_complex(to_torch(array, dtype.to_real())).detach()
    if not isinstance(array, np.ndarray):
        return torch.from_dlpack(array)
    if array.dtype.isbuiltin == 1:
        return torch.from_numpy(array)
    return torch.from_numpy(array.view(f"i{array.itemsize}")).view(dtype)
