"""What a backward graph should compute again, though PyTorch's partitioner would save it."""

from __future__ import annotations

from typing import Any

import torch
from torch.fx import Node
from torch.utils.checkpoint import CheckpointPolicy

from ferrule._torch import library
from ferrule._torch.rule import rule_name
from ferrule._torch.strides import hint, is_view

_HALVES = (torch.float16, torch.bfloat16)
_MASK_OPERAND = 3


def mark_recomputed(joint: Any) -> None:
    for node in (*_parts_of_masks(joint), *_widened_activations(joint)):
        # The user's own checkpoints stay as they are.
        node.meta.setdefault("recompute", CheckpointPolicy.PREFER_RECOMPUTE)
        node.meta.setdefault("ac_graph_id", 0)


def _type_of(node: Node) -> Any:
    return getattr(node.meta.get("val"), "dtype", None)


def _is_elementwise(node: Node) -> bool:
    tags = getattr(node.target, "tags", ())
    if not isinstance(node.meta.get("val"), torch.Tensor) or torch.Tag.nondeterministic_seeded in tags:
        return False
    return torch.Tag.pointwise in tags or is_view(node) or rule_name(node.target) == "_to_copy"


def _parts_of_masks(joint: Any) -> set[Node]:
    """Attention's kernels skip the keys that a comparison of positions hides, but have to read all of a saved mask."""
    fixed: set[Node] = set()
    for node in joint.nodes:
        is_drawn = torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ())
        if node.op == "call_function" and not is_drawn and fixed.issuperset(node.all_input_nodes):
            fixed.add(node)
    found: set[Node] = set()
    pending = [node.args[_MASK_OPERAND] for node in joint.find_nodes(op="call_function", target=library.attention)]
    while pending:
        node = pending.pop()
        if node is None or node in found or node.op != "call_function":
            continue
        # Other floats may come of long chains, as a learnt bias does.
        if node in fixed or (_is_elementwise(node) and not _reads_floats(node)):
            found.add(node)
            pending += node.all_input_nodes
    return found


def _reads_floats(node: Node) -> bool:
    tensors = (each.meta.get("val") for each in node.all_input_nodes)
    return any(isinstance(each, torch.Tensor) and each.is_floating_point() and each.dim() > 0 for each in tensors)


def _widened_activations(joint: Any) -> list[Node]:
    """Functions in f32 of one tensor of halves, as autocast makes of a GELU that is spelled out."""
    origins: dict[Node, Node] = {}
    for node in joint.nodes:
        if node.op != "call_function" or not _is_elementwise(node) or node.meta.get("partitioner_tag") == "is_backward":
            continue
        sources = {origins.get(each, each) for each in node.all_input_nodes}
        if len(sources) == 1 and _type_of(source := sources.pop()) in _HALVES and _size_of(source) == _size_of(node):
            origins[node] = source
    return [node for node in origins if _type_of(node) == torch.float32]


def _size_of(node: Node) -> int:
    return hint(node.meta["val"].numel())
