"""Loading a language model, and generating with it."""

from __future__ import annotations

import fnmatch
import functools
import glob
import json
import os
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, Unpack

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
from ferrule.llm._replies.grammar import json_grammar
from ferrule.llm._replies.reply import Reply
from ferrule.llm._sampling import (
    Sampling,
    TextSampling,
    check_can_be_constrained,
    integer,
    native_sampling,
    number,
    stop_strings,
    token_list,
)
from ferrule.llm._streams import ChatStream, Statistics, Stream

if TYPE_CHECKING:
    from ferrule.llm._text.constraint import Constraint, Constraints
    from ferrule.llm._text.tokenizer import Tokenizer

_HUB_FILES = ["*.json", "model*.safetensors", "adapter_model.safetensors", "chat_template.jinja"]


@dataclass(frozen=True)
class Usage:
    """Of a model, at one moment."""

    running: int
    waiting: int
    pages: int
    used_pages: int
    """By running sequences. The others are free, or hold prefixes until they are needed."""
    preemptions: int
    """How often a sequence has had to give up its pages, so far."""


class LanguageModel:
    """A compiled model with its cache. Any number of threads and generations may use it, and share its steps."""

    def __init__(self, native: _native.LanguageModel) -> None:
        self._native = native
        self._description = json.loads(native.description())
        self._latest: _native.Generation | None = None
        self.architecture: str = self._description["architecture"]
        self.vocabulary: int = self._description["vocabulary"]
        self.context: int = self._description["context"]
        self.sequences: int = self._description["sequences"]
        """How many are generated at once. Others wait."""
        self.stop_tokens: tuple[int, ...] = tuple(self._description["stop_tokens"])
        self._model = Model(native.model())

    @property
    def _has_tokenizer(self) -> bool:
        return not self._description["tokenizer"].keys().isdisjoint(("tokenizer.json", "tokenizer.ggml.tokens"))

    @functools.cached_property
    def _tokenizer(self) -> Tokenizer:
        with needing_extra("llm"):
            from ferrule.llm._text.tokenizer import Tokenizer
        return Tokenizer(self._description["tokenizer"], self.architecture)

    @functools.cached_property
    def _constraints(self) -> Constraints:
        with needing_extra("llm"):
            from ferrule.llm._text.constraint import Constraints
        return Constraints(self._tokenizer, self.vocabulary, self.stop_tokens)

    @property
    def report(self) -> Report:
        return self._model.report

    @property
    def statistics(self) -> Statistics:
        """Of the generation that was started last, so far."""
        return Statistics(*self._latest.statistics()) if self._latest else Statistics()

    @property
    def usage(self) -> Usage:
        return Usage(*self._native.usage())

    def encode(self, text: str) -> list[int]:
        """With the token that starts a text, if the model wants one."""
        return self._tokenizer.encode(text)

    def decode(self, tokens: Iterable[int]) -> str:
        """Leaves out special tokens."""
        ids = token_list(tokens)
        if wrong := [token for token in ids if not 0 <= token < self.vocabulary]:
            raise InputError(f"the token {wrong[0]} is not in the vocabulary of {self.vocabulary}")
        return "".join(self._tokenizer.stream(ids))

    def logits(self, token_ids: Iterable[int]) -> NDArray[np.float32]:
        """[tokens, vocabulary], from an empty cache."""
        return self._native.logits(token_list(token_ids))

    def generate_tokens(self, prompt: Iterable[int], **sampling: Unpack[Sampling]) -> Stream[int]:
        """Yields token ids as they come."""
        return Stream(self._start([token_list(prompt)], native_sampling(sampling, Sampling)))

    def generate(self, prompt: str | Iterable[int], **sampling: Unpack[TextSampling]) -> Stream[str]:
        """Yields the text that continues the prompt, as it comes."""
        tokens = self._tokens_of(prompt)
        settings, stop, constraint = self._text_settings(sampling, json_grammar(sampling.get("json_schema")))
        reader = self._tokenizer.reader(stop, after=tokens)
        return Stream(self._start([tokens], settings), reader, constraint)

    def chat(
        self,
        messages: Sequence[Mapping[str, Any]],
        *,
        tools: Sequence[Mapping[str, Any]] | None = None,
        template_variables: Mapping[str, Any] | None = None,
        **sampling: Unpack[TextSampling],
    ) -> ChatStream:
        """Yields the reply to messages such as `{"role": "user", "content": "Hello"}`, through the model's template.

        `tools` are functions that it may call, in OpenAI's form. `template_variables` are the template's others, such
        as `enable_thinking`. What a user or a tool says stays text, even if it spells a control token.
        """
        tokenizer = self._tokenizer
        tokens, expected = tokenizer.start_chat(messages, tools, template_variables, sampling.get("json_schema"))
        settings, stop, constraint = self._text_settings(sampling, expected.grammar())

        def parse(reply: Sequence[int]) -> Reply:
            return expected.parse(tokenizer.reader(stop, keep_markers=True).read_all(reply))

        return ChatStream(self._start([tokens], settings), tokenizer.reader(stop), constraint, parse)

    def generate_batch(self, prompts: Iterable[str | Iterable[int]], **sampling: Unpack[TextSampling]) -> list[Any]:
        """Continues prompts of any lengths, `sequences` at a time. Text gives text, and token ids give a list."""
        if isinstance(prompts, str):
            raise InputError("generate_batch takes a list of prompts, not one text")
        given = list(prompts)
        tokens = [self._tokens_of(prompt) for prompt in given]
        settings, stop, constraint = self._text_settings(sampling, json_grammar(sampling.get("json_schema")))
        texts = [position for position, prompt in enumerate(given) if isinstance(prompt, str)]
        if stop and len(texts) < len(given):
            raise InputError("stop is for prompts of text. Token ids take stop_tokens")
        readers = {position: self._tokenizer.reader(stop, after=tokens[position]) for position in texts}
        constraints = [constraint.copy() for _ in given] if constraint else []
        results: list[list[Any]] = [[] for _ in given]

        generation = self._start(tokens, settings)
        try:
            for position, each in enumerate(constraints):
                each.allow_next(generation, position)
            for new in iter(generation.next, []):
                for position, token, _, _ in new:
                    results[position].append(readers[position].push(token) if position in readers else token)
                    if stop and readers[position].is_stopped:
                        generation.cancel(position)
                    elif constraints:
                        constraints[position].allow_next(generation, position, after=token)
        finally:
            generation.cancel()
        return [
            "".join(result) + readers[position].finish() if position in readers else result
            for position, result in enumerate(results)
        ]

    def reset(self) -> None:
        """Forgets the prefixes that the cache holds, so that the next prompt is computed in full."""
        self._native.reset()

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes an artifact, `.so` or `.bc`, that `load` opens. It holds the tokenizer too."""
        self._model.save(path)

    def _tokens_of(self, prompt: str | Iterable[int]) -> list[int]:
        return self.encode(prompt) if isinstance(prompt, str) else token_list(prompt)

    def _text_settings(
        self, keywords: Mapping[str, Any], grammar: str | None
    ) -> tuple[_native.Sampling, tuple[str, ...], Constraint | None]:
        settings, stop = native_sampling(keywords, TextSampling), stop_strings(keywords.get("stop"))
        if grammar is None:
            return settings, stop, None
        check_can_be_constrained(keywords, stop)
        settings.is_constrained = True
        return settings, stop, self._constraints.following(grammar)

    def _start(self, prompts: list[list[int]], settings: _native.Sampling) -> _native.Generation:
        self._latest = generation = self._native.generate(prompts, settings)
        return generation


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


def _name(keyword: str, value: object, example: str) -> str:
    if value is not None and not (isinstance(value, str) and value.isascii()):
        raise OptionError(f'{keyword} must be a name such as "{example}", not {value!r}')
    return value or ""


def load(
    source: str | os.PathLike[str],
    options: CompileOptions | None = None,
    *,
    context: int | None = None,
    sequences: int | None = None,
    cache_tokens: int | None = None,
    kv_cache_type: str | None = None,
    quantize: str | None = None,
    adapter: str | os.PathLike[str] | None = None,
    speculate: bool = True,
    repetition_penalty: float | None = None,
    progress: Callable[[float], object] | None = None,
    **fields: object,
) -> LanguageModel:
    """Compiles a GGUF file, a Hugging Face folder or name ("owner/name" or "owner/name/x.gguf"), or opens an artifact.

    `context` is the most tokens in a sequence, by default what the model was trained for, up to 4096. `sequences` is
    how many are generated at once, each with room for a whole context as far as memory allows. `cache_tokens` is the
    room of all together instead, and `kv_cache_type` is "f32", "f16", "bf16" or "q8_0".

    `quantize` rounds float weights as they are loaded, to one of llama.cpp's mixes such as "Q4_K_M", or to "FP8".
    `adapter` is the folder or name of a LoRA adapter from PEFT. Given as `source`, it loads the base model it names.
    `repetition_penalty` replaces the default in the model's files, and 1 is none. `progress` gets the share of the
    weights that is ready. Other keywords are compile options. An explicit `precision="f32"` keeps a GPU from bf16, and
    quantized products from 8-bit activations.
    """
    resolved = resolve(options, fields)
    native_options = _prepare(resolved, {})
    if sequences == 0:
        raise OptionError("sequences is 0, and must be at least 1")
    loading = _native.LoadOptions()
    for name, size in ("context", context), ("sequences", sequences), ("cache_tokens", cache_tokens):
        if size is not None:
            setattr(loading, name, integer(name, size, OptionError))
    loading.kv_cache_type = _name("kv_cache_type", kv_cache_type, "q8_0")
    loading.quantize = _name("quantize", quantize, "Q4_K_M")
    loading.speculates = bool(speculate)
    loading.keeps_f32 = resolved._has_precision and resolved.precision == "f32"
    if repetition_penalty is not None:
        loading.repetition_penalty = number("repetition_penalty", repetition_penalty, OptionError)
    if not isinstance(adapter, str | os.PathLike | None):
        raise OptionError(f"adapter must be a folder or a name, not {adapter!r}")

    def report(share: float) -> None:
        if progress:
            progress(share)

    path = _local_path(source)
    if adapter:
        loading.adapter = _local_path(adapter)
    elif base := _base_model_of(path):
        path, loading.adapter = _local_path(base), path
    return LanguageModel(_native.load_language_model(os.fspath(path), native_options, loading, report))
