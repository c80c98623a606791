"""Layers, which declare their own params, and labelled blocks, which take their weights as values.

Matrices are [inputs, outputs]. A layer's params are `name.weight` and `name.bias`, in f32. They start as PyTorch's do,
drawn from a seed that follows from the name.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from ferrule import _native, ops
from ferrule._errors import ModelError
from ferrule._native import Value

__all__ = [
    "Decoder",
    "Rope",
    "attention",
    "batch_norm",
    "conv",
    "embedding",
    "gated_delta_net",
    "layer_norm",
    "linear",
    "llama_block",
    "mtp_head",
    "rms_norm",
    "rope",
    "swiglu",
]

_LLAMA_WEIGHTS = ("attention_norm", "query", "key", "value", "output", "mlp_norm", "gate", "up", "down")
_MTP_WEIGHTS = (
    "embedding",
    "embedding_norm",
    "hidden_norm",
    "projection",
    "query_norm",
    "key_norm",
    "final_norm",
    "vocabulary",
)


@dataclass(frozen=True)
class Rope:
    base: float = 10000.0
    rotated: int = 0
    """How many leading channels turn. 0 means all."""
    interleaved: bool = False
    """Pairs 2i with 2i + 1 (GPT-J), and not i with i + rotated / 2 (NeoX)."""


_NEOX = Rope()


@dataclass(frozen=True)
class Decoder:
    heads: int
    kv_heads: int = 0
    """0 means `heads`."""
    epsilon: float = 1e-5
    rope: Rope = _NEOX
    cache_capacity: int = 0
    """If positive, this many keys and values last from run to run, as states. The batch size must then be fixed."""


def linear(x: Value, name: str, outputs: int, bias: bool = True) -> Value:
    return _native.nn.linear(x, name, outputs, bias)


def embedding(ids: Value, name: str, rows: int, width: int) -> Value:
    return _native.nn.embedding(ids, name, rows, width)


def layer_norm(x: Value, name: str, epsilon: float = 1e-5) -> Value:
    return _native.nn.layer_norm(x, name, epsilon)


def rms_norm(x: Value, name: str, epsilon: float = 1e-5) -> Value:
    return _native.nn.rms_norm(x, name, epsilon)


def batch_norm(x: Value, name: str, epsilon: float = 1e-5, momentum: float = 0.1) -> Value:
    """Also declares `name.running_mean` and `name.running_var`, which a trainer updates."""
    return _native.nn.batch_norm(x, name, epsilon, momentum)


def conv(
    x: Value,
    name: str,
    outputs: int,
    kernel: Sequence[int],
    *,
    strides: Sequence[int] = (),
    padding: Sequence[int] = (),
    dilations: Sequence[int] = (),
    groups: int = 1,
    bias: bool = True,
) -> Value:
    return _native.nn.conv(x, name, outputs, kernel, strides, padding, dilations, groups, bias)


def rope(x: Value, positions: Value, options: Rope = _NEOX) -> Value:
    """`x` is [..., length, channels], and `positions` are integers that broadcast to [..., length]."""
    return _native.nn.rope(x, positions, options)


def swiglu(x: Value, gate: Value, up: Value, down: Value, label: str = "swiglu") -> Value:
    """(silu(x @ gate) * (x @ up)) @ down"""
    return _native.nn.swiglu(x, gate, up, down, label)


def attention(
    q: Value,
    k: Value,
    v: Value,
    *,
    mask: Value | None = None,
    causal: bool = False,
    scale: float | None = None,
    soft_cap: float = 0,
    window: int = 0,
    key_padding: Value | None = None,
    label: str = "attention",
) -> Value:
    """`ops.attention`, as a block."""

    def build() -> Value:
        return ops.attention(
            q, k, v, mask=mask, causal=causal, scale=scale, soft_cap=soft_cap, window=window, key_padding=key_padding
        )

    return q.graph.block(label, "attention", build)


def llama_block(x: Value, weights: Mapping[str, Value], options: Decoder, label: str = "llama_block") -> Value:
    """`x` is [batch, length, width].

    The weights are attention_norm, query, key, value, output, mlp_norm, gate, up and down.
    """
    return _native.nn.llama_block(x, _checked(label, weights, _LLAMA_WEIGHTS), options, label)


def gated_delta_net(
    q: Value, k: Value, v: Value, decay: Value, beta: Value, state: Value | None = None, label: str = "gated_delta_net"
) -> tuple[Value, Value]:
    """Gives the output and the last state, which is [batch, heads, key width, value width] and by default starts as 0.

    `q`, `k` and `v` are [batch, heads, length, width], and `beta` is [batch, heads, length]. `decay` is the logarithm
    of what the state keeps in each step, shaped as `beta`, or as `k` to decay each row.
    """
    return _native.nn.gated_delta_net(q, k, v, decay, beta, state, label)


def mtp_head(
    ids: Value, hidden: Value, weights: Mapping[str, Value], options: Decoder, label: str = "mtp_head"
) -> Value:
    """Qwen3.5's multi-token-prediction head, which gives the logits [batch, vocabulary] for the token after next.

    The weights are those of `llama_block`, where each head of `query` is a query and then a gate, and embedding,
    embedding_norm, hidden_norm, projection, query_norm, key_norm, final_norm and vocabulary.
    """
    return _native.nn.mtp_head(ids, hidden, _checked(label, weights, _LLAMA_WEIGHTS + _MTP_WEIGHTS), options, label)


def _checked(label: str, weights: Mapping[str, Value], names: Sequence[str]) -> dict[str, Value]:
    if wrong := set(weights) ^ set(names):
        raise ModelError(
            f"{label}: missing or unknown weights: {', '.join(sorted(wrong))}. It takes {', '.join(names)}"
        )
    return dict(weights)
