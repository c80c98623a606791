"""A module or an exported program as a trainer's model, and the way back for the weights that it has trained."""

from __future__ import annotations

import functools
import inspect
import os
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from numpy.typing import NDArray

from ferrule._errors import ModelError
from ferrule._native import Graph
from ferrule._torch.export import graph_of, memory_of
from ferrule._torch.layout import to_torch
from ferrule._torch.modules import program_of
from ferrule._training.batches import TARGET_KEYS


def _without_target(module: Any, batch: Any) -> Any:
    """The example may be a whole batch, in any of the forms that `fit` takes."""
    if isinstance(batch, Mapping):
        return {name: each for name, each in batch.items() if name not in TARGET_KEYS}
    if not isinstance(batch, tuple | list):
        return batch
    if len(batch) == 2 and isinstance(batch[0], Mapping | tuple | list):
        return batch[0]
    kinds = [each.kind for each in inspect.signature(module.forward).parameters.values()]
    is_one_too_many = inspect.Parameter.VAR_POSITIONAL not in kinds and len(batch) == len(kinds) + 1
    return batch[:-1] if is_one_too_many else batch


def graph_to_train(source: Any, example_inputs: Any, *, has_target: bool) -> Graph:
    if isinstance(source, torch.nn.Module) and has_target:
        example_inputs = _without_target(source, example_inputs)
    has_modes = isinstance(source, torch.nn.Module) and any(part.training for part in source.modules())
    in_evaluation = functools.partial(_program_in_evaluation_mode, source, example_inputs) if has_modes else None
    return graph_of(program_of(source, example_inputs), trains=True, in_evaluation=in_evaluation)


def _program_in_evaluation_mode(module: Any, example_inputs: Any) -> Any:
    modes = {part: part.training for part in module.modules()}
    try:
        return program_of(module.eval(), example_inputs)
    finally:
        for part, mode in modes.items():
            part.training = mode


def save_module(module: Any, trained: Mapping[str, NDArray[Any]], folder: Path) -> None:
    """In the module's own format if it has one, and otherwise its state as model.safetensors. It stays as it is."""
    state = module.state_dict()
    new = {memory_of(state[name]): to_torch(array, state[name].dtype) for name, array in trained.items()}
    state = {
        name: new.get(memory_of(each), each) if isinstance(each, torch.Tensor) else each for name, each in state.items()
    }
    folder.mkdir(parents=True, exist_ok=True)
    if hasattr(module, "save_pretrained") and not type(module).__module__.startswith("diffusers"):
        module.save_pretrained(os.fspath(folder), state_dict=state)
        _save_tokenizer(module, folder)
        return
    try:
        from safetensors.torch import save_file
    except ImportError:
        raise ModelError("saving a module needs safetensors: pip install safetensors") from None
    save_file(
        {name: each.cpu().clone(memory_format=torch.contiguous_format) for name, each in state.items()},
        folder / "model.safetensors",
    )


def _save_tokenizer(module: Any, folder: Path) -> None:
    """That of the model that it was loaded from, so that the folder is complete. An adapter goes by its base's."""
    origin = getattr(module, "name_or_path", "")
    if not origin or getattr(module, "main_input_name", "") != "input_ids" or (folder / "adapter_config.json").exists():
        return
    import transformers

    try:
        transformers.AutoTokenizer.from_pretrained(origin).save_pretrained(folder)
    except (OSError, ValueError) as error:
        warnings.warn(f"{folder} has no tokenizer, since that of {origin} did not load: {error}", stacklevel=4)
