"""Fits the constants by which a GPU's tilings are chosen to the times that `tiling_times.py` has measured.

The formulas are those of `src/runtime/devices/cuda/choices.cpp`. What counts is the order of one product's tilings, so
most of an error that they all share is forgiven, and slow tilings weigh little.
"""

from __future__ import annotations

import argparse
import json
import math
import re
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np
from scipy.optimize import least_squares

HEADER = Path(__file__).parent.parent / "src/runtime/devices/cuda/cost_model.hpp"
CONSTANT = re.compile(r"(?<=constexpr double )(\w+) = ([\d.e-]+);")
# These times are taken with warm caches, which flatter some tilings, so constants are held near their present values.
INERTIA = 0.1
SHARED_ERROR_FORGIVEN = 0.8
SHARPNESS = 30


def soft_max(a: float, b: float) -> float:
    return math.cbrt(a**3 + b**3)


@dataclass
class Estimate:
    kind: str
    epilogue: int
    extents: list[int]
    name: str
    sms: int

    def __post_init__(self) -> None:
        self.rows, self.columns, self.stages, self.blocks, self.split = map(int, re.findall(r"\d+", self.name))
        self.style = re.findall("[bfncp]", self.name)[0]
        self.area = self.rows * self.columns / 16384
        together = self.blocks if self.style in "cp" else 1
        tiles = self.extents[0] * math.ceil(self.extents[1] / self.rows / together) * together
        if not self.is_attention:
            tiles *= math.ceil(self.extents[2] / self.columns)
        self.load = tiles * self.split / (self.sms * (0.91 if self.split > 2 else 1))

    @property
    def is_attention(self) -> bool:
        return self.kind in ("attention", "causal")

    def steps(self, terms: int) -> int:
        return math.ceil(math.ceil(math.prod(self.extents[3:]) / terms) / self.split)

    def microseconds(self, c: Any) -> float:
        if self.is_attention:
            return self.attention(c)
        formulas = {"b": self.block_per_tile, "f": self.few_rows, "n": self.few_columns}
        return formulas.get(self.style, self.persistent)(c)

    def block_per_tile(self, c: Any) -> float:
        rounds = 0.7 * math.ceil(self.load) + 0.3 * max(self.load, 1)
        decoding = c.tile_decoding if self.kind == "quantized" else 1
        step = (self.rows + self.columns) * c.tile_step_per_line * decoding
        end = self.area * (c.tile_end_per_area + c.tile_end_per_cost * self.epilogue)
        merge = (self.split > 1) * (self.area * c.tile_merge_per_area + c.tile_merge)
        start = c.tile_start + (self.split > 1) * (c.tile_split_start + c.tile_start_per_split * self.split)
        latency = c.tile_step_latency + c.tile_ring_latency / (self.stages - 1) + self.area * c.tile_latency_per_area
        waiting = math.ceil(self.load / self.blocks) * (start + self.steps(64) * latency * decoding)
        return soft_max(rounds * (self.steps(64) * step + end + merge), waiting)

    def persistent(self, c: Any) -> float:
        gain, start = (0.99, c.persistent_start + 0.4) if self.blocks > 1 else (1, c.persistent_start)
        lines = self.rows + self.columns
        step = soft_max(self.area * c.persistent_step_per_area, lines * c.persistent_step_per_line)
        step += lines * c.persistent_crowded_line * min(self.load, 4) / 4
        step *= c.persistent_turns if self.style == "p" else 1
        step *= gain
        step = soft_max(
            step, {"gathered": c.persistent_gathering, "quantized": c.persistent_decoding}.get(self.kind, 0)
        )
        products, rounds = self.steps(64) * step, math.ceil(self.load)
        end = self.area * (c.persistent_end_per_area + c.persistent_end_per_cost * self.epilogue)
        if self.style == "c":
            return float(start + rounds * (products + end))
        alone = end * c.persistent_end_alone
        return float(start + products + alone + (rounds - 1) * max(products, (products + alone) / 2))

    def few_rows(self, c: Any) -> float:
        step = self.columns * c.few_step_per_column + self.rows * c.few_step_per_row + self.area * c.few_step_per_area
        busy = math.ceil(self.load) * (c.few_block + self.steps(256) * step)
        waiting = math.ceil(self.load / self.blocks) * self.steps(256) * c.few_step_latency
        return float(c.few_start + c.few_start_per_split * self.split + busy + waiting)

    def few_columns(self, c: Any) -> float:
        steps, rounds = self.steps(64), math.ceil(self.load)
        end = self.columns * (c.narrow_end_per_column + c.narrow_end_per_cost * self.epilogue)
        busy = rounds * (steps * (c.narrow_step + c.narrow_step_per_column * self.columns) + end)
        waiting = math.ceil(self.load / self.blocks) * (c.narrow_pass + steps * c.narrow_step_latency)
        weights = rounds * steps * self.columns * c.narrow_weights
        return float(c.narrow_start + weights + self.rows / 256 * soft_max(busy, waiting))

    def attention(self, c: Any) -> float:
        keys: float = math.ceil(self.extents[3] / self.columns) * self.columns
        if self.kind == "causal":
            keys = (keys + self.rows) / 2
        products = 2 * (self.extents[2] + self.extents[4]) * c.attention_per_byte
        rows = math.ceil(self.load) * self.rows / 16384
        if self.style == "b":
            score = products * c.attention_not_persistent_bytes + c.attention_exponential * c.attention_not_persistent
            score *= c.attention_alone if self.load <= 1 else 1
            return float(c.attention_start + rows * (keys + c.attention_block_keys) * score)
        score = products + c.attention_exponential * (c.attention_three_consumers if self.rows > 128 else 1)
        keys += c.attention_persistent_keys + (self.kind == "causal") * c.attention_masked_keys * self.rows / 128
        return float(c.attention_persistent_start + rows * keys * score)


@dataclass
class Record:
    estimates: list[Estimate]
    times: Any

    def predicted(self, constants: Any) -> Any:
        return np.array([each.microseconds(constants) for each in self.estimates])

    def errors(self, constants: Any) -> Any:
        predicted = self.predicted(constants)
        errors, weights = np.log(predicted / self.times), (self.times.min() / self.times) ** 3
        # The loss of the choice, made smooth: tilings that are predicted to be nearly the best may be chosen too.
        chances = (predicted.min() / predicted) ** SHARPNESS
        loss = np.average(self.times / self.times.min() - 1, weights=chances)
        return np.append(
            weights * (errors - SHARED_ERROR_FORGIVEN * np.average(errors, weights=weights)), np.sqrt(2 * loss)
        )

    def loss(self, constants: Any) -> float:
        """How much slower the chosen tiling is than the best."""
        return float(self.times[self.predicted(constants).argmin()] / self.times.min() - 1)


def report(title: str, records: list[Record], constants: Any) -> None:
    print(title)
    for kind in dict.fromkeys(record.estimates[0].kind for record in records):
        losses = [record.loss(constants) for record in records if record.estimates[0].kind == kind]
        print(
            f"  {kind:<10} {len(losses):4} choices lose {np.mean(losses):.1%} on average, and at most {max(losses):.0%}"
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("times", type=Path)
    parser.add_argument("--write", action="store_true", help=f"the constants to {HEADER.name}")
    arguments = parser.parse_args()
    measured = json.loads(arguments.times.read_text())
    records = [
        Record(
            [Estimate(each["kind"], each["epilogue"], each["extents"], name, measured["sms"]) for name in each["us"]],
            np.array(list(each["us"].values())),
        )
        for each in measured["all"]
    ]
    present = {name: float(value) for name, value in CONSTANT.findall(HEADER.read_text())}

    def constants_at(growth: Any) -> Any:
        return SimpleNamespace(
            **{name: present[name] * math.exp(each) for name, each in zip(present, growth, strict=True)}
        )

    def errors(growth: Any) -> Any:
        return np.concatenate([INERTIA * growth, *(record.errors(constants_at(growth)) for record in records)])

    unchanged = np.zeros(len(present))
    fitted = constants_at(least_squares(errors, unchanged, max_nfev=25).x)
    report("At present", records, constants_at(unchanged))
    report("Fitted", records, fitted)
    if arguments.write:
        HEADER.write_text(CONSTANT.sub(lambda each: f"{each[1]} = {getattr(fitted, each[1]):.3g};", HEADER.read_text()))


if __name__ == "__main__":
    main()
