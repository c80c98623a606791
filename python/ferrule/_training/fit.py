"""The loop of `Trainer.fit`: epochs, validation, early stopping, checkpoints and signals."""

from __future__ import annotations

import contextlib
import itertools
import math
import signal
import threading
import warnings
from collections.abc import Callable, Iterator, Sized
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ferrule import _native
from ferrule._errors import InputError, OptionError
from ferrule._training.batches import Batch, Data, Prefetcher, batches_of, digest, random_state, set_random_state, split
from ferrule._training.log import TrainingLog

LAST = "last.safetensors"
BEST = "best.safetensors"


@dataclass
class Progress:
    """Where a run stands. A checkpoint holds it as JSON, so a new field needs a default."""

    epoch: int = 0
    batches: int = 0
    """Taken in this epoch."""
    random_state: dict[str, Any] | None = None
    """At the start of this epoch."""
    last_digest: int = 0
    loss_sum: float = 0
    """Over the batches since the last record."""
    losses: int = 0
    step_losses: list[float] = field(default_factory=list)
    best: float | None = None
    validations_since_best: int = 0
    history: list[dict[str, float]] = field(default_factory=list)


@dataclass
class Fit:
    trainer: _native.Trainer
    job: _native.Job | None
    evaluate: Callable[[Data], dict[str, float]]
    save: Callable[[Path, Progress], None]
    log: TrainingLog
    progress: Progress
    train: Data
    validation: Data | None
    epochs: int
    max_steps: int | None
    checkpoints: Path | None
    save_every: int | None
    validate_every: int | None
    monitor: str
    maximize: bool
    patience: int | None
    min_delta: float
    prefetch: int

    def __post_init__(self) -> None:
        self._inputs = [info.name for info in self.trainer.inputs()]
        self._signal: int | None = None
        self._last_batch: Batch | None = None

    def run(self) -> list[dict[str, float]]:
        with self._catching_signals():
            while self.progress.epoch < self.epochs and not self._is_over():
                self._run_epoch()
            if self._signal is not None:
                self._leave()
        return self.progress.history

    def _is_over(self) -> bool:
        is_stale = self.patience is not None and self.progress.validations_since_best >= self.patience
        return is_stale or (self.max_steps is not None and self.trainer.status()[0] >= self.max_steps)

    def _run_epoch(self) -> None:
        progress = self.progress
        if progress.random_state is None:
            progress.random_state = random_state(self.train)
        set_random_state(self.train, progress.random_state)
        data = batches_of(self.train, progress.epoch)
        self.log.start_epoch(f"epoch {progress.epoch + 1}/{self.epochs}", progress.batches, _length_of(data))
        with contextlib.closing(Prefetcher(data, self.prefetch)) as batches:
            self._skip_taken(batches)
            for batch in self._saving_if_interrupted(batches):
                has_stepped = self._take(split(batch, self._inputs))
                if has_stepped and self._after_step(batches):
                    return
                # The processes of a job must agree, and can save only between optimizer steps.
                is_signalled = self._signal is not None
                if has_stepped and self.job.any(is_signalled) if self.job else is_signalled:
                    self._leave()
            batches.settle()
        if progress.batches == 0:
            raise InputError(
                f"the training data gave no batches in epoch {progress.epoch + 1}. An iterator serves only once: "
                "pass a list, a DataLoader, or a function from the epoch to its batches"
            )
        if progress.step_losses:
            self.trainer.finish_step()
            self._log_step()
        progress.epoch += 1
        progress.batches = 0
        progress.random_state = random_state(self.train)
        self._record(progress.epoch)
        self._save(LAST)

    def _saving_if_interrupted(self, batches: Prefetcher) -> Iterator[Any]:
        try:
            yield from batches
        except Exception:
            # Ctrl-C also reaches a loader's worker processes.
            if self._signal is not None and self.job is None:
                self._leave()
            raise

    def _skip_taken(self, batches: Prefetcher) -> None:
        taken = self.progress.batches
        for batch in itertools.islice(batches, max(taken - 1, 0), taken):
            self._last_batch = split(batch, self._inputs)
        is_checked = taken > 0 and (self.job is None or self.job.rank == 0)
        if is_checked and (self._last_batch is None or digest(self._last_batch) != self.progress.last_digest):
            warnings.warn(
                "the data comes in another order than before the checkpoint, so the run is not exact", stacklevel=5
            )

    def _take(self, batch: Batch) -> bool:
        """Says whether the optimizer ran."""
        loss = self.trainer.step(*batch)
        self._last_batch = batch
        self.progress.batches += 1
        self.progress.loss_sum += loss
        self.progress.losses += 1
        self.progress.step_losses.append(loss)
        self.log.advance(loss)
        return self.trainer.status()[1] == 0

    def _after_step(self, batches: Prefetcher) -> bool:
        """Says whether the run is over."""
        step = self._log_step()
        if self._is_over() or (self.validate_every and step % self.validate_every == 0):
            batches.settle()
            self._record(self.progress.epoch + 1)
        if self._is_over() or (self.save_every and step % self.save_every == 0):
            self._save(LAST)
        return self._is_over()

    def _log_step(self) -> int:
        step, _, lr, norm = self.trainer.status()
        losses = self.progress.step_losses
        figures = {"loss": sum(losses) / len(losses), "lr": lr} | ({} if norm is None else {"gradient_norm": norm})
        self.log.write(step, self.progress.epoch + 1, figures)
        losses.clear()
        return step

    def _record(self, epoch: int) -> None:
        """Validates, unless no batch has been taken since the last time."""
        progress = self.progress
        if progress.losses == 0:
            return
        figures = {"train_loss": progress.loss_sum / progress.losses}
        progress.loss_sum = progress.losses = 0
        metrics = {}
        if self.validation is not None:
            # The training data must not depend on when this ran.
            state = random_state(self.train)
            metrics = self.evaluate(self.validation)
            set_random_state(self.train, state)
        figures |= {f"validation_{name}": value for name, value in metrics.items()}
        step = self.trainer.status()[0]
        progress.history.append({"step": step, "epoch": epoch, **figures})
        self.log.write(step, epoch, figures, show=True)
        if not metrics:
            return
        if self.monitor not in metrics:
            self._save(LAST)
            raise OptionError(f"`monitor` is {self.monitor!r}, and the metrics are: {', '.join(metrics)}")
        value = metrics[self.monitor]
        progress.validations_since_best += 1
        if math.isnan(value):
            return
        if progress.best is None or (value - progress.best) * (1 if self.maximize else -1) > self.min_delta:
            progress.best, progress.validations_since_best = value, 0
            self._save(BEST)

    def _save(self, name: str) -> None:
        if self.checkpoints is None:
            return
        if self._last_batch is not None:
            self.progress.last_digest = digest(self._last_batch)
        self.save(self.checkpoints / name, self.progress)

    def _leave(self) -> None:
        self._save(LAST)
        raise KeyboardInterrupt if self._signal == signal.SIGINT else SystemExit(128 + signal.SIGTERM)

    @contextlib.contextmanager
    def _catching_signals(self) -> Iterator[None]:
        """The first Ctrl-C or SIGTERM waits for the batch to end. A second one does not."""

        def restore() -> None:
            for number, handler in earlier.items():
                signal.signal(number, handler)

        def note(number: int, _: object) -> None:
            self._signal = number
            restore()

        can_catch = self.checkpoints is not None and threading.current_thread() is threading.main_thread()
        earlier = {number: signal.signal(number, note) for number in (signal.SIGINT, signal.SIGTERM) if can_catch}
        try:
            yield
        finally:
            restore()


def _length_of(data: object) -> int | None:
    # A DataLoader has `__len__` even over a stream.
    with contextlib.suppress(TypeError):
        return len(data) if isinstance(data, Sized) else None
    return None
