"""Where a run's figures go: a progress bar, JSON lines and TensorBoard."""

from __future__ import annotations

import contextlib
import json
import math
import os
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ferrule._errors import OptionError

PathLike = str | os.PathLike[str]


class TrainingLog(contextlib.ExitStack):
    def __init__(self, lines: PathLike | None, tensorboard: PathLike | None, progress: bool | None) -> None:
        super().__init__()
        self._progress = progress
        self._bar: Any = None
        self._events: Any = None
        self._lines = None
        if tensorboard is not None:
            try:
                from tensorboard.summary.writer.event_file_writer import EventFileWriter
            except ImportError:
                raise OptionError("`tensorboard` needs the package of that name: pip install tensorboard") from None
            self._events = self.enter_context(contextlib.closing(EventFileWriter(os.fspath(tensorboard))))
        if lines is not None:
            Path(lines).parent.mkdir(parents=True, exist_ok=True)
            self._lines = self.enter_context(Path(lines).open("ab", buffering=0))  # noqa: SIM115
        self.callback(self._close_bar)

    def start_epoch(self, label: str, done: int, total: int | None) -> None:
        from tqdm import tqdm

        self._close_bar()
        self._bar = tqdm(
            desc=label,
            initial=done,
            total=total,
            unit="batch",
            disable=None if self._progress is None else not self._progress,
        )

    def advance(self, loss: float) -> None:
        self._bar.set_postfix(loss=loss, refresh=False)
        self._bar.update()

    def write(self, step: int, epoch: int, figures: Mapping[str, float], show: bool = False) -> None:
        if show:
            self._bar.set_postfix(figures)
        if self._lines is not None:
            finite = {name: value if math.isfinite(value) else None for name, value in figures.items()}
            self._lines.write(json.dumps({"step": step, "epoch": epoch, **finite}).encode() + b"\n")
        if self._events is not None:
            from tensorboard.compat.proto.event_pb2 import Event

            values = [{"tag": name, "simple_value": value} for name, value in figures.items()]
            self._events.add_event(Event(wall_time=time.time(), step=step, summary={"value": values}))

    def _close_bar(self) -> None:
        if self._bar is not None:
            self._bar.close()
