"""From the body of a request for text to an order: prompts as tokens, and how to continue and report them."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from ferrule import _native
from ferrule.llm._language_model import LanguageModel
from ferrule.llm._replies.grammar import json_grammar
from ferrule.llm._replies.markup import ExpectedReply
from ferrule.llm._replies.reply import Schema
from ferrule.llm._sampling import Sampling, check_can_be_constrained, native_sampling, stop_strings, token_list
from ferrule.llm._server import limits
from ferrule.llm._server.errors import HttpError
from ferrule.llm._server.fields import Fields
from ferrule.llm._server.messages import take_messages, take_tools

if TYPE_CHECKING:
    from ferrule.llm._text.tokenizer import Tokenizer

_SAME_NAMES = ("temperature", "top_k", "top_p", "min_p", "seed")
_PENALTIES = ("repetition_penalty", "presence_penalty", "frequency_penalty")
_MOST_TOP_LOGPROBS = 20
_DEFAULT_COMPLETION_TOKENS = 16


@dataclass
class Order:
    sampling: _native.Sampling
    stop: tuple[str, ...]
    choices_per_prompt: int
    is_streamed: bool
    streams_usage: bool
    has_logprobs: bool
    has_token_ids: bool
    prompts: list[list[int]]
    grammar: str | None
    expected: ExpectedReply | None = None
    """For a chat."""
    most_calls: int | None = None


def _take_schema(fields: Fields) -> Schema | None:
    wanted = Fields(fields.take("response_format", dict, default={}), "response_format")
    kind, schema = wanted.take_choice("type", "text", "json_object", "json_schema"), None
    if kind == "json_object":
        schema = {"type": "object"}
    elif kind == "json_schema":
        described = wanted.take_object("json_schema")
        schema = described.take_schema("schema")
        # Every schema is followed strictly.
        described.take_all("name", "description", "strict")
        described.finish()
    wanted.finish()
    return schema


def _take_stop(fields: Fields) -> tuple[str, ...]:
    stop = stop_strings(fields.take("stop", str, list, default=None))
    fields.check_length("stop", stop, 0, limits.STOP_STRINGS)
    if any(len(each) > limits.STOP_CHARACTERS for each in stop):
        fields.refuse("stop", f"may have at most {limits.STOP_CHARACTERS} characters in a string")
    return stop


def _take_sampling(fields: Fields, max_tokens: int) -> dict[str, Any]:
    keywords = {"max_tokens": max_tokens, "temperature": 1} | fields.take_all(*_SAME_NAMES, *_PENALTIES)
    bias = fields.take("logit_bias", dict, default={})
    try:
        keywords["logit_bias"] = {int(token): value for token, value in bias.items()}
    except ValueError:
        fields.refuse("logit_bias", "must have token ids for keys")
    if fields.take("ignore_eos", bool, default=False):
        keywords["stop_tokens"] = []
    return keywords


def _order(
    fields: Fields,
    model: LanguageModel,
    prompts: list[list[int]],
    max_tokens: int,
    top_logprobs: int | None,
    grammar: str | None,
) -> Order:
    """Takes the fields that both routes have, and refuses any that are left."""
    keywords, stop = _take_sampling(fields, max_tokens), _take_stop(fields)
    if top_logprobs is not None and model._description["decoder_version"] == 1:
        raise HttpError(400, "this artifact was saved by Ferrule 0.1.0, and gives no logprobs. Save the model again")
    sampling = native_sampling(keywords | {"top_logprobs": top_logprobs or 0}, Sampling)
    if grammar is not None:
        check_can_be_constrained(keywords, stop)
        sampling.is_constrained = True
    count = fields.take_count("n", 1, limits.CHOICES // len(prompts), default=1)
    fields.take_choice("best_of", count)
    streaming = Fields(fields.take("stream_options", dict, default={}), "stream_options")
    order = Order(
        sampling,
        stop,
        count,
        is_streamed=fields.take("stream", bool, default=False),
        streams_usage=streaming.take("include_usage", bool, default=False),
        has_logprobs=top_logprobs is not None,
        has_token_ids=fields.take("return_token_ids", bool, default=False),
        prompts=prompts,
        grammar=grammar,
    )
    streaming.take_choice("include_obfuscation", False)
    streaming.finish()
    fields.finish()
    if (longest := max(map(len, prompts))) > model.context:
        message = f"the prompt has {longest} tokens, and the context holds {model.context}"
        raise HttpError(400, message, code="context_length_exceeded")
    return order


def _take_max_tokens(fields: Fields, name: str, model: LanguageModel, default: int) -> int:
    if (count := fields.take(name, int, default=default)) < 1:
        fields.refuse(name, "must be at least 1")
    return min(int(count), model.context)


def _take_prompts(fields: Fields, model: LanguageModel) -> list[list[int]]:
    given = fields.take("prompt", str, list)
    prompts = given if isinstance(given, list) and given and isinstance(given[0], str | list) else [given]
    fields.check_length("prompt", prompts, 1, limits.CHOICES)
    return [model.encode(each) if isinstance(each, str) else token_list(each, "prompt") for each in prompts]


def completion_order(fields: Fields, model: LanguageModel, has_text: bool) -> Order:
    """Without `has_text`, the model has no tokenizer."""
    fields.take_choice("echo", False)
    fields.take_choice("suffix", "")
    max_tokens = _take_max_tokens(fields, "max_tokens", model, _DEFAULT_COMPLETION_TOKENS)
    top_logprobs = fields.take_count("logprobs", 0, _MOST_TOP_LOGPROBS, default=None)
    grammar = json_grammar(_take_schema(fields))
    order = _order(fields, model, _take_prompts(fields, model), max_tokens, top_logprobs, grammar)
    if not has_text and (order.stop or order.has_logprobs or not order.has_token_ids):
        raise HttpError(400, "the model has no tokenizer, so it needs return_token_ids, and has no stop or logprobs")
    return order


def _take_variables(fields: Fields, tokenizer: Tokenizer) -> dict[str, Any]:
    variables: dict[str, Any] = fields.take("chat_template_kwargs", dict, default={})
    if (effort := fields.take("reasoning_effort", str, default=None)) is None:
        return variables
    if not tokenizer.template_mentions("reasoning_effort"):
        fields.refuse("reasoning_effort", "is not used by this model's chat template")
    return variables | {"reasoning_effort": effort}


def _take_top_logprobs(fields: Fields) -> int | None:
    count: int = fields.take_count("top_logprobs", 0, _MOST_TOP_LOGPROBS, default=0)
    if fields.take("logprobs", bool, default=False):
        return count
    return fields.refuse("top_logprobs", "needs logprobs to be true") if count else None


def chat_order(fields: Fields, model: LanguageModel) -> Order:
    tokenizer = model._tokenizer
    fields.take_choice("store", False)
    fields.take_choice("modalities", ["text"])
    fields.take_choice("service_tier", "auto", "default")
    older_limit = _take_max_tokens(fields, "max_tokens", model, model.context)
    max_tokens = _take_max_tokens(fields, "max_completion_tokens", model, older_limit)
    messages = take_messages(fields, knows_developer=tokenizer.template_mentions("developer"))
    tools, variables, schema = take_tools(fields), _take_variables(fields, tokenizer), _take_schema(fields)

    prompt, expected = tokenizer.start_chat(messages, tools.definitions, variables, schema)
    must_call = {name: expected.tools[name] for name in tools.required}
    grammar = expected.grammar(must_call=must_call, is_strict=tools.is_strict, is_parallel=tools.is_parallel)
    order = _order(fields, model, [prompt], max_tokens, _take_top_logprobs(fields), grammar)
    order.expected, order.most_calls = expected, None if tools.is_parallel else 1
    return order
