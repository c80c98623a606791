"""What calibration learns of an activation, and of the windows that a layer reads from it."""

from __future__ import annotations

import math

import numpy as np

from ferrule._quantize.layers import Floats, Layer

# Extremes are kept apart for this many parts of the data, to see how much they vary.
PARTS = 16
# About this many windows of a layer make its Gram matrix.
_GRAM_ROWS = 8192


class Ranges:
    """Of each channel."""

    def __init__(self, channels: int) -> None:
        self.low, self.high = np.zeros((2, PARTS, channels), np.float32)
        self.squares, self.nonzeros = np.zeros((2, channels))
        self.examples = 0

    def add(self, x: Floats, axis: int) -> None:
        """The first axis is taken for the examples."""
        if not x.size:
            return
        x = np.atleast_2d(np.moveaxis(x, axis, -1))
        x = x.reshape(len(x), -1, x.shape[-1])
        parts = (self.examples + np.arange(len(x))) % PARTS
        np.minimum.at(self.low, parts, x.min(axis=1))
        np.maximum.at(self.high, parts, x.max(axis=1))
        self.squares += np.einsum("erc,erc->c", x, x)
        self.nonzeros += np.count_nonzero(x, axis=(0, 1))
        self.examples += len(x)


class Gram:
    """The sum of the outer products of a sample of windows, for each group. It says which errors in weights cancel."""

    def __init__(self, layer: Layer, feeds: int) -> None:
        self._layer, self._rows_per_feed = layer, math.ceil(_GRAM_ROWS / feeds)
        self._random, self._waiting = np.random.default_rng(0), list[Floats]()
        groups, _, channels, window = layer.matrices().shape
        self._sum = np.zeros((groups, channels * window, channels * window), np.float32)
        self.rows = self.positions = 0

    def add(self, x: Floats) -> None:
        if not x.size:
            return
        windows = self._layer.windows(x)
        shape = windows.shape[: windows.ndim - self._layer.weights.ndim + 1]
        count = math.prod(shape)
        chosen = self._random.choice(count, min(count, self._rows_per_feed), replace=False)
        self._waiting.append(windows[np.unravel_index(chosen, shape)].reshape(len(chosen), len(self._sum), -1))
        self.rows += len(chosen)
        self.positions += count
        # Adding to a large matrix takes longer than the product of a few rows.
        if sum(map(len, self._waiting)) >= self._sum.shape[1] // 4:
            self.total()

    def total(self) -> Floats:
        if self._waiting:
            for total, rows in zip(self._sum, np.concatenate(self._waiting).swapaxes(0, 1), strict=True):
                total += rows.T @ rows
            self._waiting.clear()
        return self._sum
