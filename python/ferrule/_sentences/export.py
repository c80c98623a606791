"""A network that has only PyTorch's weights is built by transformers, and traced for every batch size and length."""

from __future__ import annotations

import inspect
from pathlib import Path
from typing import Any

import torch
import transformers

from ferrule._errors import ModelError
from ferrule._sentences.recipe import OUTPUT_OF, Recipe


class _OneOutput(torch.nn.Module):
    def __init__(self, network: Any, output: str) -> None:
        super().__init__()
        self.network, self.output = network, output

    def forward(self, input_ids: Any, attention_mask: Any, token_type_ids: Any = None) -> dict[str, Any]:
        types = {} if token_type_ids is None else {"token_type_ids": token_type_ids}
        results = self.network(input_ids=input_ids, attention_mask=attention_mask, return_dict=True, **types)
        return {self.output: results[self.output]}


def _load(auto_class: Any, folder: Path, recipe: Recipe, **settings: object) -> Any:
    try:
        return auto_class.from_pretrained(folder, trust_remote_code=False, **settings)
    except Exception as error:  # transformers, safetensors and PyTorch each have their own.
        raise ModelError(f"transformers cannot load {recipe.files.name}: {error}") from error


def load_tokenizer(folder: Path, recipe: Recipe) -> Any:
    tokenizer = _load(transformers.AutoTokenizer, folder, recipe)
    # Without a vocabulary, transformers makes a tokenizer for which every word is unknown.
    if not hasattr(tokenizer, "backend_tokenizer") or len(tokenizer) <= len(tokenizer.all_special_ids):
        raise ModelError(f"{recipe.files.name} has no tokenizer.json, nor a vocabulary to make one from")
    return tokenizer


def _load_network(folder: Path, recipe: Recipe) -> Any:
    config = _load(transformers.AutoConfig, folder, recipe)
    config.use_cache = False
    if recipe.task == "sequence-classification":
        auto_class = transformers.AutoModelForSequenceClassification
    elif type(config) in transformers.MODEL_FOR_TEXT_ENCODING_MAPPING:
        auto_class = transformers.AutoModelForTextEncoding  # Of T5, only the encoder.
    else:
        auto_class = transformers.AutoModel
    network, report = _load(auto_class, folder, recipe, config=config, dtype=torch.float32, output_loading_info=True)
    # transformers would fill these with random numbers. Token embeddings do not pass through BERT's pooler.
    is_unused = recipe.task == "feature-extraction"
    if missing := sorted(key for key in report["missing_keys"] if not (is_unused and key.startswith("pooler."))):
        raise ModelError(
            f"{recipe.files.name} lacks {len(missing)} weights of a {type(network).__name__}, such as {missing[0]}"
        )
    return network.eval()


def export_network(folder: Path, recipe: Recipe, tokenizer: Any) -> Any:
    network = _load_network(folder, recipe)
    # A size of 1, or a mask without zeros, would be traced as a special case.
    mask = torch.tensor([[1, 1, 1, 1, 1], [1, 1, 1, 0, 0]])
    inputs = {"input_ids": torch.ones_like(mask), "attention_mask": mask}
    if "token_type_ids" in {*tokenizer.model_input_names} & {*inspect.signature(network.forward).parameters}:
        inputs["token_type_ids"] = torch.zeros_like(mask)
    shapes = {name: dict.fromkeys((0, 1), torch.export.Dim.DYNAMIC) for name in inputs}
    try:
        with torch.no_grad():
            return torch.export.export(
                _OneOutput(network, OUTPUT_OF[recipe.task]).eval(), (), inputs, dynamic_shapes=shapes
            )
    except Exception as error:
        raise ModelError(f"PyTorch cannot export {recipe.files.name} for every length: {error}") from error
