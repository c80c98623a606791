"""What an export assumed of its inputs' sizes. For other sizes the module may take another path, so a run fails."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Iterator
from typing import Any

import torch

from ferrule import ops
from ferrule._errors import ModelError
from ferrule._native import Value
from ferrule._torch.importer import Importer
from ferrule._torch.rule import F64, zero_unless

# PyTorch traces every dynamic size as if it were at least this, and its own programs let smaller ones pass.
_ASSUMED_MINIMUM = 2

# By the names of SymPy's and PyTorch's classes.
_ON_FLOATS: dict[str, Callable[..., Value]] = {
    "Add": lambda *terms: functools.reduce(operator.add, terms),
    "Mul": lambda *factors: functools.reduce(operator.mul, factors),
    "And": lambda *parts: functools.reduce(operator.and_, parts),
    "Or": lambda *parts: functools.reduce(operator.or_, parts),
    "Min": lambda *parts: functools.reduce(ops.minimum, parts),
    "Max": lambda *parts: functools.reduce(ops.maximum, parts),
    "Equality": operator.eq,
    "Unequality": operator.ne,
    "LessThan": operator.le,
    "StrictLessThan": operator.lt,
    "GreaterThan": operator.ge,
    "StrictGreaterThan": operator.gt,
    "ToFloat": lambda x: x,
    "IntTrueDiv": operator.truediv,
    "FloatTrueDiv": operator.truediv,
    "FloatPow": operator.pow,
    "OpaqueUnaryFn_sqrt": ops.sqrt,
    "FloorToInt": ops.floor,
    "CeilToInt": ops.ceil,
    "RoundToInt": ops.round,
    "TruncToInt": lambda x: ops.where(x < 0, ops.ceil(x), ops.floor(x)),
}


def conditions_on_sizes(program: Any) -> Iterator[Any]:
    placeholders = zip(program.graph_signature.input_specs, program.graph.find_nodes(op="placeholder"), strict=True)
    examples = [node.meta.get("val") for spec, node in placeholders if spec.target is None]
    sizes = [size for each in examples for size in getattr(each, "shape", ()) if isinstance(size, torch.SymInt)]
    if not sizes:
        return
    symbols, trace = {size.node.expr for size in sizes}, sizes[0].node.shape_env
    # A program that was saved has its guards only as code. Run on the symbolic sizes, that code records them again.
    if not trace.guards and (check_inputs := getattr(program.module(), "_guards_fn", None)):
        check_inputs(*examples)
    conditions = [guard.expr for guard in trace.guards]
    conditions += [check.expr for checks in trace.deferred_runtime_asserts.values() for check in checks]
    for size, bounds in program.range_constraints.items():
        conditions += [size >= bounds.lower] + ([size <= bounds.upper] if bounds.upper.is_Integer else [])
    for condition in dict.fromkeys(map(trace.replace, conditions)):
        if condition.free_symbols and condition.free_symbols <= symbols and not _follows_from_minimum(condition):
            yield condition


def _follows_from_minimum(condition: Any) -> bool:
    """SymPy knows each size to be positive, so shifted by one less than the minimum it stands for all from there on."""
    shifted = condition.xreplace({symbol: symbol + (_ASSUMED_MINIMUM - 1) for symbol in condition.free_symbols})
    return bool((shifted.expand() if shifted.is_Relational else shifted) == True)  # noqa: E712 (SymPy's own `true`)


def require(importer: Importer, condition: Any, output_name: str) -> None:
    """Sizes are checked before a run starts. Only a condition on floats has to be computed, as one more output."""
    graph, label = importer.graph, f"the program was exported for {condition}"
    try:
        margin = _margin(importer, condition)
    except ModelError:
        graph.output(output_name, zero_unless(~_in_floats(importer, condition), label))
    else:
        # Taking a negative number of elements fails the run, even though nothing reads them.
        graph.block(label, "assertion", lambda: ops.narrow(graph.arange(ops.max_size(margin, 0)), 0, 0, margin))


def _margin(importer: Importer, condition: Any) -> Any:
    """A size that is negative where the condition is false."""
    kind = type(condition).__name__
    if kind in ("And", "Or"):
        parts = (_margin(importer, part) for part in condition.args)
        return functools.reduce(ops.min_size if kind == "And" else ops.max_size, parts)
    if not condition.is_Relational:
        raise ModelError(f"the condition {condition} compares no sizes")
    excess = importer.size(condition.lhs) - importer.size(condition.rhs)
    distance = ops.max_size(excess, -excess)
    margins = {"==": -distance, "!=": distance - 1, ">=": excess, ">": excess - 1, "<=": -excess, "<": -excess - 1}
    return margins[condition.rel_op]


def _in_floats(importer: Importer, expression: Any) -> Value:
    """In f64, as Python computed it."""
    if expression.is_Number:
        return importer.graph.scalar(float(expression), F64)
    if (function := _ON_FLOATS.get(type(expression).__name__)) is not None:
        return function(*(_in_floats(importer, part) for part in expression.args))
    return ops.cast(importer.graph.size(importer.size(expression)), F64)
