"""Ops that Ferrule adds to PyTorch, so that its tracer keeps them whole."""

from __future__ import annotations

from typing import Any

import torch

_LIBRARY = torch.library.Library("ferrule", "DEF")
_SETTINGS = "Tensor? mask, bool is_causal, bool skips_hidden_keys, float? scale"
_LIBRARY.define(f"attention(Tensor q, Tensor k, Tensor v, {_SETTINGS}, int[] order) -> Tensor")
_LIBRARY.define(
    f"attention_backward(Tensor gradient, Tensor result, Tensor q, Tensor k, Tensor v, {_SETTINGS}) -> Tensor[]"
)
attention, attention_backward = torch.ops.ferrule.attention.default, torch.ops.ferrule.attention_backward.default


def _trace_attention(q: Any, k: Any, v: Any, *settings: Any) -> Any:
    """The operands have the same batch axes, and `order` is that of the result's axes in memory."""
    return torch.empty_permuted([*q.shape[:-1], v.shape[-1]], settings[-1], dtype=q.dtype, device=q.device)


def _trace_attention_backward(_gradient: Any, _result: Any, *operands: Any) -> list[Any]:
    return [torch.empty_like(each) for each in operands[:4] if each is not None and each.is_floating_point()]


def _save_attention(ctx: Any, inputs: Any, output: Any) -> None:
    ctx.save_for_backward(output, *inputs[:4])
    ctx.settings = inputs[4:-1]


def _differentiate_attention(ctx: Any, gradient: Any) -> tuple[Any, ...]:
    gradients = attention_backward(gradient, *ctx.saved_tensors, *ctx.settings)
    return *gradients, *[None] * (len(ctx.needs_input_grad) - len(gradients))


torch.library.register_fake(attention, _trace_attention, lib=_LIBRARY)
torch.library.register_fake(attention_backward, _trace_attention_backward, lib=_LIBRARY)
torch.library.register_autograd(attention, _differentiate_attention, setup_context=_save_attention, lib=_LIBRARY)
