"""Random ONNX models of nested loops, branches and calls, whose sizes may depend on data.

Every value is f32[rows, 4], with rows that may differ from value to value. Each op is exact or contracts, so that
rounding changes no condition.
"""

import itertools

import numpy as np
from onnx import helper, numpy_helper

from support import onnx_model, tensor

WIDTH = 4
MAX_DEPTH = 3


class Scope:
    """The nodes of one graph. `values` pairs each name in sight with a label that values of equal rows share."""

    def __init__(self, random, names, values, depth=0):
        self.random, self.names, self.values, self.depth = random, names, list(values), depth
        self.nodes = []

    def fresh(self):
        return f"v{next(self.names)}"

    def add(self, op, *inputs, outputs=1, **attributes):
        results = [self.fresh() for _ in range(outputs)]
        self.nodes.append(helper.make_node(op, list(inputs), results, results[0], **attributes))
        return results[0] if outputs == 1 else results

    def constant(self, value, dtype=np.int64):
        return self.add("Constant", value=numpy_helper.from_array(np.array(value, dtype)))

    def pick(self, rows=None):
        fitting = [value for value in self.values if rows in (None, value[1])]
        return fitting[-1 - min(self.random.geometric(0.4) - 1, len(fitting) - 1)]

    def chance(self, share):
        return self.random.random() < share

    def total(self, name):
        return self.add("ReduceSum", name, keepdims=0)

    def wrapped(self, name):
        """Small whole numbers, which every order of summation adds exactly."""
        return self.add("Mod", name, self.constant(7, np.float32), fmod=1)

    def flag(self):
        parity = self.add("Mod", self.add("Cast", self.total(self.pick()[0]), to=7), self.constant(2))
        return self.add("Cast", parity, to=9)

    def arithmetic(self):
        name, rows = self.pick()
        kind = self.random.choice(["Add", "Sub", "Max", "MatMul", "Neg", "Sum"])
        if kind == "MatMul":
            result = self.add(kind, name, self.constant(self.random.integers(-2, 3, (WIDTH, WIDTH)), np.float32))
        elif kind == "Sum":
            result = self.add("Add", name, self.total(self.pick()[0]))
        else:
            result = self.add(kind, name, *([] if kind == "Neg" else [self.pick(rows)[0]]))
        return [(self.wrapped(result), rows)]

    def sort(self):
        name, rows = self.pick()
        values, _ = self.add("TopK", name, self.constant([WIDTH]), outputs=2)
        return [(values, rows)]

    def select(self):
        """The first row, and those that start with a positive number."""
        name, _ = self.pick()
        column = self.add("Gather", name, self.constant(0), axis=1)
        kept = self.add("Compress", name, self.add("Greater", column, self.constant(0, np.float32)), axis=0)
        result = self.add("Concat", self.add("Gather", name, self.constant([0])), kept, axis=0)
        return [(result, result)]

    def inner(self, values=()):
        scope = Scope(self.random, self.names, [*self.values, *values], self.depth + 1)
        scope.grow(self.random.integers(0, 4))
        return scope

    def graph(self, inputs, results):
        outputs = [helper.make_empty_tensor_value_info(self.add("Identity", result)) for result in results]
        return helper.make_graph(self.nodes, self.fresh(), inputs, outputs)

    def branch(self):
        condition, sides = self.flag(), [self.inner(), self.inner()]
        wanted = [self.pick()[1] if self.chance(0.6) else None for _ in range(self.random.integers(1, 3))]
        taken, skipped = (side.graph([], [side.pick(rows)[0] for rows in wanted]) for side in sides)
        results = self.add("If", condition, outputs=len(wanted), then_branch=taken, else_branch=skipped)
        results = [results] if len(wanted) == 1 else results
        return [(result, rows or result) for result, rows in zip(results, wanted, strict=True)]

    def loop(self):
        firsts = [self.pick() for _ in range(self.random.integers(1, 4))]
        iteration, going = self.fresh(), self.fresh()
        # One in five may change its rows from one iteration to the next.
        carried = [(name := self.fresh(), name if self.chance(0.2) else rows) for _, rows in firsts]
        body = Scope(self.random, self.names, [*self.values, *carried], self.depth + 1)
        if self.chance(0.5):
            name, rows = body.pick()
            body.values.append((body.wrapped(body.add("Add", name, body.add("Cast", iteration, to=1))), rows))
        body.grow(self.random.integers(0, 4))
        nexts = [body.pick(None if rows == name else rows)[0] for name, rows in carried]
        shown = body.pick(self.pick()[1])[0]
        stops = self.chance(0.3)
        inputs = [tensor(iteration, [], np.int64), tensor(going, [], bool)]
        inputs += [tensor(name, [None, WIDTH]) for name, _ in carried]
        graph = body.graph(inputs, [body.flag() if stops else going, *nexts, shown])
        trips = "trips" if self.depth == 0 else self.constant(self.random.integers(1, 4))
        starts = self.constant(True, bool) if stops or self.chance(0.5) else ""
        *lasts, stack = self.add(
            "Loop", trips, starts, *(name for name, _ in firsts), outputs=len(firsts) + 1, body=graph
        )
        results = [(last, last if rows == name else rows) for last, (name, rows) in zip(lasts, carried, strict=True)]
        if self.chance(0.7):
            last_piece = self.add("Gather", stack, self.constant(-1))
            mixed = self.wrapped(
                self.add("Add", last_piece, self.add("ReduceSum", stack, self.constant([0]), keepdims=0))
            )
            results.append((mixed, mixed))
        return results

    def grow(self, steps):
        kinds = (
            [self.arithmetic] * 4
            + [self.sort, self.select]
            + [self.branch, self.loop, self.loop] * (self.depth < MAX_DEPTH)
        )
        for _ in range(steps):
            self.values += kinds[self.random.integers(len(kinds))]()


def random_model(seed):
    """A model, and the feeds of a few runs."""
    random = np.random.default_rng(seed)
    scope = Scope(random, itertools.count(), [("x", "n"), ("y", "n")])
    scope.grow(random.integers(2, 6))
    results = dict.fromkeys(scope.pick()[0] for _ in range(3))
    outputs = [helper.make_empty_tensor_value_info(scope.add("Identity", result)) for result in results]
    inputs = [tensor("x", ["n", WIDTH]), tensor("y", ["n", WIDTH]), tensor("trips", [], np.int64)]
    runs = [
        {name: random.integers(-3, 4, (rows, WIDTH)).astype(np.float32) for name in "xy"} | {"trips": np.array(trips)}
        for rows, trips in [(3, 2), (1, 7), (3, 5), (3, 2)]
    ]
    return onnx_model(scope.nodes, inputs, outputs), runs
