"""How PyTorch's ops become those that have rules: its own decompositions, and ours where those stray from eager mode.

These run while PyTorch traces, so they are written in its ops, and it can differentiate them.
"""

from __future__ import annotations

import contextlib
import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar
from unittest import mock

import torch
from torch._C import DispatchKey

from ferrule import _torch_reductions, _torch_windows  # noqa: F401 (they and their imports fill RULES)
from ferrule._torch_rules import RULES, rule_name
from ferrule._torch_strides import dense_order, in_order

aten = torch.ops.aten
_Function = TypeVar("_Function", bound=Callable[..., Any])
_CORRECTED: dict[Any, Callable[..., Any]] = {}
_BEYOND_CORE_ATEN = """_native_batch_norm_legit _native_batch_norm_legit_functional native_batch_norm
    _batch_norm_no_update cudnn_batch_norm upsample_nearest1d upsample_nearest2d upsample_nearest3d upsample_linear1d
    upsample_bilinear2d upsample_bicubic2d upsample_trilinear3d reflection_pad1d reflection_pad2d reflection_pad3d
    replication_pad1d replication_pad2d replication_pad3d linalg_vector_norm native_layer_norm_backward"""
# Their rules take one overload, to which the others decompose.
_PARTLY_DECOMPOSED = ("arange", "sum", "fill")


@functools.cache
def _pytorch_decompositions() -> dict[Any, Any]:
    further = torch._decomp.get_decompositions([getattr(aten, name) for name in _BEYOND_CORE_ATEN.split()])
    return dict(torch._decomp.core_aten_decompositions()) | further  # type: ignore[no-any-return]


@functools.cache
def decompositions() -> dict[Any, Any]:
    """Down to Core ATen and a little further, for the ops that have no rule."""
    return {
        op: function
        for op, function in (_pytorch_decompositions() | _CORRECTED).items()
        if rule_name(op) not in RULES or rule_name(op) in _PARTLY_DECOMPOSED
    }


def export_decompositions() -> dict[Any, Any]:
    """An exported program still has its composite ops, such as `linear`, so the table must cover those too."""
    table = torch.export.default_decompositions()
    table.update(decompositions())
    table[aten.scaled_dot_product_attention.default] = _attention
    whole = (aten.linear.default, aten.matmul.default, aten._safe_softmax.default, aten.silu.default)
    whole += (aten.floor_divide.default, aten.std.correction, aten.std_mean.correction, aten.var_mean.correction)
    for op in whole:
        table.pop(op, None)
    return table  # type: ignore[no-any-return]


@contextlib.contextmanager
def corrected_composites() -> Iterator[None]:
    """While tracing, replaces two decompositions that PyTorch applies before it looks at any table."""
    attention = aten.scaled_dot_product_attention.default
    with (
        mock.patch.object(torch._decomp.decompositions, "_upsample_linear", _interpolate_linearly),
        mock.patch.dict(attention.py_kernels, {DispatchKey.CompositeImplicitAutograd: _attention}),
    ):
        attention._dispatch_cache.clear()
        try:
            yield
        finally:
            attention._dispatch_cache.clear()


def _corrects(*targets: Any) -> Callable[[_Function], _Function]:
    def register(function: _Function) -> _Function:
        _CORRECTED.update(dict.fromkeys(targets, function))
        return function

    return register


def _widened(x: Any) -> Any:
    return x.to(torch.promote_types(x.dtype, torch.float32))


def _attention(
    query: Any,
    key: Any,
    value: Any,
    attn_mask: Any = None,
    dropout_p: float = 0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Any:
    """As products and a softmax, which the compiler fuses again, and not as a vendor's kernel."""
    q, k, v = map(_widened, (query, key, value))
    if enable_gqa:
        k, v = (each.repeat_interleave(q.shape[-3] // each.shape[-3], -3) for each in (k, v))
    scores = (q @ k.mT) * (1 / math.sqrt(q.shape[-1]) if scale is None else scale)
    # Eager mode's fused kernels, which take four axes, never look at later keys. Every other mask is added.
    is_fused = q.dim() == 4 and q.shape[-1] == v.shape[-1]
    if is_causal:
        rows, columns = (torch.arange(size, device=q.device) for size in scores.shape[-2:])
        is_seen = columns <= rows[:, None]
        scores = torch.where(is_seen, scores, -math.inf) if is_fused else scores + torch.where(is_seen, 0, -math.inf)
    if attn_mask is not None:
        scores = scores + (torch.where(attn_mask, 0, -math.inf) if attn_mask.dtype == torch.bool else attn_mask)
    weights = aten._safe_softmax(scores, -1)
    result = ((torch.dropout(weights, dropout_p, True) if dropout_p else weights) @ v).to(query.dtype)
    return in_order(result, [*dense_order(query[..., 0]), 3]) if is_fused else result


def _interpolate_linearly(x: Any, sizes: Sequence[Any], align_corners: bool, scales: Sequence[float | None]) -> Any:
    """As (1 - t) a + t b. PyTorch's a + t (b - a) makes NaN of an infinity, and overflows between large values."""
    y = _widened(x)
    is_same = [
        torch.fx.experimental.symbolic_shapes.statically_known_true(old == new)
        for old, new in zip(x.shape[2:], sizes, strict=True)
    ]
    if x.is_cuda and all(is_same):
        return x.clone()
    for axis in reversed(range(2, x.dim())):
        old, new, scale = x.shape[axis], sizes[axis - 2], scales[axis - 2]
        index = torch.arange(new, device=x.device).to(y.dtype)
        inputs, outputs = (torch.full([], size, device=x.device).to(y.dtype) for size in (old, new))
        if align_corners:
            at = index * ((inputs - 1) / (outputs - 1).clamp(min=1))
        else:
            at = ((index + 0.5) * (1 / scale if scale else inputs / outputs) - 0.5).clamp(min=0)
        first = at.long().clamp(max=old - 1)
        second = (first + 1).clamp(max=old - 1)
        if is_same[axis - 2] and not x.is_cuda:  # A CPU then ignores the scale, and reads each element twice.
            at, first, second = index, index.long(), index.long()
        fraction = (at - first).clamp(0, 1).view(-1, *[1] * (x.dim() - 1 - axis))
        a, b = (aten._unsafe_index(y, [*[None] * axis, each]) for each in (first, second))
        y = (1 - fraction) * a + fraction * b
    y = y.contiguous(memory_format=torch._prims_common.suggest_memory_format(x))
    return (y if x.is_floating_point() else y.round()).to(x.dtype)


def _refusing_negative(op: Any) -> Callable[..., Any]:
    """PyTorch's goes through `index_put`, which counts a negative index from the end. It gets one past the end."""

    def decompose(x: Any, axis: int, index: Any, *rest: Any, **settings: Any) -> Any:
        size = x.shape[axis] if x.dim() else 1
        return _pytorch_decompositions()[op](x, axis, torch.where(index < 0, size, index), *rest, **settings)

    return decompose


_CORRECTED |= {op: _refusing_negative(op) for op in (aten.index_add.default, aten.index_copy.default)}
