"""`Embedder` and `Reranker`: tokenize, batch by length, run the network, pool and project."""

from __future__ import annotations

import os
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ferrule._errors import InputError, ModelError, OptionError
from ferrule._hub import open_files
from ferrule._options import CompileOptions, resolve
from ferrule._sentences.head import Floats, Pooling, check_layers, compile_layers
from ferrule._sentences.network import load_network
from ferrule._sentences.recipe import OUTPUT_OF, Recipe, Task
from ferrule._sentences.tokens import Batch, Batcher, Text

# Tokens in a batch. On a CPU, more would push the activations out of the cache.
_CPU_BATCH_TOKENS, _GPU_BATCH_TOKENS = 1024, 16384
_KNOWN_INPUTS = ("input_ids", "attention_mask", "token_type_ids", "position_ids")
_IDENTITY, _SIGMOID = "torch.nn.Identity", "torch.nn.Sigmoid"

Counts = NDArray[np.int64]


def _checked_texts(texts: Iterable[str]) -> list[str]:
    if isinstance(texts, str | bytes) or not isinstance(texts, Iterable):
        raise InputError(f"the texts must be a list of strings, not {type(texts).__name__}")
    listed = list(texts)
    for position, text in enumerate(listed):
        if not isinstance(text, str):
            raise InputError(f"text {position} must be a string, not {type(text).__name__}")
    return listed


class _TextModel:
    _default_task: Task

    def __init__(
        self,
        source: str | os.PathLike[str],
        options: CompileOptions | None = None,
        *,
        max_length: int | None = None,
        onnx: str | os.PathLike[str] | None = None,
        **fields: object,
    ) -> None:
        """`source` is a hub name or a folder. Its network is its ONNX file, or else its weights, which need PyTorch and
        transformers the first time. `onnx` is a file to use instead, such as a quantized one.

        `max_length` replaces the number of tokens at which the model cuts a text. Other keywords are compile options.
        """
        options = resolve(options, fields)
        if not (found := open_files(source)):
            raise ModelError(
                f"{source} is no folder, and no hub name such as owner/name. "
                "For a lone ONNX file, give its model's name and onnx="
            )
        files, named_file = found
        self._recipe = recipe = Recipe(files, self._default_task)
        self._check_recipe()
        self._pooling = self._pooling_of(recipe)
        layers = recipe.steps[1:] if self._pooling else recipe.steps
        check_layers(layers, files)
        self.max_length = recipe.max_length() if max_length is None else max_length
        self.prompts: dict[str, str] = dict(recipe.model_settings.get("prompts") or {})
        network = load_network(recipe, onnx or (files.onnx_path(named_file) if named_file else None), options)
        self.model = network.model
        most_tokens = _CPU_BATCH_TOKENS if options.device == "cpu" else _GPU_BATCH_TOKENS
        self._batcher = Batcher(network.tokenizer, recipe, self.max_length, most_tokens)
        self._output = self._find_output()
        # A file may leave its width symbolic. A run shows it, and that the file fits its tokenizer.
        self._pooled_width = self._pooled(next(self._batcher.batches([""], None)), 0).shape[1]
        self._layers = compile_layers(layers, self._activation(), self._pooled_width, files, options)

    def _check_recipe(self) -> None:
        raise NotImplementedError

    def _activation(self) -> str:
        return _IDENTITY

    @staticmethod
    def _pooling_of(recipe: Recipe) -> Pooling | None:
        if recipe.task == "sequence-classification":
            return None
        if not recipe.has_modules:
            is_causal = recipe.has_architecture("ForCausalLM") and recipe.config.get("is_causal", True)
            return Pooling({"pooling_mode": "lasttoken" if is_causal else "mean"}, recipe.files.name)
        if not recipe.steps or recipe.steps[0].kind != "Pooling":
            following = recipe.steps[0].kind if recipe.steps else "nothing"
            raise ModelError(f"{recipe.files.name} has {following} after its Transformer, where Pooling is needed")
        if not recipe.steps[0].settings:
            raise ModelError(
                f"{recipe.files.name} has no file {recipe.steps[0].folder}/config.json to say how it pools"
            )
        return Pooling(recipe.steps[0].settings, recipe.files.name)

    def _find_output(self) -> str:
        manifest, name = self.model.manifest, self._recipe.files.name
        inputs = [info.name for info in manifest.inputs]
        if not {"input_ids", "attention_mask"} <= set(inputs) <= set(_KNOWN_INPUTS):
            raise ModelError(
                f"{name} takes {', '.join(inputs)}. "
                f"It must take the first two of {', '.join(_KNOWN_INPUTS)}, and no others"
            )
        outputs = [info.name for info in manifest.outputs]
        wanted = [OUTPUT_OF[self._recipe.task], *(["token_embeddings"] if self._pooling else [])]
        if found := [output for output in wanted if output in outputs]:
            return found[0]
        # A masked language model's logits have the rank of token embeddings.
        if (
            len(outputs) == 1
            and outputs != ["logits"]
            and len(manifest.outputs[0].shape) == (3 if self._pooling else 2)
        ):
            return outputs[0]
        raise ModelError(f"{name} gives {', '.join(outputs)}, but no {' or '.join(wanted)}")

    def _prompt(self, prompt: str | None, name: str | None) -> str:
        if prompt is not None and name is not None:
            raise OptionError("give prompt or prompt_name, not both")
        if name is not None and name not in self.prompts:
            raise OptionError(f"the model has no prompt named {name!r}. It has: {', '.join(self.prompts) or 'none'}")
        name = name or self._recipe.model_settings.get("default_prompt_name")
        return (self.prompts.get(name or "") or "") if prompt is None else prompt

    def _feeds(self, batch: Batch) -> dict[str, NDArray[Any]]:
        return {
            info.name: batch.arrays[info.name].astype(info.dtype, copy=False) for info in self.model.manifest.inputs
        }

    def _pooled(self, batch: Batch, skipped_tokens: int) -> Floats:
        output: Floats = self.model.run(self._feeds(batch))[self._output].astype(np.float32, copy=False)
        mask = batch.arrays["attention_mask"] != 0
        mask[:, :skipped_tokens] = False
        return self._pooling(output, mask) if self._pooling else output

    def _run(self, texts: Sequence[Text], prompt: str, batch_size: int | None) -> tuple[Floats, Counts]:
        """The result for each text, and its number of tokens."""
        skips_prompt = prompt and self._pooling and not self._pooling.includes_prompt
        skipped_tokens = self._batcher.prompt_length(prompt) if skips_prompt else 0
        pooled = np.empty((len(texts), self._pooled_width), np.float32)
        lengths = np.empty(len(texts), np.int64)
        for batch in self._batcher.batches(texts, batch_size):
            lengths[batch.rows] = batch.arrays["attention_mask"].sum(axis=1)
            pooled[batch.rows] = self._pooled(batch, skipped_tokens)
        return self._layers(pooled)["y"], lengths


class Embedder(_TextModel):
    """Turns texts into vectors, as sentence-transformers does for the same model. Threads may share it."""

    _default_task = "feature-extraction"

    def _check_recipe(self) -> None:
        recipe = self._recipe
        kind = recipe.model_settings.get("model_type", "SentenceTransformer")
        if kind != "SentenceTransformer" or recipe.task != self._default_task:
            advice = ". Use ferrule.Reranker" if kind == "CrossEncoder" else ""
            raise ModelError(f"{recipe.files.name} is a {kind} for {recipe.task}, and gives no embeddings{advice}")

    @property
    def width(self) -> int:
        return int(self.encode([]).shape[1])

    def encode(
        self,
        texts: str | Iterable[str],
        *,
        prompt: str | None = None,
        prompt_name: str | None = None,
        batch_size: int | None = None,
    ) -> Floats:
        """[texts, width], or [width] for one string.

        `prompt` goes before each text. `prompt_name` takes one of `prompts` instead, such as "query". Batches are made
        by length, and `batch_size` only limits their rows.
        """
        prompt = self._prompt(prompt, prompt_name)
        listed = _checked_texts([texts] if isinstance(texts, str) else texts)
        vectors, _ = self._encode_counting(listed, prompt, batch_size)
        return vectors[0] if isinstance(texts, str) else vectors

    def _encode_counting(
        self, texts: list[str], prompt: str | None = None, batch_size: int | None = None
    ) -> tuple[Floats, Counts]:
        prompt = self._prompt(prompt, None)
        vectors, lengths = self._run([prompt + text for text in texts], prompt, batch_size)
        return np.ascontiguousarray(vectors[:, : self._recipe.model_settings.get("truncate_dim")]), lengths

    def feeds(self, texts: Iterable[str]) -> Iterator[dict[str, NDArray[Any]]]:
        """The batches that `encode` would give to `model`, as `ferrule.quantize` takes them."""
        prompt = self._prompt(None, None)
        return map(self._feeds, self._batcher.batches([prompt + text for text in _checked_texts(texts)], None))


class Reranker(_TextModel):
    """Scores how well texts answer a query, as sentence-transformers' CrossEncoder does for the same model."""

    _default_task = "sequence-classification"

    def _check_recipe(self) -> None:
        recipe = self._recipe
        has_own_head = any(step.settings.get("module_output_name") == "scores" for step in recipe.steps)
        if not has_own_head and not (
            recipe.task == self._default_task and recipe.has_architecture("ForSequenceClassification")
        ):
            architectures = ", ".join(recipe.config.get("architectures") or ["model of no named architecture"])
            raise ModelError(f"{recipe.files.name} is a {architectures}, and has no head that scores a pair of texts")

    def _activation(self) -> str:
        """Each release of sentence-transformers has kept it in another place."""
        recipe, config = self._recipe, self._recipe.config
        named = (
            recipe.model_settings.get("activation_fn")
            or config.get("sentence_transformers", {}).get("activation_fn")
            or config.get("sbert_ce_default_activation_function")
        )
        widths = [step.settings["out_features"] for step in recipe.steps if "out_features" in step.settings]
        return named or (_SIGMOID if [self._pooled_width, *widths][-1] == 1 else _IDENTITY)

    def _pairs(self, query: str, texts: Iterable[str], prompt: str) -> list[Text]:
        if not isinstance(query, str):
            raise InputError(f"the query must be a string, not {type(query).__name__}")
        return [(prompt + query, text) for text in _checked_texts(texts)]

    def score(
        self,
        query: str,
        texts: Iterable[str],
        *,
        prompt: str | None = None,
        prompt_name: str | None = None,
        batch_size: int | None = None,
    ) -> Floats:
        """[texts], where higher is better, or [texts, labels] if there are several. A prompt goes before the query."""
        prompt = self._prompt(prompt, prompt_name)
        scores, _ = self._run(self._pairs(query, texts, prompt), prompt, batch_size)
        return scores[:, 0] if scores.shape[1] == 1 else scores

    def _score_counting(self, pairs: list[tuple[str, str]]) -> tuple[Floats, Counts]:
        """For texts that answer different queries, with a model that gives one score."""
        prompt = self._prompt(None, None)
        scores, lengths = self._run([(prompt + query, text) for query, text in pairs], prompt, None)
        return scores[:, 0], lengths

    def feeds(self, query: str, texts: Iterable[str]) -> Iterator[dict[str, NDArray[Any]]]:
        """The batches that `score` would give to `model`, as `ferrule.quantize` takes them."""
        return map(self._feeds, self._batcher.batches(self._pairs(query, texts, self._prompt(None, None)), None))
