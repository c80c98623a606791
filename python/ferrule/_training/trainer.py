"""The trainer."""

from __future__ import annotations

import dataclasses
import json
import os
import reprlib
from collections.abc import Callable, Iterable, Mapping
from contextlib import closing
from numbers import Integral, Real
from pathlib import Path
from types import UnionType
from typing import Any, Literal

from numpy.typing import NDArray

from ferrule import _native
from ferrule._compiler import Source, _is_from_pytorch, _Module, _native_source, _prepare
from ferrule._errors import InputError, ModelError, OptionError
from ferrule._from_json import from_json
from ferrule._model import as_names
from ferrule._native import Job, Value
from ferrule._options import CompileOptions
from ferrule._records import KernelProfile, Report
from ferrule._training.batches import Batch, Data, Prefetcher, batches_of, named, split
from ferrule._training.fit import LAST, Fit, Progress
from ferrule._training.log import PathLike, TrainingLog
from ferrule.optim import AdamW, Optimizer

Measure = Callable[[Value, Any], Value]

# A C++ program may keep notes of its own in a checkpoint.
_NOTES = "fit "


def _checked(name: str, measure: Measure) -> Measure:
    if not callable(measure):
        raise OptionError(f"{name} must be a function of the output and the target, not {measure!r}")

    def build(output: Value, target: Value | None) -> Value:
        result: object = measure(output, target)
        if not isinstance(result, Value):
            raise ModelError(f"{name} must return a ferrule.Value, not {type(result).__name__}")
        return result

    return build


def _check_kind(kind: type | UnionType, description: str, **values: object) -> None:
    for name, value in values.items():
        if not isinstance(value, kind):
            raise OptionError(f"`{name}` must be {description}, not {reprlib.repr(value)}")


def _check_counts(least: int, **counts: object) -> None:
    for name, count in counts.items():
        if not isinstance(count, Integral) or int(count) < least:
            raise OptionError(f"`{name}` must be a whole number of at least {least}, not {count!r}")


def _given(**values: Any) -> dict[str, Any]:
    return {name: value for name, value in values.items() if value is not None}


def _check_data(**values: object) -> None:
    for name, data in values.items():
        if isinstance(data, Mapping | str) or not (isinstance(data, Iterable) or callable(data)):
            raise InputError(
                f"`{name}` must be an iterable of batches, or a function of the epoch, not {type(data).__name__}"
            )


class Trainer:
    """Trains a model with compiled programs: gradient, optimizer, evaluation and metric, each made at its first use.

    `loss` is "cross_entropy", "causal_lm", "binary_cross_entropy", "mse", "l1", "none" where the output is the loss, or
    like each of `metrics` a function that builds it from the output and the target. Both read `output`, by default the
    first. `trained` and `frozen` are patterns of weights' names, such as "encoder.*". Of a PyTorch module, which needs
    a batch as `example_inputs`, or of an exported program, only what requires gradients is trained.
    """

    _module: object = None

    def __init__(
        self,
        source: Source,
        loss: str | Measure = "cross_entropy",
        optimizer: Optimizer | None = None,
        compile_options: CompileOptions | Mapping[str, object] | None = None,
        *,
        output: str = "",
        metrics: Mapping[str, Measure] | None = None,
        accumulate: int = 1,
        clip_norm: float | None = None,
        trained: str | Iterable[str] = "*",
        frozen: str | Iterable[str] = (),
        job: Job | None = None,
        example_inputs: object = None,
    ) -> None:
        options = (
            _prepare(None, compile_options) if isinstance(compile_options, Mapping) else _prepare(compile_options, {})
        )
        _check_kind(Optimizer | None, "an optimizer from ferrule.optim", optimizer=optimizer)
        _check_kind(str, "the name of an output", output=output)
        _check_kind(Mapping | None, "a mapping from names to functions", metrics=metrics)
        _check_kind(Real | None, "a number", clip_norm=clip_norm)
        _check_kind(Job | None, "the result of ferrule.Job.join()", job=job)
        _check_counts(1, accumulate=accumulate)
        if _is_from_pytorch(source):
            from ferrule._torch.training import graph_to_train

            self._module = source if isinstance(source, _Module) else None
            source = graph_to_train(source, example_inputs, has_target=loss != "none")
            example_inputs = None
        self._trainer = _native.Trainer(
            _native_source(source, example_inputs),
            loss=loss if isinstance(loss, str) else _checked("the loss", loss),
            output=output,
            metrics={name: _checked(f"the metric {name!r}", measure) for name, measure in (metrics or {}).items()},
            optimizer=optimizer or AdamW(),
            accumulate=accumulate,
            clip_norm=None if clip_norm is None else float(clip_norm),
            trained=as_names(trained),
            frozen=as_names(frozen),
            job=job,
            compile_options=options,
        )
        self._job = job
        self._inputs = [info.name for info in self._trainer.inputs()]
        self._resumed: Progress | None = None

    @property
    def steps(self) -> int:
        """How many the optimizer has taken."""
        return self._trainer.status()[0]

    @property
    def gradient_norm(self) -> float | None:
        """Of the last optimizer step, before clipping. It is computed only with `clip_norm`."""
        return self._trainer.status()[3]

    @property
    def trained(self) -> list[str]:
        """The names of the weights that the optimizer changes."""
        return self._trainer.trained()

    def params(self) -> dict[str, NDArray[Any]]:
        """Copies of the trained weights and the running statistics."""
        return self._trainer.params()

    def reports(self) -> dict[str, Report]:
        """For each program that has been compiled."""
        return {name: from_json(Report, text) for name, text in self._trainer.reports().items()}

    def profile(self, feeds: Any, target: Any = None) -> tuple[KernelProfile, ...]:
        """Times each kernel of the gradient program, and changes nothing."""
        return self._trainer.profile(*self._batch(feeds, target))

    def step(self, feeds: Any, target: Any = None) -> float:
        """Runs one micro-batch and gives its loss. The optimizer runs after every `accumulate` of them."""
        return self._trainer.step(*self._batch(feeds, target))

    def _batch(self, feeds: Any, target: Any) -> Batch:
        """A mapping may hold its own target."""
        is_whole = target is None and isinstance(feeds, Mapping)
        return split(feeds, self._inputs) if is_whole else (named(feeds, self._inputs), target)

    def finish_step(self) -> None:
        """Runs the optimizer on the micro-batches that are pending, if any."""
        self._trainer.finish_step()

    def evaluate(self, data: Data, *, prefetch: int = 2) -> dict[str, float]:
        """The loss and each metric, as means over all of the data."""
        _check_data(data=data)
        _check_counts(0, prefetch=prefetch)
        try:
            with closing(Prefetcher(batches_of(data, 0), prefetch)) as batches:
                for batch in batches:
                    self._trainer.evaluate(*split(batch, self._inputs))
                batches.settle()
        except BaseException:
            if self._job is None:
                self._trainer.finish_evaluation()
            raise
        if not (metrics := self._trainer.finish_evaluation()):
            raise InputError(
                "the data gave nothing to evaluate. An iterator serves only once: pass a list or a DataLoader"
            )
        return metrics

    def fit(
        self,
        train: Data,
        validation: Data | None = None,
        epochs: int = 1,
        *,
        max_steps: int | None = None,
        checkpoints: PathLike | None = None,
        save_every: int | None = None,
        validate_every: int | None = None,
        monitor: str = "loss",
        mode: Literal["min", "max"] | None = None,
        patience: int | None = None,
        min_delta: float = 0,
        log: PathLike | None = None,
        tensorboard: PathLike | None = None,
        progress: bool | None = None,
        prefetch: int = 2,
    ) -> list[dict[str, float]]:
        """Trains, and gives a record of the figures after each epoch and each `validate_every` steps.

        The folder `checkpoints` gets last.safetensors after each epoch, each `save_every` steps and at Ctrl-C, and
        best.safetensors whenever the metric `monitor` improves. If it holds a last one, the run goes on from there.
        The run stops once `patience` validations in a row have not improved by `min_delta`.
        """
        _check_data(train=train, **_given(validation=validation))
        _check_counts(0, epochs=epochs, prefetch=prefetch, **_given(max_steps=max_steps))
        _check_counts(1, **_given(save_every=save_every, validate_every=validate_every, patience=patience))
        _check_kind(Real, "a number", min_delta=min_delta)
        if mode not in (None, "min", "max"):
            raise OptionError(f"`mode` must be 'min' or 'max', not {mode!r}")
        if validation is None and (patience or validate_every or monitor != "loss" or mode or min_delta):
            raise OptionError("`validate_every`, `monitor`, `mode`, `patience` and `min_delta` need validation data")
        if checkpoints is None and save_every:
            raise OptionError("`save_every` needs a folder in `checkpoints`")
        folder = None if checkpoints is None else Path(checkpoints)
        if folder is not None:
            folder.mkdir(parents=True, exist_ok=True)
            if self._resumed is None and (folder / LAST).exists():
                self.resume(folder / LAST)
        start, self._resumed = self._resumed or Progress(), None
        is_first = self._job is None or self._job.rank == 0
        with TrainingLog(log, tensorboard, progress) if is_first else TrainingLog(None, None, False) as figures:
            return Fit(
                self._trainer,
                self._job,
                evaluate=lambda data: self.evaluate(data, prefetch=prefetch),
                save=self._save,
                log=figures,
                progress=start,
                train=train,
                validation=validation,
                epochs=epochs,
                max_steps=max_steps,
                checkpoints=folder,
                save_every=save_every,
                validate_every=validate_every,
                monitor=monitor,
                maximize=mode == "max" if mode else "accuracy" in monitor,
                patience=patience,
                min_delta=min_delta,
                prefetch=prefetch,
            ).run()

    def save(self, path: PathLike) -> None:
        """Writes a checkpoint. A failure leaves an earlier file whole."""
        self._save(Path(path), self._resumed or Progress())

    def resume(self, path: PathLike) -> None:
        """Takes on a checkpoint's state. If `fit` wrote it, the next `fit` goes on from its place in the data."""
        notes = self._trainer.resume(os.fspath(path))
        self._resumed = Progress(**json.loads(notes.removeprefix(_NOTES))) if notes.startswith(_NOTES) else Progress()

    def export(self, path: PathLike, *, constants_dir: PathLike = "") -> None:
        """Writes the model for inference, as `.onnx`, or with the same options as a `.so` or `.bc` artifact.

        For a module, any other path is a folder, which gets what the module's `save_pretrained` writes.
        """
        if self._module is not None and Path(path).suffix.lower() not in (".onnx", ".so", ".bc"):
            from ferrule._torch.training import save_module

            if constants_dir:
                raise OptionError("`constants_dir` is for an artifact, and a folder holds its own weights")
            return save_module(self._module, self.params(), Path(path))
        if constants_dir and Path(path).suffix.lower() == ".onnx":
            raise OptionError("`constants_dir` is for an artifact, and an ONNX file holds its own weights")
        return self._trainer.export(os.fspath(path), os.fspath(constants_dir))

    def _save(self, path: Path, progress: Progress) -> None:
        self._trainer.save(os.fspath(path), _NOTES + json.dumps(dataclasses.asdict(progress)))
