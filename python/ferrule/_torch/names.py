"""The user's names for what PyTorch numbers: the nodes of a graph, its symbols, and the results of a program."""

from __future__ import annotations

import collections
import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from torch.fx import Node

# How Dynamo spells the way from a frame's locals to a submodule.
_ACCESS = re.compile(r"^[LG]\['self'\]|^[LG](?=\[)|\._modules|getattr\(|\)$")
_SUBSCRIPT = re.compile(r"\['?([^]']*)'?\]|, '(\w+)'\)?")


def _dotted(path: str) -> str:
    return _SUBSCRIPT.sub(lambda found: "." + (found[1] or found[2]), _ACCESS.sub("", path)).strip(".")


def op_name(node: Node) -> str:
    """As the user would look it up, such as "aten.linalg_eig", and not what a decomposition has made of it."""
    target = node.target
    if str(target) in ("with_effects", "auto_functionalized", "auto_functionalized_v2"):
        target = node.args[str(target) == "with_effects"]
    return str(getattr(target, "overloadpacket", getattr(target, "__name__", target)))


def node_names(nodes: Iterable[Node]) -> dict[Node, str]:
    """Such as "encoder.layers.0.query/linear". An op that repeats within a module is numbered."""
    names, counts = {}, collections.Counter[str]()
    for node in nodes:
        stack = node.meta.get("nn_module_stack") or node.meta.get("fwd_nn_module_stack") or {}
        path = _dotted(list(stack.values())[-1][0]) if stack else ""
        name = f"{path}/{op_name(node).rpartition('.')[2].lstrip('_')}".lstrip("/")
        names[node] = f"{name}_{counts[name]}" if counts[name] else name
        counts[name] += 1
    return names


def symbol_names(inputs: Mapping[str, Any]) -> dict[Any, str]:
    """The name of each symbol's `Dim`. One that has none is named for its first place, as "input_ids:1"."""
    names: dict[Any, str] = {}
    for name, example in inputs.items():
        for axis, size in enumerate(getattr(example, "shape", ())):
            if isinstance(size, int) or not size.node.expr.is_Symbol or size.node.expr in names:
                continue
            trace = size.node.shape_env
            sources = trace.var_to_sources.get(size.node.expr, ())
            given = (trace.source_name_to_debug_name.get(source.name, "") for source in sources)
            chosen = next((each for each in given if each.isidentifier() and each not in names.values()), None)
            names[size.node.expr] = chosen or f"{name}:{axis}"
    return names


def _paths(tree: Any) -> Iterator[list[Any]]:
    if tree.is_leaf():
        yield []
        return
    children = tree.children() if callable(getattr(tree, "children", None)) else tree.children_specs
    # Any registered type has a context, which for most is the keys, or starts with them. Few can flatten with keys.
    contexts = [tree.context, getattr(tree.context, "_fields", None)]
    contexts += tree.context if isinstance(tree.context, list | tuple) else []
    lists = (each for each in contexts if isinstance(each, list | tuple) and len(each) == len(children))
    keys = next((each for each in lists if all(isinstance(key, str | int) for key in each)), range(len(children)))
    for key, child in zip(keys, children, strict=True):
        yield from ([key, *path] for path in _paths(child))


def output_names(tree: Any) -> list[str]:
    """Such as "logits" for a field or a key, "output" for a lone tensor, and "output_1" for one in a tuple."""
    return [
        "_".join(map(str, path if path and isinstance(path[0], str) else ["output", *path])) for path in _paths(tree)
    ]
