"""Builds a benchmark model in PyTorch and exports it to ONNX, with a dynamic batch and sequence."""

from __future__ import annotations

import argparse
import tempfile
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from models import EXPORTERS, MODELS, Model

# The class in `transformers`, the checkpoint, and where its configuration differs from the class's default.
TRANSFORMERS: dict[str, tuple[str, str, dict[str, int]]] = {
    "minilm": (
        "BertModel",
        "sentence-transformers/all-MiniLM-L6-v2",
        {"hidden_size": 384, "num_hidden_layers": 6, "intermediate_size": 1536},
    ),
    "bert": ("BertModel", "google-bert/bert-base-uncased", {}),
    "gpt2": ("GPT2Model", "openai-community/gpt2", {}),
    "vit": ("ViTForImageClassification", "google/vit-base-patch16-224", {"num_labels": 1000}),
    "whisper": ("WhisperModel", "openai/whisper-tiny", {}),
    "distilbert": ("DistilBertModel", "distilbert/distilbert-base-uncased", {}),
    "mpnet": ("MPNetModel", "sentence-transformers/all-mpnet-base-v2", {}),
    "dinov2": ("Dinov2Model", "facebook/dinov2-small", {"hidden_size": 384, "num_attention_heads": 6}),
}
TIMM_CHECKPOINTS = {"resnet18": "resnet18.a1_in1k", "resnet50": "resnet50.a1_in1k"}
TORCHVISION_NAMES = {
    "mobilenetv2": "mobilenet_v2",
    "convnext": "convnext_tiny",
    "efficientnet": "efficientnet_b0",
    "regnet": "regnet_y_1_6gf",
    "densenet": "densenet121",
}

# Trained residual branches are small beside the trunk. At full scale a random network amplifies rounding errors.
RESIDUAL_SCALE = 0.2


class Positional(torch.nn.Module):
    """Gives a `transformers` model positional inputs and one output."""

    def __init__(self, body: torch.nn.Module, model: Model) -> None:
        super().__init__()
        self.body = body
        self.model = model

    def forward(self, *inputs: torch.Tensor) -> Any:
        return self.body(**dict(zip(self.model.inputs, inputs, strict=True)))[self.model.output]


def perturb_vectors(module: torch.nn.Module) -> None:
    """Biases and scales start as zeros and ones, which exporters would fold away."""
    for parameter in module.parameters():
        if parameter.dim() == 1:
            parameter.add_(0.02 * torch.randn_like(parameter))


def calibrate_batch_norms(module: torch.nn.Module, inputs: Callable[[], tuple[torch.Tensor, ...]]) -> None:
    """Without real statistics in them, activations vanish or explode."""
    norms = [layer for layer in module.modules() if isinstance(layer, torch.nn.BatchNorm2d | torch.nn.BatchNorm3d)]
    for layer in norms:
        layer.momentum = 1.0
    if norms:
        module.train()(*inputs())


def transformer(model: Model, random_weights: bool) -> torch.nn.Module:
    import transformers

    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    class_name, checkpoint, sizes = TRANSFORMERS[model.name]
    architecture = getattr(transformers, class_name)
    arguments = {"add_pooling_layer": False} if class_name == "BertModel" else {}
    if random_weights:
        body = architecture(architecture.config_class(**sizes), **arguments)
        perturb_vectors(body)
    else:
        body = architecture.from_pretrained(checkpoint, **arguments)
    body.config.use_cache = False
    return Positional(body.encoder if model.name == "whisper" else body, model)


def random_convolutional(model: Model) -> torch.nn.Module:
    import torchvision

    module: torch.nn.Module = torchvision.models.get_model(TORCHVISION_NAMES.get(model.name, model.name))
    last_norm = {"resnet18": "bn2.weight", "resnet50": "bn3.weight"}.get(model.name, "layer_scale")
    for name, parameter in module.named_parameters():
        if name.endswith(last_norm):
            parameter.fill_(RESIDUAL_SCALE)
    perturb_vectors(module)
    calibrate_batch_norms(module, lambda: example_inputs(model, batch=4))
    return module


@torch.no_grad()
def build(model: Model, *, random_weights: bool) -> torch.nn.Module:
    """The same weights on every call. Models with no checkpoint listed here always get random ones."""
    torch.manual_seed(0)
    if model.name in TRANSFORMERS:
        module = transformer(model, random_weights)
    elif model.name in TIMM_CHECKPOINTS and not random_weights:
        import timm

        module = timm.create_model(TIMM_CHECKPOINTS[model.name], pretrained=True)
    else:
        module = random_convolutional(model)
    return module.eval().requires_grad_(False)


def example_inputs(model: Model, batch: int) -> tuple[torch.Tensor, ...]:
    return tuple(torch.from_numpy(array) for array in model.feeds(batch, 16, padded=True).values())


def write_onnx(
    module: torch.nn.Module, inputs: dict[str, torch.Tensor], output: str, exporter: str, path: Path, **settings: Any
) -> None:
    settings |= {"dynamo": True} if exporter == "dynamo" else {"dynamo": False, "opset_version": 17}
    # The model's file appears last, so an interrupted export is not mistaken for a finished one.
    with tempfile.TemporaryDirectory(dir=path.parent) as folder, warnings.catch_warnings():
        warnings.simplefilter("ignore")
        staged = Path(folder) / path.name
        torch.onnx.export(
            module,
            tuple(inputs.values()),
            str(staged),
            input_names=list(inputs),
            output_names=[output],
            verbose=False,
            **settings,
        )
        for file in sorted(Path(folder).iterdir(), key=lambda file: file == staged):
            file.replace(path.with_name(file.name))


def export(module: torch.nn.Module, model: Model, exporter: str, path: Path) -> None:
    # Exporters specialise on a size of 1, and on a mask with no zeros.
    inputs = dict(zip(model.inputs, example_inputs(model, batch=2), strict=True))
    axes = {0: "batch", 1: "sequence"} if model.is_text else {0: "batch"}
    settings: dict[str, Any]
    if exporter == "dynamo":
        shapes = tuple(axes for _ in inputs)
        settings = {"dynamic_shapes": (shapes,) if isinstance(module, Positional) else shapes}
    else:
        settings = {"dynamic_axes": dict.fromkeys((*model.inputs, model.output), axes)}
    write_onnx(module, inputs, model.output, exporter, path, **settings)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", choices=MODELS)
    parser.add_argument("exporter", choices=EXPORTERS)
    parser.add_argument("path", type=Path)
    parser.add_argument("--random-weights", action="store_true")
    arguments = parser.parse_args()
    model = MODELS[arguments.model]
    export(build(model, random_weights=arguments.random_weights), model, arguments.exporter, arguments.path)


if __name__ == "__main__":
    main()
