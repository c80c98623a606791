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
from torch._prims_common import suggest_memory_format
from torch.fx.experimental.symbolic_shapes import guard_int, is_concrete_int, statically_known_true

from ferrule._torch import library
from ferrule._torch.rule import rule_name
from ferrule._torch.rules import RULES
from ferrule._torch.strides import dense_order, in_order

aten = torch.ops.aten
_Function = TypeVar("_Function", bound=Callable[..., Any])
_CORRECTED: dict[Any, Callable[..., Any]] = {}
_BEYOND_CORE_ATEN = """native_batch_norm _batch_norm_no_update _batch_norm_with_update
    _batch_norm_with_update_functional batch_norm_backward cudnn_batch_norm cudnn_batch_norm_backward upsample_nearest1d
    upsample_nearest2d upsample_nearest3d upsample_linear1d upsample_bilinear2d upsample_bicubic2d upsample_trilinear3d
    linalg_vector_norm native_layer_norm_backward native_group_norm_backward _fused_rms_norm addmv dist narrow_copy
    permute_copy view_copy unbind_copy as_strided_copy as_strided_scatter rrelu_with_noise_functional"""
# Their rules take one overload, to which the others decompose.
_PARTLY_DECOMPOSED = ("arange", "sum", "fill")
_MEAN_REDUCTION = 1


@functools.cache
def _pytorch_decompositions() -> dict[Any, Any]:
    further = torch._decomp.get_decompositions([getattr(aten, name) for name in _BEYOND_CORE_ATEN.split()])
    return dict(torch._decomp.core_aten_decompositions()) | further  # type: ignore[no-any-return]


@functools.cache
def decompositions() -> dict[Any, Any]:
    """Down to Core ATen and a little further, for the ops that have no rule."""
    needed = {
        op: function
        for op, function in _pytorch_decompositions().items()
        if rule_name(op) not in RULES or rule_name(op) in _PARTLY_DECOMPOSED
    }
    del needed[aten._scaled_dot_product_flash_attention_for_cpu.default]  # Its second result is another than the op's.
    return needed | _CORRECTED


def export_decompositions() -> dict[Any, Any]:
    """An exported program still has its composite ops, such as `linear`, so the table must cover those too."""
    table = torch.export.default_decompositions()
    for op in _pytorch_decompositions().keys() - decompositions().keys():
        # A rule does not know the composite overloads of its op, such as `min.other`.
        if not op.has_kernel_for_dispatch_key(DispatchKey.CompositeImplicitAutograd):
            table.pop(op, None)
    table.update(decompositions())
    table[aten.scaled_dot_product_attention.default] = _attention
    whole = [aten.linear.default, aten.matmul.default, aten._safe_softmax.default, aten.silu.default]
    whole += [aten.floor_divide.default, aten.std.correction, aten.std_mean.correction, aten.var_mean.correction]
    for op in whole:
        table.pop(op, None)
    return table  # type: ignore[no-any-return]


@contextlib.contextmanager
def corrected_composites(*, may_fix_sizes: bool = False) -> Iterator[None]:
    """While tracing, replaces the decompositions that PyTorch applies before it looks at any table."""
    attention = _attention_of_fixed_widths if may_fix_sizes else _attention
    kernels = [
        (aten.scaled_dot_product_attention.default, DispatchKey.CompositeImplicitAutograd, attention),
        (aten.multi_margin_loss.default, DispatchKey.Autograd, _multi_margin_loss),
        (aten.multilabel_margin_loss_forward.default, DispatchKey.Autograd, _multilabel_margin_loss),
    ]
    with contextlib.ExitStack() as undo:
        undo.enter_context(mock.patch.object(torch._decomp.decompositions, "_upsample_linear", _interpolate_linearly))
        for op, key, function in kernels:
            undo.callback(op._dispatch_cache.clear)
            undo.enter_context(mock.patch.dict(op.py_kernels, {key: function}))
            op._dispatch_cache.clear()
        yield


def _corrects(*targets: Any) -> Callable[[_Function], _Function]:
    def register(function: _Function) -> _Function:
        _CORRECTED.update(dict.fromkeys(targets, function))
        return function

    return register


def _widened(x: Any) -> Any:
    return x.to(torch.promote_types(x.dtype, torch.float32))


@_corrects(aten.nll_loss_backward.default)
def _nll_loss_backward(
    gradient: Any, x: Any, target: Any, weight: Any, reduction: int, ignored: int, total: Any
) -> Any:
    """By a comparison, which fuses. PyTorch's own scatters into zeros as large as the logits."""
    counts = target != ignored
    share = gradient / total if reduction == _MEAN_REDUCTION else gradient
    if weight is not None:
        share = share * weight[torch.where(counts, target, 0)]
    is_target = (torch.arange(x.shape[-1], device=x.device) == target[..., None]) & counts[..., None]
    return torch.where(is_target, -share[..., None], 0).reshape(x.shape)


def _ranks_of_fused_attention() -> tuple[int, ...]:
    """They depend on PyTorch's version. Only a fused kernel keeps the layout of a transposed query."""
    x = torch.zeros(2, 2, 2, device="cpu").transpose(0, 1)
    return (4,) if torch.nn.functional.scaled_dot_product_attention(x, x, x).is_contiguous() else (3, 4)


_FUSED_RANKS = _ranks_of_fused_attention()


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
    """As our own op, and not as a vendor's kernel. With dropout or a symbolic width, it is spelled out."""
    # Eager mode's fused kernels never look at later keys, and lay the result out as the query. Other masks are added.
    is_fused = (
        query.dim() in _FUSED_RANKS
        and query.shape[-1] == value.shape[-1]
        and all(each.stride(-1) == 1 for each in (query, key, value))
    )
    q, k, v = query, key, value
    if enable_gqa:
        k, v = (each.repeat_interleave(guard_int(q.shape[-3] // each.shape[-3]), -3) for each in (k, v))
    batch = torch.broadcast_shapes(*(each.shape[:-2] for each in (q, k, v)))
    q, k, v = (each.expand(*batch, -1, -1) for each in (q, k, v))
    is_ordered = is_fused and q.dim() == query.dim()
    order = [*dense_order(torch.empty_like(query)[..., 0]), q.dim() - 1] if is_ordered else list(range(q.dim()))
    if not dropout_p and all(is_concrete_int(each.shape[-1]) for each in (q, k, v)):
        result = library.attention(q, k, v, attn_mask, is_causal, is_fused, scale, order)
        # Our gradient reads the result, which eager mode's plain attention lets the caller overwrite.
        return result.clone() if result.requires_grad else result
    scores = (_widened(q) @ _widened(k).mT) * (1 / torch.sym_sqrt(q.shape[-1]) if scale is None else scale)
    if is_causal:
        rows, columns = (torch.arange(size, device=q.device) for size in scores.shape[-2:])
        scores = torch.where(columns <= rows[:, None], scores, -math.inf)
    if attn_mask is not None:
        scores = scores + (torch.where(attn_mask, 0, -math.inf) if attn_mask.dtype == torch.bool else attn_mask)
    return in_order(torch.dropout(aten._safe_softmax(scores, -1).to(v.dtype), dropout_p, True) @ v, order)


def _attention_of_fixed_widths(query: Any, key: Any, value: Any, *arguments: Any, **keywords: Any) -> Any:
    """Only then does it fuse. Dynamo traces again for other widths, which an exported program cannot do."""
    for operand in (query, key, value):
        guard_int(operand.shape[-1])
    return _attention(query, key, value, *arguments, **keywords)


def _interpolate_linearly(x: Any, sizes: Sequence[Any], align_corners: bool, scales: Sequence[float | None]) -> Any:
    """As (1 - t) a + t b. PyTorch's a + t (b - a) makes NaN of an infinity, and overflows between large values."""
    y = _widened(x) if x.is_floating_point() else x.double()
    is_same = [statically_known_true(old == new) for old, new in zip(x.shape[2:], sizes, strict=True)]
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
        y = (1 - fraction) * a + fraction * b if x.is_floating_point() else _blend_bytes(a, b, fraction)
    return y.contiguous(memory_format=suggest_memory_format(x)).to(x.dtype)


def _blend_bytes(a: Any, b: Any, fraction: Any) -> Any:
    """Eager mode weighs uint8 in fixed point, with as many bits as let the largest weight fit an int16."""
    largest = torch.maximum(fraction, 1 - fraction).max()
    one = torch.where(largest * 2**15 + 0.5 < 2**15, 2**15, 2**14)
    first, second = (torch.floor(weight * one + 0.5) for weight in (1 - fraction, fraction))
    return torch.floor((first * a + second * b) / one + 0.5).clamp(max=255)


def _reduced(losses: Any, reduction: int) -> Any:
    """ATen gives "none", "mean" and "sum" as numbers."""
    return (torch.clone, torch.mean, torch.sum)[reduction](losses)


@_corrects(aten.multi_margin_loss.default)
def _multi_margin_loss(
    x: Any, target: Any, p: int = 1, margin: float = 1, weight: Any = None, reduction: int = 1
) -> Any:
    """In both margin losses, only a positive shortfall counts, and NaN is not positive."""
    scores, labels = torch.atleast_2d(x), target.reshape(-1, 1)
    shortfall = margin - scores.gather(1, labels) + scores
    counts = (shortfall > 0) & (torch.arange(scores.shape[1], device=x.device) != labels)
    terms = shortfall**p if weight is None else shortfall**p * weight[labels]
    return _reduced(torch.where(counts, terms, 0).mean(1).reshape(target.shape), reduction)


@_corrects(aten.multilabel_margin_loss_forward.default)
def _multilabel_margin_loss(x: Any, target: Any, reduction: int) -> tuple[Any, Any]:
    scores, labels = torch.atleast_2d(x), torch.atleast_2d(target)
    is_listed = (labels < 0).cumsum(1) == 0  # The first negative label ends a row's list.
    classes = torch.arange(scores.shape[1], device=x.device)
    is_target = (is_listed[..., None] & (labels[..., None] == classes)).any(1)
    shortfall = 1 - scores.gather(1, torch.where(is_listed, labels, 0))[..., None] + scores[:, None]
    counts = is_listed[..., None] & ~is_target[:, None] & (shortfall > 0)
    losses = torch.where(counts, shortfall, 0).sum(1).mean(1).reshape(x.shape[:-1])
    return _reduced(losses, reduction), is_target.to(x.dtype).reshape(target.shape)


@_corrects(aten._softmax_backward_data.default)
def _softmax_backward(gradient: Any, weights: Any, axis: int, dtype: Any) -> Any:
    """PyTorch's multiplies the difference out, which overflows sooner and makes NaN of an infinity."""
    gradient, weights = _widened(gradient), _widened(weights)
    return (weights * (gradient - (gradient * weights).sum(axis, keepdim=True))).to(dtype).contiguous()


@_corrects(aten.linspace.default, aten.linspace.Tensor_Tensor, aten.linspace.Tensor_Scalar, aten.linspace.Scalar_Tensor)
def _linspace(start: Any, end: Any, steps: int, **settings: Any) -> Any:
    """For integers, eager mode cuts the fractions off both ends first."""
    dtype = settings.get("dtype")
    if dtype is not None and not dtype.is_floating_point:
        start, end = (each.long() if isinstance(each, torch.Tensor) else torch.sym_int(each) for each in (start, end))
    return _pytorch_decompositions()[aten.linspace.default](start, end, steps, **settings)


@_corrects(aten.masked_fill.Scalar)
def _masked_fill(x: Any, mask: Any, fill: Any) -> Any:
    """`full` refuses a number that the type cannot hold, as eager mode does here, and `where` does not."""
    return torch.where(mask, x.new_full([2], fill)[0], x).contiguous()


@_corrects(aten.index_fill.int_Scalar, aten.index_fill.int_Tensor)
def _index_fill(x: Any, axis: int, index: Any, fill: Any) -> Any:
    """PyTorch's goes through `index_copy`, which takes no negative index."""
    if not x.dim():
        return _index_fill(x[None], 0, index, fill)[0]
    value = fill.to(x) if isinstance(fill, torch.Tensor) else x.new_full([], fill)
    filled = aten.index_put(x, [*[None] * (axis % x.dim()), index.reshape(-1)], value)
    return in_order(filled, dense_order(torch.empty_like(x)))


def _in_suggested_format(op: Any) -> Callable[..., Any]:
    """For a batch norm, which has a rule. On a CPU its result is contiguous or channels-last, but is traced as `x`."""

    def decompose(x: Any, *rest: Any) -> Any:
        if x.is_cuda or x.is_contiguous(memory_format=suggest_memory_format(x)):
            return NotImplemented
        return op(x.contiguous(memory_format=suggest_memory_format(x)), *rest)

    return decompose


@_corrects(aten.index_reduce.default)
def _index_reduce(x: Any, axis: int, index: Any, source: Any, kind: str, *, include_self: bool = True) -> Any:
    source = torch.atleast_1d(source)
    places = index.long().reshape([-1] + [1] * (source.dim() - 1 - axis % source.dim())).expand_as(source)
    return torch.atleast_1d(x).scatter_reduce(axis, places, source, kind, include_self=include_self).reshape(x.shape)


@_corrects(aten.put.default)
def _put(x: Any, index: Any, source: Any, accumulate: bool = False) -> Any:
    placed = aten.index_put(x.reshape(-1), [index.reshape(-1)], source.reshape(-1), accumulate)
    return in_order(placed.reshape(x.shape), dense_order(torch.empty_like(x)))


@_corrects(aten.addbmm.default)
def _addbmm(bias: Any, x: Any, y: Any, *, beta: Any = 1, alpha: Any = 1) -> Any:
    return torch.addmm(bias, x.transpose(0, 1).flatten(1), y.flatten(0, 1), beta=beta, alpha=alpha)


def _refusing_negative(op: Any) -> Callable[..., Any]:
    """PyTorch's goes through `index_put`, which counts a negative index from the end. It gets one past the end."""

    def decompose(x: Any, axis: int, index: Any, *rest: Any, **settings: Any) -> Any:
        size = x.shape[axis] if x.dim() else 1
        return _pytorch_decompositions()[op](x, axis, torch.where(index < 0, size, index), *rest, **settings)

    return decompose


def _laid_out(op: Any, memory_format: Callable[..., Any]) -> Callable[..., Any]:
    """PyTorch's, with the memory format that eager mode chooses for those arguments. A caller can see it."""

    def decompose(*arguments: Any, **settings: Any) -> Any:
        results = _pytorch_decompositions()[op](*arguments, **settings)
        first, *others = results if isinstance(results, tuple) else (results,)
        if (chosen := memory_format(*arguments)) is not None:
            first = first.contiguous(memory_format=chosen)
        return (first, *others) if others else first

    return decompose


def _format_of_roll(x: Any, _: Any, axes: Sequence[int] = ()) -> Any:
    return suggest_memory_format(x) if x.is_cpu and axes else torch.contiguous_format


def _contiguous_on_cpu(x: Any) -> Any:
    return torch.contiguous_format if x.is_cpu else None


def _suggested_on_cpu(x: Any, *_: Any) -> Any:
    return suggest_memory_format(x) if x.is_cpu else None


_CORRECTED |= {op: _refusing_negative(op) for op in (aten.index_add.default, aten.index_copy.default)}
_BATCH_NORMS = (
    aten._native_batch_norm_legit_no_training.default,
    aten._native_batch_norm_legit.no_stats,
    aten._native_batch_norm_legit_functional.default,
)
_CORRECTED |= {op: _in_suggested_format(op) for op in _BATCH_NORMS}
_FORMATS: dict[Any, Callable[..., Any]] = {
    aten.roll.default: _format_of_roll,
    aten.baddbmm.default: lambda *_: torch.contiguous_format,
    aten.log_sigmoid_forward.default: _contiguous_on_cpu,
    aten.channel_shuffle.default: _suggested_on_cpu,
}
_CORRECTED |= {op: _laid_out(op, memory_format) for op, memory_format in _FORMATS.items()}


def _factoring_the_transpose(op: Any) -> Callable[..., Any]:
    """Eager mode does so for a contiguous matrix, and the gradient of a determinant relies on it."""
    return lambda a: op(a.mT) if a.is_contiguous() and not a.mT.is_contiguous() else NotImplemented


_CORRECTED |= {op: _factoring_the_transpose(op) for op in (aten._linalg_det.default, aten._linalg_slogdet.default)}
