"""Loading a language model, and generating with it."""

from __future__ import annotations

import fnmatch
import functools
import glob
import json
import operator
import os
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypedDict, Unpack

import numpy as np
from numpy.typing import NDArray

from ferrule import _native
from ferrule._compiler import _prepare
from ferrule._errors import InputError, ModelError, OptionError
from ferrule._extras import needing_extra
from ferrule._hub import Repository, hub_name
from ferrule._model import Model
from ferrule._options import CompileOptions, resolve
from ferrule._records import Report

if TYPE_CHECKING:
    from ferrule.llm._text.tokenizer import Tokenizer

_HUB_FILES = ["*.json", "model*.safetensors", "chat_template.jinja"]


class Sampling(TypedDict, total=False):
    """The keywords of every method that generates."""

    max_tokens: int
    """256 by default. Generation also ends at a stop token, and at the end of the context."""
    temperature: float
    """0, the default, always takes the likeliest token."""
    top_k: int
    top_p: float
    seed: int | None
    stop_tokens: Iterable[int] | None
    """By default the model's own."""


@dataclass(frozen=True)
class Statistics:
    prompt_tokens: int = 0
    computed_prompt_tokens: int = 0
    """The others were in a cache, or shared with another prompt."""
    generated_tokens: int = 0
    drafts: int = 0
    accepted_drafts: int = 0
    prefill_seconds: float = 0
    decode_seconds: float = 0


def _token_list(tokens: Iterable[int]) -> list[int]:
    try:
        return np.array([operator.index(token) for token in tokens], np.int64).tolist()  # type: ignore[no-any-return]
    except (TypeError, OverflowError) as error:
        raise InputError(f"token ids must be a flat sequence of integers: {error}") from None


class LanguageModel:
    """A compiled model with its caches. It does one job at a time: a new one ends the generation before it."""

    def __init__(self, native: _native.LanguageModel) -> None:
        self._native = native
        self._description = json.loads(native.description())
        self._generation: _native.Generation | None = None
        self.architecture: str = self._description["architecture"]
        self.vocabulary: int = self._description["vocabulary"]
        self.context: int = self._description["context"]
        self.stop_tokens: tuple[int, ...] = tuple(self._description["stop_tokens"])
        self._model = Model(native.model())

    @functools.cached_property
    def _tokenizer(self) -> Tokenizer:
        with needing_extra("llm"):
            from ferrule.llm._text.tokenizer import Tokenizer
        return Tokenizer(self._description["tokenizer"], self.architecture)

    @property
    def report(self) -> Report:
        return self._model.report

    @property
    def statistics(self) -> Statistics:
        """Of the latest generation, so far."""
        return Statistics(*self._generation.statistics()) if self._generation else Statistics()

    def encode(self, text: str) -> list[int]:
        """With the token that starts a text, if the model wants one."""
        return self._tokenizer.encode(text)

    def decode(self, tokens: Iterable[int]) -> str:
        """Leaves out special tokens."""
        ids = _token_list(tokens)
        if wrong := [token for token in ids if not 0 <= token < self.vocabulary]:
            raise InputError(f"the token {wrong[0]} is not in the vocabulary of {self.vocabulary}")
        return "".join(self._tokenizer.stream(ids))

    def logits(self, token_ids: Iterable[int]) -> NDArray[np.float32]:
        """[tokens, vocabulary], from an empty cache."""
        return self._native.logits(_token_list(token_ids))

    def generate_tokens(self, prompt: Iterable[int], **sampling: Unpack[Sampling]) -> Iterator[int]:
        """Yields token ids as they come."""
        return (token for _, token in self._start([_token_list(prompt)], sampling))

    def generate(self, prompt: str | Iterable[int], **sampling: Unpack[Sampling]) -> Iterator[str]:
        """Yields the text that continues the prompt, as it comes."""
        tokens = self.encode(prompt) if isinstance(prompt, str) else _token_list(prompt)
        return self._tokenizer.stream(self.generate_tokens(tokens, **sampling), after=tokens)

    def chat(self, messages: Sequence[Mapping[str, Any]], **sampling: Unpack[Sampling]) -> Iterator[str]:
        """Yields the reply to messages such as `{"role": "user", "content": "Hello"}`, through the model's template.

        What a user or a tool says stays text, even if it spells a control token.
        """
        return self._tokenizer.stream(self.generate_tokens(self._tokenizer.encode_chat(messages), **sampling))

    def generate_batch(self, prompts: Iterable[str | Iterable[int]], **sampling: Unpack[Sampling]) -> list[Any]:
        """Continues prompts of any lengths, `sequences` at a time. Text gives text, and token ids give a list."""
        if isinstance(prompts, str):
            raise InputError("generate_batch takes a list of prompts, not one text")
        given = list(prompts)
        tokens = [self.encode(prompt) if isinstance(prompt, str) else _token_list(prompt) for prompt in given]
        results: list[list[int]] = [[] for _ in given]
        for position, token in self._start(tokens, sampling):
            results[position].append(token)
        return [
            "".join(self._tokenizer.stream(result, after=before)) if isinstance(prompt, str) else result
            for prompt, before, result in zip(given, tokens, results, strict=True)
        ]

    def reset(self) -> None:
        """Forgets what the caches hold, so that the next prompt is computed in full."""
        self._native.reset()

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes an artifact, `.so` or `.bc`, that `load` opens. It holds the tokenizer too."""
        self._model.save(path)

    def _start(self, prompts: list[list[int]], sampling: Sampling) -> Iterator[tuple[int, int]]:
        if unknown := [name for name in sampling if name not in Sampling.__annotations__]:
            raise OptionError(f"generation has no '{unknown[0]}'. It takes {', '.join(Sampling.__annotations__)}")
        seed, stops = sampling.get("seed"), sampling.get("stop_tokens")
        self._generation = generation = self._native.generate(
            prompts,
            sampling.get("max_tokens", 256),
            sampling.get("temperature", 0),
            sampling.get("top_k", 0),
            sampling.get("top_p", 1),
            None if seed is None else operator.index(seed) % 2**64,
            None if stops is None else _token_list(stops),
        )
        return (token for tokens in iter(generation.next, []) for token in tokens)


def _local_path(source: str | os.PathLike[str]) -> Path:
    name = hub_name(source, ".gguf")
    if not name:
        return Path(source).expanduser()
    repository, file = Repository(name[0]), name[1]
    patterns = [re.sub(r"-\d{5}-of-", "-*-of-", glob.escape(file))] if file else _HUB_FILES
    folder = repository.fetch(path for pattern in patterns for path in fnmatch.filter(repository.paths, pattern))
    return repository.path(file) if file else folder


def _base_model_of(folder: Path) -> str | None:
    """If it holds an adapter that names one."""
    if not (file := folder / "adapter_config.json").is_file():
        return None
    try:
        base = json.loads(file.read_bytes()).get("base_model_name_or_path")
    except (ValueError, AttributeError) as error:
        raise ModelError(f"{file} is not a JSON object: {error}") from None
    return base if isinstance(base, str) else None


def load(
    source: str | os.PathLike[str],
    options: CompileOptions | None = None,
    *,
    context: int | None = None,
    sequences: int = 1,
    speculate: bool = True,
    repetition_penalty: float | None = None,
    adapter: str | os.PathLike[str] | None = None,
    progress: Callable[[float], object] | None = None,
    **fields: object,
) -> LanguageModel:
    """Compiles a GGUF file, a Hugging Face folder or name ("owner/name" or "owner/name/x.gguf"), or opens an artifact.

    `context` is the most tokens in a sequence, by default what the model was trained for, up to 4096. `sequences` is
    how many `generate_batch` runs at once. `repetition_penalty` replaces the one in the model's files, and 1 is none.
    `adapter` is the folder or name of a LoRA adapter from PEFT. Given as `source`, it loads the base model it names.
    `progress` gets the share of the weights that is ready. Other keywords are compile options. An explicit
    `precision="f32"` keeps a GPU from bf16, and quantized products from 8-bit activations.
    """
    resolved = resolve(options, fields)
    native_options = _prepare(resolved, {})
    keeps_f32 = resolved._has_precision and resolved.precision == "f32"

    def report(share: float) -> None:
        if progress:
            progress(share)

    path, adapter_path = _local_path(source), _local_path(adapter) if adapter else ""
    if not adapter and (base := _base_model_of(path)):
        path, adapter_path = _local_path(base), path
    return LanguageModel(
        _native.load_language_model(
            os.fspath(path),
            native_options,
            context or 0,
            sequences,
            speculate,
            keeps_f32,
            report,
            repetition_penalty,
            os.fspath(adapter_path),
        )
    )
