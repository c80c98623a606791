"""The rules for branches and loops. Each takes the graph, a function that imports a body, and the op's arguments."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from ferrule import ops
from ferrule._native import Graph, Value

Region = Callable[[Any], Callable[..., list[Value]]]


def _scalar(graph: Graph, x: Any) -> Value:
    if isinstance(x, Value):
        return x
    return graph.constant(x) if isinstance(x, bool | float) else graph.size(x)


def _cond(graph: Graph, region: Region, condition: Any, if_true: Any, if_false: Any, operands: Sequence[Any]) -> Any:
    return ops.branch(
        ops.cast(_scalar(graph, condition), "bool"),
        lambda _: region(if_true)(*operands),
        lambda _: region(if_false)(*operands),
    )


def _while_loop(graph: Graph, region: Region, condition: Any, body: Any, initial: Any, extra: Any) -> Any:
    return ops.while_loop(
        lambda carried: ops.cast(region(condition)(*carried, *extra)[0], "bool"),
        lambda carried: region(body)(*carried, *extra),
        [_scalar(graph, each) for each in initial],
    )


def _scan(_: Graph, region: Region, body: Any, initial: Any, inputs: Any, extra: Any) -> Any:
    def step(carried: list[Value], slices: list[Value]) -> tuple[list[Value], list[Value]]:
        results = region(body)(*carried, *slices, *extra)
        return results[: len(carried)], results[len(carried) :]

    last, collected = ops.scan(step, initial, inputs)
    return last + collected


REGION_RULES: dict[str, Callable[..., Any]] = {
    "cond": _cond,
    "while_loop": _while_loop,
    "scan": _scan,
    "map_impl": lambda graph, region, body, inputs, extra: _scan(graph, region, body, [], inputs, extra),
}
