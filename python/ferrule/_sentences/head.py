"""What follows the network: pooling over the tokens, then projections, norms and activations."""

from __future__ import annotations

import posixpath
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ferrule import ops
from ferrule._compiler import compile
from ferrule._errors import ModelError
from ferrule._extras import needing_extra
from ferrule._hub import Files
from ferrule._model import Model
from ferrule._native import Graph, Value
from ferrule._options import CompileOptions
from ferrule._sentences.recipe import Step

Floats = NDArray[np.float32]
Mask = NDArray[np.bool_]

# By their classes in torch.nn.
_ACTIVATIONS: dict[str, Callable[[Value], Value]] = {
    "Identity": lambda x: x,
    "Tanh": ops.tanh,
    "Sigmoid": ops.sigmoid,
    "ReLU": ops.relu,
    "LeakyReLU": ops.leaky_relu,
    "ELU": ops.elu,
    "GELU": ops.gelu,
    "SiLU": ops.silu,
    "Mish": ops.mish,
    "Softplus": ops.softplus,
    "Softmax": ops.softmax,
}
# The least length that torch.nn.functional.normalize divides by.
_LEAST_NORM = 1e-12


def _weighted_sum(tokens: Floats, weights: NDArray[Any], power: float = 1) -> Floats:
    """Over the sum of the weights to that power."""
    weights = weights.astype(np.float32)
    total = np.maximum(weights.sum(axis=1, keepdims=True), 1)
    return np.asarray(np.einsum("rt,rtw->rw", weights, tokens) / total**power)


def _last_token(tokens: Floats, mask: Mask) -> Floats:
    last = mask.shape[1] - 1 - mask[:, ::-1].argmax(axis=1)
    return np.where(mask.any(axis=1, keepdims=True), tokens[np.arange(len(mask)), last], 0)


# In the order that they are joined in, each with its switch in older files.
_POOLINGS: dict[str, tuple[str, Callable[[Floats, Mask], Floats]]] = {
    "cls": ("cls_token", lambda tokens, mask: tokens[np.arange(len(mask)), mask.argmax(axis=1)]),
    "max": ("max_tokens", lambda tokens, mask: tokens.max(axis=1, where=mask[..., None], initial=-np.inf)),
    "mean": ("mean_tokens", _weighted_sum),
    "mean_sqrt_len_tokens": ("mean_sqrt_len_tokens", lambda tokens, mask: _weighted_sum(tokens, mask, 0.5)),
    "weightedmean": (
        "weightedmean_tokens",
        lambda tokens, mask: _weighted_sum(tokens, mask * np.arange(1, mask.shape[1] + 1)),
    ),
    "lasttoken": ("lasttoken", _last_token),
}


class Pooling:
    def __init__(self, settings: dict[str, Any], model_name: str) -> None:
        switched_on = [mode for mode, (switch, _) in _POOLINGS.items() if settings.get(f"pooling_mode_{switch}")]
        modes = settings.get("pooling_mode") or switched_on or "mean"
        self.modes: list[str] = [modes] if isinstance(modes, str) else modes
        if unknown := [mode for mode in self.modes if mode not in _POOLINGS]:
            raise ModelError(f"{model_name} has the pooling mode {unknown[0]}. Supported are {', '.join(_POOLINGS)}")
        self.includes_prompt: bool = settings.get("include_prompt", True)

    def __call__(self, tokens: Floats, mask: Mask) -> Floats:
        return np.concatenate([_POOLINGS[mode][1](tokens, mask) for mode in self.modes], axis=1)


def _activate(x: Value, path: str, files: Files) -> Value:
    name = path.rpartition(".")[2]
    if not path.startswith("torch.") or name not in _ACTIVATIONS:
        raise ModelError(f"{files.name} has the activation {path}. Supported are torch.nn's {', '.join(_ACTIVATIONS)}")
    return _ACTIVATIONS[name](x)


def _weights_of(step: Step, files: Files) -> dict[str, Floats]:
    pickled, safe = (posixpath.join(step.folder, name) for name in ("pytorch_model.bin", "model.safetensors"))
    if pickled in files.paths and safe not in files.paths:
        try:
            import torch
        except ImportError as error:
            raise ModelError(f"{files.name}: only PyTorch can read {pickled}: pip install torch") from error
        tensors = torch.load(files.path(pickled), map_location="cpu", weights_only=True)
        return {name: tensor.float().numpy() for name, tensor in tensors.items()}
    with needing_extra("llm"):
        import safetensors.numpy
    try:
        return {name: array.astype(np.float32) for name, array in safetensors.numpy.load_file(files.path(safe)).items()}
    except safetensors.SafetensorError as error:
        raise ModelError(f"{files.name}: cannot read {safe}: {error}") from None


def _dense(x: Value, step: Step, files: Files) -> Value:
    weights, constant = _weights_of(step, files), x.graph.constant
    y = x @ constant(weights["linear.weight"].T)
    if step.settings.get("bias", True):
        y = y + constant(weights["linear.bias"])
    y = _activate(y, step.settings.get("activation_function", "torch.nn.Tanh"), files)
    if not step.settings.get("use_residual"):
        return y
    return y + (x if x.shape[1] == y.shape[1] else x @ constant(weights["residual.weight"].T))


def _layer_norm(x: Value, step: Step, files: Files) -> Value:
    weights = _weights_of(step, files)
    return ops.layer_norm(x) * x.graph.constant(weights["norm.weight"]) + x.graph.constant(weights["norm.bias"])


_LAYERS: dict[str, Callable[[Value, Step, Files], Value]] = {
    "Dense": _dense,
    "LayerNorm": _layer_norm,
    "Normalize": lambda x, *_: x / ops.maximum(ops.sqrt(ops.sum(x * x, 1, keepdims=True)), _LEAST_NORM),
    "Dropout": lambda x, *_: x,
}


def check_layers(steps: Sequence[Step], files: Files) -> None:
    for step in steps:
        if step.kind not in _LAYERS:
            raise ModelError(
                f"{files.name} has a {step.kind} module. After Pooling, supported are {', '.join(_LAYERS)}"
            )
        ends = (step.settings.get(f"module_{end}_name") for end in ("input", "output"))
        if other := [name for name in ends if name not in (None, "sentence_embedding", "scores")]:
            raise ModelError(f"{files.name} applies a {step.kind} module to {other[0]}, which is not supported")


def compile_layers(steps: Sequence[Step], activation: str, width: int, files: Files, options: CompileOptions) -> Model:
    """From x[rows, width] to y. They are tiny beside the network, so they stay in f32 on the CPU."""
    graph = Graph("head")
    x = graph.input("x", ["rows", width])
    for step in steps:
        try:
            x = _LAYERS[step.kind](x, step, files)
        except KeyError as error:
            raise ModelError(f"{files.name}: the weights in {step.folder} lack {error}") from None
    graph.output("y", _activate(x, activation, files))
    return compile(graph, CompileOptions(threads=options.threads, cache_dir=options.cache_dir))
