"""The rules for the loss of connectionist temporal classification (CTC), and for its gradient."""

from __future__ import annotations

import math
from typing import Any

from ferrule import ops
from ferrule._native import Value
from ferrule._torch.rule import I64, Call, rule, zeros
from ferrule._torch.rules.reductions import log_add_exp


class _Lattice:
    """A state for each label of a target, and for the blanks around those. `x` is [steps, batch, classes]."""

    def __init__(self, call: Call, x: Value, targets: Value, steps: Any, lengths: Any, blank: int) -> None:
        graph, batch = call.graph, x.shape[1]
        self.steps, self.lengths = (
            ops.reshape(ops.cast(each, I64), [batch, 1])
            if isinstance(each, Value)
            else ops.stack(list(map(graph.size, each)), 0)[:, None]
            for each in (steps, lengths)
        )
        self._states = graph.arange(2 * targets.shape[-1] + 1)
        is_label = ((self._states & 1) == 1) & (self._states < 2 * self.lengths)
        padded = ops.pad(ops.cast(targets, I64), -1, 0, 1)
        if len(targets.shape) == 1:  # All targets are then in one row.
            labels = ops.gather(
                padded, ops.where(is_label, ops.cumsum(self.lengths, 0) - self.lengths + self._states / 2, 0)
            )
        else:
            labels = ops.gather(padded, self._states / 2, 1)
        self.labels = ops.where(is_label, labels, blank)
        self._can_skip = self.labels != ops.pad(self.labels, 1, 2, -2, blank)
        self.emitted = ops.gather_along(x, ops.broadcast_to(self.labels, [x.shape[0], *self.labels.shape]), 2)
        self.times = graph.arange(x.shape[0])

    def _only(self, is_possible: Value) -> Value:
        return ops.where(is_possible, zeros(self.emitted, self.labels.shape), -math.inf)

    def _spread(self, chances: Value, step: int) -> Value:
        """Each state is reached from itself, from its neighbour, and from the label beyond a blank if that differs."""

        def shifted(x: Value, count: int) -> Value:
            return ops.pad(x, 1, count, -count, -math.inf)

        if step > 0:
            skipped = ops.where(self._can_skip, shifted(chances, 2), -math.inf)
        else:
            skipped = shifted(ops.where(self._can_skip, chances, -math.inf), -2)
        return log_add_exp(log_add_exp(chances, shifted(chances, step)), skipped)

    def forward(self) -> tuple[Value, Value]:
        """The loss, and for each step and state the log chance of the paths up to it."""

        def step(carried: list[Value], slices: list[Value]) -> tuple[list[Value], list[Value]]:
            chances = ops.where(slices[0] < self.steps, self._spread(carried[0], 1) + slices[1], carried[0])
            return [chances], [chances]

        (last,), (chances,) = ops.scan(step, [self._only(self._states == 0)], [self.times, self.emitted])
        return -ops.gather_along(log_add_exp(last, ops.pad(last, 1, 1, -1, -math.inf)), 2 * self.lengths, 1)[
            :, 0
        ], chances

    def backward(self) -> Value:
        """The same for the paths from there on, without what that step emits."""

        def step(carried: list[Value], slices: list[Value]) -> tuple[list[Value], list[Value]]:
            chances = self._spread(carried[0], -1)
            return [ops.where(slices[0] < self.steps, chances + slices[1], carried[0])], [chances]

        walked = [ops.flip(each, 0) for each in (self.times, self.emitted)]
        return ops.flip(ops.scan(step, [self._only(self._states == 2 * self.lengths)], walked)[1][0], 0)


@rule("_ctc_loss")
def _ctc_loss(call: Call, x: Value, *settings: Any) -> tuple[Value, Value]:
    """The second result is for the backward op, which here computes it again."""
    return _Lattice(call, call.value(x), *settings[:4]).forward()[0], call.value(0)


@rule("_ctc_loss_backward")
def _ctc_loss_backward(call: Call, gradient: Value, x: Value, *settings: Any) -> Value:
    """As in eager mode, this is the gradient of the logits that `x` is the log-softmax of."""
    targets, steps, lengths, _, _, blank, zeroes_infinity = settings
    x = call.value(x)
    lattice = _Lattice(call, x, targets, steps, lengths, blank)
    losses, before = lattice.forward()
    shares = ops.exp(before + lattice.backward() + losses[:, None])
    taken = ops.scatter_along(zeros(x, x.shape), ops.broadcast_to(lattice.labels, shares.shape), shares, 2, "add")
    counts = lattice.times[:, None, None] < lattice.steps
    if zeroes_infinity:
        counts &= losses[:, None] != math.inf
    return ops.where(counts, (ops.exp(x) - taken) * call.value(gradient)[:, None], 0)
