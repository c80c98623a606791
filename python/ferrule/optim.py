"""Optimizers, with PyTorch's arguments, and schedules.

Any number that an optimizer takes may instead be a function of how many steps it has taken. `groups` are mappings such
as `{"params": ["*.bias"], "weight_decay": 0}`: a param takes the values of the first whose patterns match its name.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Mapping
from numbers import Real
from typing import Any, SupportsFloat

from ferrule import _native
from ferrule._errors import OptionError
from ferrule._model import as_names

__all__ = ["SGD", "Adam", "AdamW", "Optimizer", "RAdam", "cosine_schedule", "linear_schedule", "step_schedule"]

_Schedule = Callable[[int], float]
_Scheduled = float | _Schedule
_Groups = Iterable[Mapping[str, Any]]


def _scheduled(name: str, schedule: Callable[[int], Any], step: int) -> float:
    value = schedule(step)
    if not isinstance(value, SupportsFloat):
        raise OptionError(f"the schedule for {name} gives {value!r} at step {step}, which is not a number")
    return float(value)


def _numbers(settings: Mapping[str, Any]) -> dict[str, Any]:
    numbers = dict(settings)
    if "betas" in numbers:
        betas = numbers.pop("betas")
        if not isinstance(betas, tuple | list) or len(betas) != 2:
            raise OptionError(f"betas must be a pair, not {betas!r}")
        numbers["beta1"], numbers["beta2"] = betas
    for name, value in numbers.items():
        if callable(value):
            numbers[name] = value if isinstance(value, _native.Schedule) else functools.partial(_scheduled, name, value)
        elif not isinstance(value, Real):
            raise OptionError(f"{name} must be a number or a function of the step, not {value!r}")
    return numbers


class Optimizer:
    """The base of the optimizers. It holds no state, so several trainers may share one."""

    def __init__(self, kind: str, settings: Mapping[str, Any], groups: _Groups, **flags: bool) -> None:
        self._kind = _native.OptimizerKind[kind]
        self._hyperparameters = _numbers(settings)
        self._flags = {name: bool(flag) for name, flag in flags.items()}
        self._groups = []
        for group in groups:
            if not isinstance(group, Mapping) or "params" not in group or set(group) - {"params", *settings}:
                raise OptionError(f"a group maps 'params' to patterns, and may set {', '.join(settings)}: {group!r}")
            own = {name: value for name, value in group.items() if name != "params"}
            self._groups.append(_numbers(own) | {"params": as_names(group["params"])})


class SGD(Optimizer):
    def __init__(
        self,
        lr: _Scheduled = 1e-3,
        momentum: _Scheduled = 0,
        dampening: _Scheduled = 0,
        weight_decay: _Scheduled = 0,
        nesterov: bool = False,
        *,
        maximize: bool = False,
        groups: _Groups = (),
    ) -> None:
        settings = {"lr": lr, "momentum": momentum, "dampening": dampening, "weight_decay": weight_decay}
        super().__init__("sgd", settings, groups, nesterov=nesterov, maximize=maximize)


class Adam(Optimizer):
    def __init__(
        self,
        lr: _Scheduled = 1e-3,
        betas: tuple[_Scheduled, _Scheduled] = (0.9, 0.999),
        eps: _Scheduled = 1e-8,
        weight_decay: _Scheduled = 0,
        amsgrad: bool = False,
        *,
        maximize: bool = False,
        decoupled_weight_decay: bool = False,
        groups: _Groups = (),
    ) -> None:
        settings = {"lr": lr, "betas": betas, "eps": eps, "weight_decay": weight_decay}
        super().__init__(
            "adam", settings, groups, amsgrad=amsgrad, maximize=maximize, decoupled_weight_decay=decoupled_weight_decay
        )


class AdamW(Optimizer):
    def __init__(
        self,
        lr: _Scheduled = 1e-3,
        betas: tuple[_Scheduled, _Scheduled] = (0.9, 0.999),
        eps: _Scheduled = 1e-8,
        weight_decay: _Scheduled = 1e-2,
        amsgrad: bool = False,
        *,
        maximize: bool = False,
        groups: _Groups = (),
    ) -> None:
        settings = {"lr": lr, "betas": betas, "eps": eps, "weight_decay": weight_decay}
        super().__init__("adamw", settings, groups, amsgrad=amsgrad, maximize=maximize)


class RAdam(Optimizer):
    def __init__(
        self,
        lr: _Scheduled = 1e-3,
        betas: tuple[_Scheduled, _Scheduled] = (0.9, 0.999),
        eps: _Scheduled = 1e-8,
        weight_decay: _Scheduled = 0,
        decoupled_weight_decay: bool = False,
        *,
        maximize: bool = False,
        groups: _Groups = (),
    ) -> None:
        settings = {"lr": lr, "betas": betas, "eps": eps, "weight_decay": weight_decay}
        super().__init__("radam", settings, groups, maximize=maximize, decoupled_weight_decay=decoupled_weight_decay)


def cosine_schedule(peak: float, total: int, warmup: int = 0, last: float = 0) -> _Schedule:
    """Rises to `peak` over `warmup` steps, falls to `last` at step `total` along half a cosine, and stays there."""
    return _native.cosine_schedule(peak, total, warmup, last)


def linear_schedule(peak: float, total: int, warmup: int = 0, last: float = 0) -> _Schedule:
    """Rises to `peak` over `warmup` steps, falls to `last` at step `total` along a line, and stays there."""
    return _native.linear_schedule(peak, total, warmup, last)


def step_schedule(first: float, interval: int, factor: float = 0.1) -> _Schedule:
    """Multiplies by `factor` after each `interval` steps."""
    return _native.step_schedule(first, interval, factor)
