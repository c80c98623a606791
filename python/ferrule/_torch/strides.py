"""Where a tensor's layout in memory can be observed. The builder's values have none, so it is supplied here."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch.fx import Node

from ferrule._errors import ModelError
from ferrule._torch.rule import rule_name

# Whatever their operands' layouts, eager mode makes these contiguous.
_ALWAYS_CONTIGUOUS = ("mean", "sum", "mm", "addmm", "embedding")
_ANY_SIZE = 64
STRIDED_OPS = ("as_strided", "as_strided_scatter")


def hint(size: Any) -> int:
    """What a size or stride was in the trace. For one that depends on data, any size serves to order the strides."""
    if isinstance(size, int) or size.node.hint is not None:
        return int(size if isinstance(size, int) else size.node.hint)
    return int(
        size.node.expr.xreplace(dict.fromkeys(size.node.expr.free_symbols, _ANY_SIZE) | _hints_of(size.node.shape_env))
    )


def _hints_of(trace: Any) -> dict[Any, Any]:
    """The table's name depends on PyTorch's version."""
    return dict(trace.backed_var_to_val if hasattr(trace, "backed_var_to_val") else trace.var_to_val)


def dense_order(tensor: Any) -> list[int]:
    """The axes, from the outermost in memory."""
    strides = list(map(hint, tensor.stride()))
    if _has_order(tensor, range(tensor.dim())):
        return list(range(tensor.dim()))
    return sorted(range(tensor.dim()), key=lambda axis: -strides[axis])


def _has_order(tensor: Any, order: Sequence[int]) -> bool:
    """Whether it is contiguous once its axes are in that order. Unlike PyTorch's test, this adds no guard."""
    expected = 1
    for axis in reversed(order):
        size = hint(tensor.shape[axis])
        if size != 1 and hint(tensor.stride()[axis]) != expected:
            return 0 in map(hint, tensor.shape)
        expected *= size
    return True


def is_dense(tensor: Any) -> bool:
    """Whether its elements leave no gaps in memory, and share no place."""
    return _has_order(tensor, dense_order(tensor))


def span_of(shape: Sequence[int], strides: Sequence[int]) -> int:
    """The elements in memory from a tensor's first to its last."""
    return 1 + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))


def inverse(order: Sequence[int]) -> list[int]:
    return list(map(int, np.argsort(order)))


def in_order(tensor: Any, order: Sequence[int]) -> Any:
    """The same elements, laid out with the axes in that order."""
    return tensor.permute(order).contiguous().permute(inverse(order))


def overlap(first: Any, second: Any) -> bool:
    """Whether two tensors share elements, by the test that PyTorch's tracer uses."""
    return first.untyped_storage() is second.untyped_storage() and bool(
        torch._C._dynamo.guards.compute_overlapping_tensors([first, second], symbolic=False)
    )


def is_view(node: Node) -> bool:
    source = node.args[0] if node.target is operator.getitem else node
    return bool(getattr(source.target, "is_view", False))


def base_of(node: Node) -> Node:
    """The tensor whose memory a view shows."""
    return base_of(node.args[0]) if is_view(node) else node


def check_as_strided(graph: Any, inputs_with_layouts: Sequence[Node]) -> None:
    """Refuses an `as_strided` unless its operand surely lies in memory as it does in eager mode.

    The trace's strides are no proof: a decomposition need not lay its result out as the op does.
    """
    known = set(inputs_with_layouts)
    for node in graph.nodes:
        if node.op == "get_attr" or (node.op == "call_function" and _keeps_layout_known(node, known)):
            known.add(node)
        elif rule_name(node.target) in STRIDED_OPS:
            raise ModelError(
                f"{node.name} ({node.target}): it reads memory whose layout is not known. Use unfold or other views, "
                "or apply it to x.clone(memory_format=torch.contiguous_format)"
            )


def _keeps_layout_known(node: Node, known: set[Node]) -> bool:
    if "scaled_dot_product_attention" in str([node.meta.get("torch_fn"), node.meta.get("source_fn_stack")]):
        return False  # Each of eager mode's kernels has a layout of its own.
    result = node.meta.get("val")
    operands = [each for each in node.all_input_nodes if isinstance(each.meta.get("val"), torch.Tensor | list | tuple)]
    are_known = known.issuperset(operands)
    if is_view(node) or node.target is operator.getitem:
        return are_known
    if rule_name(node.target) == "as_strided_scatter":
        return node.args[0] in known
    is_as_written = str(node.meta.get("original_aten", node.target)) == str(node.target)
    name = rule_name(node.target)
    is_chosen = name == "clone" and node.kwargs.get("memory_format") not in (None, torch.preserve_format)
    if is_as_written and (is_chosen or name in _ALWAYS_CONTIGUOUS):
        return True
    tensors = torch.utils._pytree.tree_leaves([result, [each.meta["val"] for each in operands]])
    tensors = [each for each in tensors if isinstance(each, torch.Tensor) and each.dim()]
    if is_as_written and torch.Tag.pointwise in getattr(node.target, "tags", ()):
        return are_known  # PyTorch traces these by the very rule that its kernels follow.
    return are_known and all(_has_order(each, range(each.dim())) for each in tensors)
