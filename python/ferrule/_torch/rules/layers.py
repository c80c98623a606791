"""The rules for ATen's products and attention. `ferrule._torch.rule` says what a rule is."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from ferrule import ops
from ferrule._errors import ModelError
from ferrule._native import Value
from ferrule._torch.rule import I64, Call, moved, rule, widened, zeros
from ferrule._torch.rules.norms import scaled_and_shifted
from ferrule._torch.rules.selection import search

# Rows of one group are multiplied in tiles of at most this many.
_LARGEST_GROUP_TILE = 128


@rule("mm bmm matmul")
def _product(call: Call, x: Value, y: Value) -> Value:
    return x @ y if x.dtype == call.dtype else call.value(x) @ call.value(y)


@rule("linear")
def _linear(call: Call, x: Value, weights: Value, bias: Value | None) -> Value:
    product = x @ (ops.transpose(weights, [1, 0]) if len(weights.shape) == 2 else weights)
    return product if bias is None else product + bias


@rule("addmm")
def _addmm(call: Call, bias: Value, x: Value, y: Value, beta: float, alpha: float) -> Value:
    """A factor of 0 drops its term, with any NaN in it. A product that is scaled may not overflow a half before."""
    if alpha == 0:
        product = call.value(0)
    elif alpha == 1:
        product = call.value(x @ y)
    else:
        product = (call.value(x) @ call.value(y)) * call.value(alpha)
    return product if beta == 0 else product + call.value(bias) * call.value(beta)


@rule("_transformer_encoder_layer_fwd")
def _encoder_layer(call: Call, x: Value, width: int, heads: int, *settings: Any) -> Value:
    """What `nn.TransformerEncoderLayer` becomes in evaluation mode."""
    qkv, qkv_bias, output, output_bias, uses_gelu, norms_first, epsilon, *weights, mask, mask_kind = settings
    if mask is not None:
        mask = ~ops.cast(mask[:, None, None] if mask_kind == 1 else mask, "bool")

    def attend(x: Value) -> Value:
        all_heads = ops.split_heads(_linear(call, x, qkv, qkv_bias), 3 * heads)
        q, k, v = (ops.narrow(all_heads, 1, part * heads, heads) for part in range(3))
        return _linear(call, ops.merge_heads(ops.attention(q, k, v, mask=mask)), output, output_bias)

    def feed_forward(x: Value) -> Value:
        return _linear(call, (ops.gelu if uses_gelu else ops.relu)(_linear(call, x, *weights[4:6])), *weights[6:])

    def norm(x: Value, number: int) -> Value:
        return scaled_and_shifted(ops.layer_norm(x, epsilon), weights[2 * number], weights[2 * number + 1], [width])

    for number, part in enumerate((attend, feed_forward)):
        x = x + part(norm(x, number)) if norms_first else norm(x + part(x), number)
    return x


def _attend(operands: Sequence[Value], mask: Value | None, is_causal: bool, skips: bool, scale: Any) -> Value:
    """As products and a softmax, which the compiler fuses. Unlike `ops.attention`, the first query sees one key."""
    q, k, v = operands[:3]
    scores = (q @ moved(k, -1, -2)) * (1 / math.sqrt(max(q.shape[-1], 1)) if scale is None else scale)  # type: ignore[type-var,arg-type]

    def penalty(is_seen: Value) -> Value:
        return ops.where(is_seen, 0, q.graph.scalar(-math.inf, q.dtype))

    if is_causal:
        is_seen = q.graph.arange(k.shape[-2]) <= q.graph.arange(q.shape[-2])[:, None]
        scores = ops.where(is_seen, scores, -math.inf) if skips else scores + penalty(is_seen)
    if mask is not None:
        scores = scores + (penalty(mask) if mask.dtype == bool else operands[3])
    return ops.safe_softmax(scores) @ v


def _real_operands(call: Call, *operands: Value | None) -> list[Value]:
    return [call.value(each) for each in operands if each is not None and each.dtype != bool]


@rule("ferrule.attention")
def _attention(call: Call, q: Value, k: Value, v: Value, mask: Value | None, *settings: Any) -> Value:
    return _attend(_real_operands(call, q, k, v, mask), mask, *settings[:-1])


@rule("ferrule.attention_backward")
def _attention_backward(call: Call, gradient: Value, result: Value, *arguments: Any) -> list[Value]:
    return ops.pull_back(
        lambda operands: [_attend(operands, *arguments[3:])],
        _real_operands(call, *arguments[:4]),
        [call.value(gradient)],
        [call.value(result)],
    )


class _Tiles:
    """The rows of consecutive groups, laid out in tiles of which each has one group. `ends` are i64[groups]."""

    def __init__(self, ends: Value, rows: Any) -> None:
        graph, groups = ends.graph, ends.shape[0]
        # About half a tile of each group is padding.
        mean = rows // groups if isinstance(rows, int) and isinstance(groups, int) else _LARGEST_GROUP_TILE // 2
        self._size = min(1 << max(mean.bit_length() - 2, 0), _LARGEST_GROUP_TILE)
        self._ends, self._starts = ends, ops.pad(ends, 0, 1, -1)
        counts = (ends - self._starts + (self._size - 1)) / self._size
        tile_ends = ops.cumsum(counts, 0)
        self._first_tiles = tile_ends - counts
        self._tiles = graph.arange((rows + groups * (self._size - 1)) // self._size)
        self.groups = ops.minimum(search(tile_ends, self._tiles, is_right=True), graph.size(groups - 1))

    def spread(self, x: Value) -> Value:
        """From [rows, width] to [tiles, size, width], with zeros for padding."""
        first = (
            ops.gather(self._starts, self.groups)
            + (self._tiles - ops.gather(self._first_tiles, self.groups)) * self._size
        )
        rows = first[:, None] + x.graph.arange(self._size)
        is_used = rows < ops.gather(self._ends, self.groups)[:, None]
        return ops.where(is_used[..., None], ops.gather(x, ops.where(is_used, rows, 0)), 0)


@rule("_grouped_mm")
def _grouped_product(call: Call, x: Value, y: Value, ends: Value | None, bias: Value | None, *_: Any) -> Value:
    """`ends` divides an operand that is a matrix among the groups. Rows after the last group give zeros."""
    if bias is not None:
        raise ModelError("a bias is not supported")
    if ends is None:
        return x @ y
    ends = ops.cast(ends, I64)
    if len(x.shape) == 3:
        return moved(_grouped_product(call, moved(y, 0, 1), moved(x, 1, 2), ends, None), 0, 1)
    if len(y.shape) == 3:
        rows = x.graph.arange(x.shape[0])
        is_used = rows < ends[-1]
        groups = ops.where(is_used, search(ends, rows, is_right=True), 0)
        return ops.where(is_used[:, None], ops.expert_matmul(x, y, groups), 0)
    tiles = _Tiles(ends, y.shape[0])
    parts = moved(widened(tiles.spread(moved(x, 0, 1))), 1, 2) @ widened(tiles.spread(y))
    return ops.scatter_at(zeros(parts, call.shape), [tiles.groups], parts, "add")


@rule("transformers.grouped_mm_fallback")
def _grouped_rows(call: Call, x: Value, y: Value, ends: Value) -> Value:
    """What transformers calls where PyTorch's op is not at hand."""
    return _grouped_product(call, x, y, ends, None)


@rule("transformers.grouped_mm_fallback_backward")
def _grouped_rows_backward(call: Call, x: Value, y: Value, ends: Value, gradient: Value) -> tuple[Value, Value]:
    of_weights = replace(call, traced_shape=lambda: list(y.shape))
    return _grouped_rows(call, gradient, moved(y, 1, 2), ends), _grouped_rows(
        of_weights, moved(x, 0, 1), gradient, ends
    )
