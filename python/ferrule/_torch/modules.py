"""From an `nn.Module` or a `.pt2` file to an exported program."""

from __future__ import annotations

import os
import warnings
import zipfile
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only

from ferrule._errors import ModelError
from ferrule._torch.sizes import keeping_ones_symbolic

_PLAIN_OUTPUTS = (torch.Tensor, torch.SymInt, torch.SymFloat, torch.SymBool, int, float)


def program_of(source: Any, example_inputs: Any) -> Any:
    if isinstance(source, torch.nn.Module):
        return _export_module(source, *_arguments_of(example_inputs))
    if not isinstance(source, str | os.PathLike):
        return source
    path = os.fsdecode(source)
    if not zipfile.is_zipfile(path):
        raise ModelError(f"{path} is missing, or is not a program that torch.export.save wrote")
    try:
        return torch.export.load(path)
    except (OSError, RuntimeError, ValueError, KeyError, AssertionError) as error:
        raise ModelError(f"cannot load the exported program {path}: {error}") from error


def _arguments_of(example_inputs: Any) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """From a tuple of arguments, a mapping of keywords, or the only argument."""
    if example_inputs is None:
        raise ModelError("a module is compiled by tracing one call of it. Give that call's arguments as example_inputs")
    if isinstance(example_inputs, Mapping):
        arguments, keywords = (), dict(example_inputs)
    else:
        arguments, keywords = (
            tuple(example_inputs) if isinstance(example_inputs, tuple | list) else (example_inputs,),
            {},
        )
    # A tensor that is given twice would be traced as one input.
    arguments, keywords = tree_map_only(
        (torch.Tensor, np.ndarray), lambda x: torch.as_tensor(x).detach().clone(), (arguments, keywords)
    )
    return arguments, keywords


def _export_module(module: Any, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
    """Every size that the module does not fix stays symbolic."""
    tensors = [each for each in tree_leaves((arguments, keywords)) if isinstance(each, torch.Tensor)]
    shapes = torch.export.ShapesCollection()
    for tensor in tensors:
        shapes[tensor] = dict.fromkeys(range(tensor.dim()), torch.export.Dim.AUTO)
    with module.register_forward_hook(_without_objects):
        try:
            with keeping_ones_symbolic(size for tensor in tensors for size in tensor.shape):
                return torch.export.export(module, arguments, keywords, dynamic_shapes=shapes)
        except Exception as dynamic_error:
            try:
                program = torch.export.export(module, arguments, keywords)
            except Exception as error:
                raise ModelError(f"PyTorch cannot export {type(module).__name__}: {error}") from error
            cause = str(dynamic_error).partition("\n")[0]
            warnings.warn(
                f"PyTorch can export {type(module).__name__} only for the examples' sizes: {cause}", stacklevel=4
            )
            return program


def _without_objects(_module: Any, _inputs: Any, outputs: Any) -> Any:
    """A compiled model gives only arrays, and not such things as a language model's cache."""
    return tree_map(lambda leaf: leaf if isinstance(leaf, _PLAIN_OUTPUTS) else None, outputs)
