"""Choosing scales and codes.

An activation has one scale, so a few loud channels would leave the others no codes. As in SmoothQuant, each channel is
first divided by a factor, and the weights that read it are multiplied by the same. Weights are then rounded as in GPTQ:
each makes up for the errors of those before it, as far as their inputs are correlated.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ferrule._quantize.layers import Floats, Layer
from ferrule._quantize.statistics import Gram, Ranges

_STEPS = 255
# The powers of a channel's range that are tried as its factor. 0 leaves it alone, and 1 makes all ranges equal.
_STRENGTHS = (0, 0.25, 0.5, 0.75, 1)
# The multiples of the range on the data that are tried as the range of the codes.
_HEADROOMS = (1, 1.1, 1.25, 1.5, 2, 3, 4)
# As a share of the loudest channel's.
_LEAST_REACH = 1e-4
# The quantile of the channels' spreads that each is taken to have at least.
_SHARED_SPREAD = 0.75
# With one example, the spread of an extreme is taken as this share of it.
_LONE_SPREAD = 0.25
# The share of the weights' squared error that is left after they have made up for each other.
_UNCOMPENSATED = 0.3
_LEAST_DAMPING, _DAMPING_FOR_FEW_ROWS = 0.01, 0.1
_BLOCK = 64


@dataclass(frozen=True)
class ActivationCoding:
    """codes = round(x / factors / scale) + zero_point"""

    factors: Floats
    scale: np.float32
    zero_point: np.uint8


@dataclass(frozen=True)
class WeightCoding:
    """weights = codes * scales, along the layer's output axis"""

    codes: NDArray[np.int8]
    scales: Floats


def _nonzero(scales: Any) -> Floats:
    return np.where(scales >= np.finfo(np.float32).tiny, scales, 1).astype(np.float32)


class _Tail:
    """How far each channel may reach on one side of zero. Past its largest value, the tail is taken as exponential."""

    def __init__(self, extremes: Floats) -> None:
        self.peak = extremes.max(axis=0)
        own = extremes.std(axis=0, ddof=1) if len(extremes) > 1 else _LONE_SPREAD * self.peak
        # A channel that was quiet on this data may wake up on other data, as much as its neighbours vary.
        self.spread = np.hypot(own, np.quantile(own, _SHARED_SPREAD))

    def clipped(self, limits: Floats) -> Floats:
        """The squared error that these limits would cause, on as much data again."""
        return np.asarray(self.spread**2 * np.exp(np.minimum(self.peak - limits, 0) / _nonzero(self.spread)))


def _weight_error(matrices: Floats, factors: Floats, squares: NDArray[Any], largest_code: int) -> float:
    by_group = factors.reshape(len(matrices), 1, -1)
    steps = (np.abs(matrices).max(axis=3) * by_group).max(axis=2) / largest_code
    energy = (squares.reshape(by_group.shape) / by_group**2).sum(axis=2) * matrices.shape[3]
    return _UNCOMPENSATED * float((steps**2 / 12 * energy).sum())


def code_activation(ranges: Ranges, readers: Sequence[Layer], largest_code: int) -> ActivationCoding:
    """Takes the strength and the headroom with the least squared error in the readers' outputs. The estimate has three
    parts: rounding the activation, clipping it on data not yet seen, and rounding the weights."""
    matrices = [layer.matrices() for layer in readers]
    gains = np.sum([np.square(each).sum(axis=(1, 3)).ravel() for each in matrices], axis=0)
    below, above = (_Tail(extremes[: ranges.examples]) for extremes in (-ranges.low, ranges.high))
    reach = np.maximum(*(tail.peak + tail.spread for tail in (below, above)))
    reach = np.maximum(reach / (reach.max() or 1), _LEAST_REACH)
    choices = []
    for strength in _STRENGTHS:
        factors = reach**strength
        of_weights = sum(_weight_error(each, factors, ranges.squares, largest_code) for each in matrices)
        for headroom in _HEADROOMS:
            down, up = (headroom * (tail.peak / factors).max() for tail in (below, above))
            scale = np.float32(_nonzero((down + up) / _STEPS).item())
            rounding = (scale * factors) ** 2 / 12 * ranges.nonzeros
            clipping = below.clipped(down * factors) + above.clipped(up * factors)
            coding = ActivationCoding(factors, scale, np.uint8(np.round(down / scale)))
            choices.append((float((rounding + clipping) @ gains) + of_weights, coding))
    return min(choices, key=lambda choice: choice[0])[1]


def _round_with_compensation(weights: Floats, gram: Floats, rows: int, largest_code: int) -> Floats:
    """`weights` are [depth, outputs], in steps. With gram = L L', the error is |L' (codes - weights)|. From the last
    row to the first, each is rounded to cancel its own term of that: Babai's nearest plane, which is what GPTQ does."""
    energy = gram.diagonal()
    order = np.argsort(energy, kind="stable")  # The loudest go first, while the most others can make up for them.
    gram, weights = gram[np.ix_(order, order)].astype(np.float64), weights[order]
    # Few rows show correlations that are not there.
    damping = _LEAST_DAMPING + _DAMPING_FOR_FEW_ROWS * len(gram) / max(rows, 1)
    gram[np.diag_indices_from(gram)] += damping * (energy[order] + _nonzero(np.median(energy)))
    lower = np.linalg.cholesky(gram)
    feedback = np.ascontiguousarray((lower / lower.diagonal()).T, np.float32)
    codes, errors = np.zeros_like(weights), np.zeros_like(weights)
    for end in range(len(weights), 0, -_BLOCK):
        start = max(end - _BLOCK, 0)
        targets = weights[start:end] + feedback[start:end, end:] @ errors[end:]
        for row in reversed(range(start, end)):
            target = targets[row - start] + feedback[row, row + 1 : end] @ errors[row + 1 : end]
            codes[row] = np.rint(target).clip(-largest_code, largest_code)
            errors[row] = weights[row] - codes[row]
    return codes[np.argsort(order)]


def code_weights(layer: Layer, factors: Floats, gram: Gram, largest_code: int) -> WeightCoding:
    matrices = layer.matrices()
    groups, outputs, _, window = matrices.shape
    factors = np.repeat(factors, window).reshape(groups, 1, -1)
    matrices = matrices.reshape(groups, outputs, -1) * factors
    scales = _nonzero(np.abs(matrices).max(axis=2, keepdims=True) / largest_code)
    grams = gram.total() / factors / factors.swapaxes(1, 2)
    codes = [
        _round_with_compensation(np.ascontiguousarray(steps.T), each, gram.rows, largest_code).T
        for steps, each in zip(matrices / scales, grams, strict=True)
    ]
    return WeightCoding(layer.from_matrices(np.array(codes, np.int8)), scales.ravel())


def code_table(layer: Layer) -> WeightCoding:
    scales = _nonzero(np.abs(layer.weights).max(axis=1, keepdims=True) / np.iinfo(np.int8).max)
    return WeightCoding(np.rint(layer.weights / scales).astype(np.int8), scales)
