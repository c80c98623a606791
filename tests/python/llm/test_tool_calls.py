"""Reasoning and tool calls in each family's markup: parsing them, and grammars that force them. No model runs."""

import functools
import json
import random

import jsonschema
import numpy as np
import pytest
from tokenizers import Tokenizer as Definition
from tokenizers import decoders, models, pre_tokenizers

import ferrule
from ferrule.llm import ToolCall
from ferrule.llm._replies.markup import ExpectedReply, Markup
from ferrule.llm._replies.reply import Reply, tools_by_name
from ferrule.llm._text.constraint import Constraints
from ferrule.llm._text.tokenizer import Tokenizer

PARAMETERS = {
    "type": "object",
    "properties": {
        "days": {"type": "integer", "minimum": 0, "maximum": 9},
        "zip": {"type": "string"},
        "unit": {"type": "string", "enum": ["C", "1"]},
        "note": {"anyOf": [{"type": "string", "maxLength": 3}, {"type": "null"}]},
        "place": {"$ref": "#/$defs/place"},
        "exact": {"type": "boolean"},
    },
    "required": ["zip", "place"],
    "additionalProperties": False,
    "$defs": {"place": {"type": "array", "items": {"type": "boolean"}, "maxItems": 2}},
}
TOOLS = [
    {"type": "function", "function": {"name": "weather", "parameters": PARAMETERS}},
    {"type": "function", "function": {"name": "now"}},
]
WEATHER, NOW = ToolCall("weather", {"zip": "123", "days": 2, "place": [True], "exact": False}), ToolCall("now", {})
ARGUMENTS = json.dumps(WEATHER.arguments)
QUESTION = [{"role": "user", "content": "Hi"}]

# What gives each family's template away. In each list, the markers with a bar or a square bracket are special tokens.
SIGNS = {
    "qwen": ["<think>", "</think>", "<tool_call>", "</tool_call>", '{\\"name\\": f, \\"arguments\\": {}}'],
    "qwen_xml": ["<think>", "</think>", "<tool_call>", "</tool_call>", "<function=", "<parameter="],
    "llama": ["<|start_header_id|>", "<|python_tag|>", '{"name": f, "parameters": {}}'],
    "mistral_list": ["[TOOL_CALLS]"],
    "mistral": ["[TOOL_CALLS]", "[CALL_ID]", "[ARGS]", "[THINK]", "[/THINK]"],
    "gemma": [
        "<|tool_call>call:",
        "<|tool_call>",
        "<tool_call|>",
        '<|"|>',
        "<|channel>thought",
        "<|channel>",
        "<channel|>",
    ],
    "harmony": ["<|start|>", "<|channel|>", "<|constrain|>", "<|message|>", "<|end|>", "<|call|>"],
}
REPLIES = [
    ("qwen", "<think>\nHm <b>.\n</think>\n\nA < b  c \n", Reply("A < b  c \n", "Hm <b>.")),
    (
        "qwen",
        f'<think>\nHm.\n</think>\n\nWait.\n<tool_call>\n{{"name": "weather", "arguments": {ARGUMENTS}}}\n</tool_call>\n'
        '<tool_call>\n{"name": "now", "arguments": "{}"}\n</tool_call>',
        Reply("Wait.", "Hm.", (WEATHER, NOW)),
    ),
    (
        "qwen",
        '<tool_call>{"name": "weather", "arguments": {"zip": "</tool_call>"}}</tool_call>',
        Reply(tool_calls=(ToolCall("weather", {"zip": "</tool_call>"}),)),
    ),
    ("qwen", 'So\n<tool_call>\n{"name": "wea', Reply('So\n<tool_call>\n{"name": "wea')),
    ("qwen", "<tool_call>" + "[" * 2000, Reply("<tool_call>" + "[" * 2000)),
    ("qwen", "<think>Never ends </thi", Reply(reasoning="Never ends </thi")),
    ("qwen", "Say <think> and <tool_", Reply("Say <think> and <tool_")),
    (
        "qwen_xml",
        "Wait.\n\n<tool_call>\n<function=weather>\n<parameter=zip>\n123\n</parameter>\n<parameter=days>\n2\n"
        "</parameter>\n<parameter=place>\n[true]\n</parameter>\n<parameter=exact>\nFalse\n</parameter>\n</function>\n"
        "</tool_call>\n<tool_call>\n<function=now>\n</function>\n</tool_call>",
        Reply("Wait.", "", (WEATHER, NOW)),
    ),
    (
        "qwen_xml",
        "<tool_call><function=weather><parameter=zip>\n a\nb\n\n</parameter><parameter=note>7</parameter></function>",
        Reply(tool_calls=(ToolCall("weather", {"zip": " a\nb\n", "note": "7"}),)),
    ),
    ("llama", f'{{"name": "weather", "parameters": {ARGUMENTS}}}', Reply(tool_calls=(WEATHER,))),
    ("llama", '<|python_tag|>{"name": "now", "parameters": {}}; {"name": "now"}', Reply(tool_calls=(NOW, NOW))),
    ("llama", '{"name": "Ada"}', Reply('{"name": "Ada"}')),
    ("llama", 'Write {"name": "now"}', Reply('Write {"name": "now"}')),
    (
        "mistral_list",
        f'[TOOL_CALLS] [{{"name": "weather", "arguments": {ARGUMENTS}}}, {{"name": "now", "arguments": {{}}}}]',
        Reply(tool_calls=(WEATHER, NOW)),
    ),
    (
        "mistral",
        f"[THINK]Hm.[/THINK]Wait.[TOOL_CALLS]weather[ARGS]{ARGUMENTS}[TOOL_CALLS]now[CALL_ID]a1b2c3d4e[ARGS]{{}}",
        Reply("Wait.", "Hm.", (WEATHER, NOW)),
    ),
    (
        "gemma",
        '<|channel>thought\nHm.\n<channel|><|tool_call>call:weather{days:2,exact:false,place:[true],zip:<|"|>123<|"|>}'
        "<tool_call|><|tool_call>call:now{}<tool_call|>",
        Reply("", "Hm.", (WEATHER, NOW)),
    ),
    (
        "gemma",
        '<|tool_call>call:f{a:{b:[<|"|>x,"}<|"|>,-1.5]}}<tool_call|>',
        Reply(tool_calls=(ToolCall("f", {"a": {"b": ['x,"}', -1.5]}}),)),
    ),
    ("gemma", "<|tool_call>call:f{a:[1,", Reply("<|tool_call>call:f{a:[1,")),
    (
        "harmony",
        "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant<|channel|>final<|message|>A <| b",
        Reply("A <| b", "Hm."),
    ),
    (
        "harmony",
        "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant<|channel|>commentary<|message|>Wait.<|end|>"
        f"<|start|>assistant<|channel|>commentary to=functions.weather <|constrain|>json<|message|>{ARGUMENTS}",
        Reply("Wait.", "Hm.", (WEATHER,)),
    ),
    ("harmony", " to=functions.now<|channel|>commentary json<|message|>{}<|call|>", Reply(tool_calls=(NOW,))),
]


@functools.cache
def tokenizer_of(family):
    """Its tokens are the end, bytes, and the family's markers."""
    alphabet = ["<|eos|>", *sorted(pre_tokenizers.ByteLevel.alphabet())]
    definition = Definition(models.BPE({letter: number for number, letter in enumerate(alphabet)}, []))
    definition.pre_tokenizer, definition.decoder = pre_tokenizers.ByteLevel(False), decoders.ByteLevel()
    markers = [sign for sign in SIGNS[family] if sign[-1] in ">]"]
    definition.add_special_tokens(["<|eos|>", *(each for each in markers if "|" in each or "[" in each)])
    definition.add_tokens([each for each in markers if "|" not in each and "[" not in each])
    template = f"{{# tools {' '.join(SIGNS[family])} #}}{{{{ messages[0].content }}}}"
    template += "{% if thinks %}<think>\n{% endif %}" * ("<think>" in markers)
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "chat_template": template}
    return Tokenizer({"tokenizer.json": definition.to_str(), "tokenizer_config.json": json.dumps(settings)})


@pytest.mark.parametrize(("family", "text", "expected"), REPLIES, ids=[each[0] for each in REPLIES])
def test_a_reply_parses_the_same_however_it_is_cut(family, text, expected):
    tokenizer = tokenizer_of(family)
    _, reply = tokenizer.start_chat(QUESTION, TOOLS, None, None)
    text = tokenizer.reader(keep_markers=True).read_all(tokenizer.encode(text))
    assert reply.parse(text) == expected
    for size in 1, 2, 7:
        parser, whole = reply.parser(), Reply()
        for start in range(0, len(text), size):
            whole.add(parser.push(text[start : start + size]))
        assert whole.add(parser.finish()) == expected


def test_text_is_not_held_back_until_the_end():
    parser = tokenizer_of("qwen").start_chat(QUESTION, TOOLS, None, None)[1].parser()
    assert [parser.push(text) for text in ("<think>\nHm", "</think>\n\nYes", " so\n<tool")] == [
        Reply(reasoning="Hm"),
        Reply("Yes"),
        Reply(" so"),
    ]


def test_the_prompt_may_open_the_reasoning():
    _, reply = tokenizer_of("qwen_xml").start_chat(QUESTION, None, {"thinks": True}, None)
    assert reply.parse("Hm.\n</think>\n\nYes <tool_call>") == Reply("Yes <tool_call>", "Hm.")


@pytest.mark.parametrize("family", SIGNS)
def test_markers_within_json_stay_text(family):
    text = json.dumps({"a": " ".join(SIGNS[family])})
    _, reply = tokenizer_of(family).start_chat(QUESTION, TOOLS, None, {"type": "object"})
    assert reply.parse("<|channel|>final<|message|>" * (family == "harmony") + text) == Reply(text)


def test_tools_that_cannot_work_are_refused():
    with pytest.raises(ferrule.InputError, match="format of this model's tool calls is not known"):
        ExpectedReply(Markup.of("{{ tools }}"), "", tools_by_name(TOOLS), None).parser()
    for tools, message in ([{"function": {}}], "no name"), (TOOLS * 2, "two tools"), ("f", "must be a list"):
        with pytest.raises(ferrule.InputError, match=message):
            tokenizer_of("qwen").start_chat(QUESTION, tools, None, None)


class Masks:
    """Stands in for a generation."""

    def finish_reason(self, prompt):
        return None

    def allow(self, mask, prompt):
        self.allowed = np.flatnonzero(np.unpackbits(np.frombuffer(mask, np.uint8), bitorder="little")).tolist()


def random_text(family, grammar, seed, start=""):
    """A random walk through the grammar, which is quick to end free text."""
    tokenizer, draw, masks, tokens = tokenizer_of(family), random.Random(seed), Masks(), []
    constraint = Constraints(tokenizer, tokenizer._vocabulary.tokenizer.get_vocab_size(), [0]).following(grammar)
    endings = [tokenizer.encode(text) for text in ["\n</parameter>", '"', "}", *SIGNS[family]]]
    planned = tokenizer.encode(start)
    constraint.allow_next(masks)
    while planned or (masks.allowed != [0] and not (0 in masks.allowed and draw.random() < 0.5)):
        if not planned and len(masks.allowed) > 100:
            planned = list(draw.choice(endings))
        if not planned or planned[0] not in masks.allowed:
            planned = [draw.choice([token for token in masks.allowed if token])]
        tokens.append(planned.pop(0))
        constraint.allow_next(masks, after=tokens[-1])
    return tokenizer.reader(keep_markers=True).read_all(tokens)


def check_calls(reply):
    for call in reply.tool_calls:
        jsonschema.validate(call.arguments, tools_by_name(TOOLS)[call.name])


@pytest.mark.parametrize("family", SIGNS)
def test_whatever_a_grammar_allows_parses(family):
    tokenizer, names = tokenizer_of(family), set()
    _, calling = tokenizer.start_chat(QUESTION, TOOLS, {"thinks": family == "qwen_xml"}, None)
    _, answering = tokenizer.start_chat(QUESTION, TOOLS, None, PARAMETERS)
    for seed in range(12):
        grammar = calling.grammar(must_call=calling.tools, is_parallel=seed > 3)
        reply = calling.parse(text := random_text(family, grammar, seed))
        assert not reply.content, text
        assert len(reply.tool_calls) == 1 or (seed > 3 and reply.tool_calls), text
        check_calls(reply)
        names |= {call.name for call in reply.tool_calls}

        reply = answering.parse(random_text(family, answering.grammar(), seed))
        check_calls(reply)
        if not reply.tool_calls:
            jsonschema.validate(json.loads(reply.content), PARAMETERS)
    assert names == {"weather", "now"}


@pytest.mark.parametrize("family", SIGNS)
def test_a_strict_call_is_optional_but_follows_its_schema(family):
    _, expected = tokenizer_of(family).start_chat(QUESTION, TOOLS, None, None)
    grammar, answer = expected.grammar(is_strict=True), "<|channel|>final<|message|>" * (family == "harmony") + "Yes."
    assert expected.parse(random_text(family, grammar, 1, answer)).content.startswith("Yes.")
    for seed in range(4):
        reply = expected.parse(text := random_text(family, grammar, seed, expected.markup.calls.opening or "{"))
        assert reply.tool_calls, text
        check_calls(reply)


def test_a_long_chain_of_references_does_not_overflow_the_stack():
    links = {str(at): {"allOf": [{"$ref": f"#/$defs/{at + 1}"}]} for at in range(1500)}
    schema = {"$ref": "#/$defs/0", "$defs": links | {"1500": {"type": "null"}}}
    _, expected = tokenizer_of("llama").start_chat(QUESTION, None, None, schema)
    assert random_text("llama", expected.grammar(), 0) == "null"


@pytest.mark.parametrize(
    ("schema", "message"),
    [
        ({"type": "nothing"}, "cannot be used"),
        ({"type": "array", "uniqueItems": True}, "uniqueItems"),
        ({"$ref": "other.json"}, "cannot be used"),
        ({"const": {1}}, "what JSON can hold"),
        ("{}", "must be a mapping"),
    ],
)
def test_a_schema_that_cannot_be_followed_is_refused(schema, message):
    _, expected = tokenizer_of("qwen").start_chat(QUESTION, None, None, schema)
    with pytest.raises(ferrule.InputError, match=message):
        random_text("qwen", expected.grammar(), 0)
