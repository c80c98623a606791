"""The keywords of generation, and their conversion to native settings. The native side checks their ranges."""

from __future__ import annotations

import math
import numbers
import operator
import reprlib
from collections.abc import Callable, Iterable, Mapping
from typing import Any, TypedDict

import numpy as np

from ferrule import _native
from ferrule._errors import Error, InputError, OptionError

_INT64 = range(-(2**63), 2**63)


class Sampling(TypedDict, total=False):
    """The keywords of every method that generates. Penalties and the bias apply first, then the others in order."""

    max_tokens: int
    """256 by default. Generation also ends at a stop token, and at the end of the context."""
    temperature: float
    """0, the default, always takes the likeliest token."""
    top_k: int
    top_p: float
    min_p: float
    """Drops the tokens that are less likely than this share of the likeliest."""
    seed: int | None
    stop_tokens: Iterable[int] | None
    """By default the model's own."""
    repetition_penalty: float | None
    """For the tokens in the prompt and after it. 1 is none, and the default is the model's own."""
    presence_penalty: float
    """Is taken from the logit of each token that has been generated."""
    frequency_penalty: float
    """Is taken from a token's logit for each time that it has been generated."""
    logit_bias: Mapping[int, float] | None
    top_logprobs: int
    """How many of the likeliest tokens `logprobs` lists beside each, at most 20."""


class TextSampling(Sampling, total=False):
    """The keywords of the methods that give text."""

    stop: str | Iterable[str] | None
    """The text ends before the first of these."""
    json_schema: Mapping[str, Any] | None
    """The text is JSON that follows it, unless `finish_reason` is "length"."""


def integer(name: str, value: Any, error: type[Error] = InputError) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or int(value) not in _INT64:
        raise error(f"{name} must be an integer of at most 64 bits, not {reprlib.repr(value)}")
    return int(value)


def number(name: str, value: Any, error: type[Error] = InputError) -> float:
    if isinstance(value, numbers.Integral):
        return float(integer(name, value, error))
    if not isinstance(value, numbers.Real) or math.isnan(value):
        raise error(f"{name} must be a number, not {reprlib.repr(value)}")
    return float(value)


def token_list(tokens: Iterable[int], name: str = "token ids") -> list[int]:
    try:
        return np.array([operator.index(token) for token in tokens], np.int64).tolist()  # type: ignore[no-any-return]
    except (TypeError, OverflowError) as error:
        raise InputError(f"{name} must be a flat sequence of integers: {error}") from None


def _seed(name: str, value: Any) -> int:
    return (int(value) if isinstance(value, numbers.Integral) else integer(name, value)) % 2**64


def _bias(name: str, value: Any) -> dict[int, float]:
    if not isinstance(value, Mapping):
        raise InputError(f"{name} must map token ids to numbers, such as {{42: -100}}")
    return {integer(f"a key of {name}", token): number(f"a value of {name}", bias) for token, bias in value.items()}


_CONVERTERS: dict[str, Callable[[str, Any], object]] = {
    **dict.fromkeys(("max_tokens", "top_k", "top_logprobs"), integer),
    **dict.fromkeys(("temperature", "top_p", "min_p"), number),
    **dict.fromkeys(("repetition_penalty", "presence_penalty", "frequency_penalty"), number),
    "seed": _seed,
    "stop_tokens": lambda name, value: token_list(value, name),
    "logit_bias": _bias,
}
_OPTIONAL = ("seed", "stop_tokens", "repetition_penalty", "logit_bias")


def native_sampling(keywords: Mapping[str, Any], kind: type) -> _native.Sampling:
    """`kind` is `Sampling` or `TextSampling`, and says which keywords there may be."""
    if unknown := [name for name in keywords if name not in kind.__annotations__]:
        raise OptionError(f"generation has no '{unknown[0]}'. It takes {', '.join(kind.__annotations__)}")
    sampling = _native.Sampling()
    for name, value in keywords.items():
        if name in _CONVERTERS and (value is not None or name not in _OPTIONAL):
            setattr(sampling, name, _CONVERTERS[name](name, value))
    return sampling


def stop_strings(stop: Any) -> tuple[str, ...]:
    if stop is None:
        return ()
    strings = tuple(stop) if isinstance(stop, Iterable) and not isinstance(stop, str | Mapping) else (stop,)
    if not all(isinstance(each, str) and each for each in strings):
        raise InputError("stop must be a string or a list of strings, and none may be empty")
    return strings


def check_can_be_constrained(keywords: Mapping[str, Any], stop: tuple[str, ...]) -> None:
    """Only the grammar may end such a text, or else it would not parse."""
    if stop or keywords.get("stop_tokens") is not None:
        raise InputError(
            "text under a JSON schema ends where its JSON does, so it cannot have stop strings or other stop tokens"
        )
