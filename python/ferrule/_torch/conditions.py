"""What an export assumed of its inputs' sizes. For other sizes the module may take another path, so a run fails."""

from __future__ import annotations

import functools
import re
from collections.abc import Iterator, Mapping
from typing import Any

import torch

from ferrule import ops
from ferrule._torch.importer import Importer
from ferrule._torch.sizes import Sizes, is_of_integers, require_size, symbols_in

# PyTorch traces every dynamic size as if it were at least this, and its own programs let smaller ones pass.
_ASSUMED_MINIMUM = 2


def conditions_on_sizes(program: Any) -> Iterator[Any]:
    """If an example had a dynamic size of 1, the trace assumed no minimum, and every condition counts."""
    placeholders = zip(program.graph_signature.input_specs, program.graph.find_nodes(op="placeholder"), strict=True)
    examples = [node.meta.get("val") for spec, node in placeholders if spec.target is None]
    sizes = [size for each in examples for size in getattr(each, "shape", ()) if isinstance(size, torch.SymInt)]
    if not sizes:
        return
    symbols, trace = symbols_in(sizes), sizes[0].node.shape_env
    # A program that was saved has its guards only as code. Run on the symbolic sizes, that code records them again.
    if not trace.guards and (check_inputs := getattr(program.module(), "_guards_fn", None)):
        check_inputs(*examples)
    conditions = [guard.expr for guard in trace.guards]
    conditions += [check.expr for checks in trace.deferred_runtime_asserts.values() for check in checks]
    for size, bounds in program.range_constraints.items():
        conditions += [size >= bounds.lower] + ([size <= bounds.upper] if bounds.upper.is_Integer else [])
    assumes_minimum = all(size.node.hint != 1 for size in sizes)
    for condition in dict.fromkeys(map(trace.replace, conditions)):
        is_implied = assumes_minimum and _follows_from_minimum(condition)
        if condition.free_symbols and condition.free_symbols <= symbols and not is_implied:
            yield condition


def _follows_from_minimum(condition: Any) -> bool:
    """SymPy knows each size to be positive, so shifted by one less than the minimum it stands for all from there on."""
    shifted = condition.xreplace({symbol: symbol + (_ASSUMED_MINIMUM - 1) for symbol in condition.free_symbols})
    return bool((shifted.expand() if shifted.is_Relational else shifted) == True)  # noqa: E712 (SymPy's own `true`)


def require(importer: Importer, condition: Any, names: Mapping[Any, str]) -> None:
    """Sizes are checked before a run starts. Only a condition on floats has to be computed, as one more output."""
    spelled = re.sub(r"\w+", lambda word: next((names[s] for s in names if s.name == word[0]), word[0]), str(condition))
    label = f"the program was exported for {spelled}"
    margin = _margin(importer.sizes, condition)
    if margin is None:
        importer.refuse_where(~importer.sizes.scalar(condition), label)
    else:
        require_size(importer.graph, margin, label)


def _margin(sizes: Sizes, condition: Any) -> Any:
    """A size that is negative where the condition is false. None unless it compares integers."""
    kind = type(condition).__name__
    if kind in ("And", "Or"):
        parts = [_margin(sizes, part) for part in condition.args]
        combine = ops.min_size if kind == "And" else ops.max_size
        return None if any(part is None for part in parts) else functools.reduce(combine, parts)
    if not condition.is_Relational or not all(map(is_of_integers, condition.args)):
        return None
    excess = sizes.size(condition.lhs) - sizes.size(condition.rhs)
    distance = ops.max_size(excess, -excess)
    margins = {"==": -distance, "!=": distance - 1, ">=": excess, ">": excess - 1, "<=": -excess, "<": -excess - 1}
    return margins[condition.rel_op]
