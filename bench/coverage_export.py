"""Exports the coverage models that have no published ONNX file."""

from __future__ import annotations

import argparse
import tempfile
import warnings
from pathlib import Path
from typing import Any

import torch

from coverage_models import MODELS
from export import RESIDUAL_SCALE, perturb_vectors

# The class in `transformers`, the checkpoint, and where its configuration differs from the class's default.
TRANSFORMERS: dict[str, tuple[str, str, dict[str, int]]] = {
    "t5": ("T5ForConditionalGeneration", "google-t5/t5-small", {}),
    "distilgpt2": ("GPT2LMHeadModel", "distilbert/distilgpt2", {"n_layer": 6}),
    "roberta": ("RobertaForMaskedLM", "FacebookAI/roberta-base", {}),
    "detr": ("DetrForObjectDetection", "facebook/detr-resnet-50", {}),
}
TORCHVISION: dict[str, tuple[str, dict[str, Any]]] = {
    "mobilenetv3": ("mobilenet_v3_large", {}),
    "convnext": ("convnext_tiny", {}),
    "swin": ("swin_t", {}),
    "fasterrcnn": ("fasterrcnn_mobilenet_v3_large_320_fpn", {"weights_backbone": None, "num_classes": 5}),
}


class ByName(torch.nn.Module):
    """Gives a `transformers` model positional inputs and outputs. Inputs named "past..." are its cache."""

    def __init__(self, body: torch.nn.Module, names: list[str]) -> None:
        super().__init__()
        self.body = body
        self.names = names

    def forward(self, *inputs: torch.Tensor) -> Any:
        from transformers import DynamicCache

        arguments = dict(zip(self.names, inputs, strict=True))
        past = [arguments.pop(name) for name in self.names if name.startswith("past")]
        if not past:
            result = self.body(**arguments)
            return tuple(result[name] for name in ("logits", "pred_boxes") if name in result)
        cache = DynamicCache()
        for layer, (keys, values) in enumerate(zip(past[::2], past[1::2], strict=True)):
            cache.update(keys, values, layer)
        logits = self.body(**arguments, past_key_values=cache, use_cache=True).logits
        return logits, *(tensor for layer in cache.layers for tensor in (layer.keys, layer.values))


def transformer(name: str, inputs: list[str], random_weights: bool) -> torch.nn.Module:
    import transformers

    transformers.logging.set_verbosity_error()
    class_name, checkpoint, sizes = TRANSFORMERS[name]
    architecture = getattr(transformers, class_name)
    if random_weights:
        body = architecture(architecture.config_class(**sizes))
        perturb_vectors(body)
    else:
        body = architecture.from_pretrained(checkpoint)
    body.config.use_cache = False
    return ByName(body, inputs)


def vision(name: str, images: torch.Tensor) -> torch.nn.Module:
    import torchvision

    architecture, arguments = TORCHVISION[name]
    module: torch.nn.Module = torchvision.models.get_model(architecture, **arguments)
    for parameter_name, parameter in module.named_parameters():
        if parameter_name.endswith("layer_scale"):
            parameter.fill_(RESIDUAL_SCALE)
    perturb_vectors(module)
    # Without real statistics in the batch norms, activations vanish or explode.
    module.eval()
    for layer in module.modules():
        if isinstance(layer, torch.nn.BatchNorm2d):
            layer.train().momentum = 1.0
    module(images)
    return module


@torch.no_grad()
def export(name: str, path: Path, random_weights: bool) -> None:
    torch.manual_seed(0)
    model = MODELS[name]
    feeds = model.feeds(*model.sizes[0])
    inputs = tuple(map(torch.from_numpy, feeds.values()))
    module = transformer(name, list(feeds), random_weights) if name in TRANSFORMERS else vision(name, inputs[0])
    with tempfile.TemporaryDirectory(dir=path.parent) as folder, warnings.catch_warnings():
        warnings.simplefilter("ignore")
        staged = Path(folder) / path.name
        torch.onnx.export(
            module.eval(),
            inputs,
            str(staged),
            input_names=list(feeds),
            dynamic_axes={key: model.axes[key.split(".")[0]] for key in feeds},
            opset_version=17,
            dynamo=False,
        )
        staged.replace(path)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", choices=[*TRANSFORMERS, *TORCHVISION])
    parser.add_argument("path", type=Path)
    parser.add_argument("--random-weights", action="store_true")
    arguments = parser.parse_args()
    export(arguments.model, arguments.path, arguments.random_weights)


if __name__ == "__main__":
    main()
