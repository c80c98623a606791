"""Which markup a model writes, judging by its chat template, and what that makes of the reply to one chat."""

from __future__ import annotations

import re
from collections.abc import Iterable
from dataclasses import dataclass

from ferrule._errors import InputError
from ferrule.llm._replies import harmony
from ferrule.llm._replies.grammar import ANY_TEXT, Grammar, literal, one_of
from ferrule.llm._replies.json_calls import CallFormat, Hermes, Llama, Mistral, MistralList
from ferrule.llm._replies.keyed_calls import Gemma, QwenXml
from ferrule.llm._replies.parser import ReplyParser, Thinking
from ferrule.llm._replies.reply import Reply, Schema, Tools

# The first whose signs are all in the template.
_CALL_FORMATS: list[tuple[tuple[str, ...], CallFormat]] = [
    (("<|channel|>", "<|message|>", "<|call|>"), harmony.HarmonyCalls()),
    (("<|tool_call>call:",), Gemma()),
    (("<tool_call>", "<function=", "<parameter="), QwenXml()),
    (("</tool_call>", '"name"', '"arguments"'), Hermes()),
    (("[TOOL_CALLS]", "[ARGS]"), Mistral()),
    (("[TOOL_CALLS]",), MistralList()),
    (("<|start_header_id|>", '"name"', '"parameters"'), Llama()),
]
_THINKINGS = [
    Thinking("<think>", "</think>"),
    Thinking("[THINK]", "[/THINK]"),
    Thinking("<|channel>thought", "<channel|>"),
]


@dataclass(frozen=True)
class Markup:
    thinking: Thinking | None
    calls: CallFormat | None
    takes_tools: bool
    """Whether the template shows them to the model. Its calls may still have a format that is not known."""
    opens_reasoning: bool
    """Whether the model has a token for that. Without one, a grammar that allowed it would lead any "<" there."""

    @staticmethod
    def of(template: str, added_tokens: Iterable[str] = ()) -> Markup:
        source = template.replace('\\"', '"')
        calls = next((each for signs, each in _CALL_FORMATS if all(sign in source for sign in signs)), None)
        thinking = next((each for each in _THINKINGS if each.opening in source or each.closing in source), None)
        if isinstance(calls, harmony.HarmonyCalls):
            thinking = harmony.ANALYSIS
        opens_reasoning = thinking is not None and thinking.opening.startswith(tuple(added_tokens))
        return Markup(thinking, calls, bool(re.search(r"\btools\b", source)), opens_reasoning)

    @property
    def is_harmony(self) -> bool:
        return self.thinking is harmony.ANALYSIS

    def has_marker(self, token: str) -> bool:
        """Whether the text of this special token is needed to take a reply apart."""
        in_thinking = self.thinking and (self.thinking.opening.startswith(token) or token == self.thinking.closing)
        return bool(in_thinking or (self.calls and token in self.calls.markers))


@dataclass(frozen=True)
class ExpectedReply:
    markup: Markup
    prompt_end: str
    """With its markers."""
    tools: Tools
    schema: Schema | None
    """Of the content."""

    def parser(self) -> ReplyParser | harmony.HarmonyParser:
        is_json = self.schema is not None
        if self.markup.is_harmony:
            return harmony.HarmonyParser(self.tools, is_json)
        return ReplyParser(self.markup.thinking, self._calls(), self.tools, self._is_reasoning(), is_json)

    def parse(self, text: str) -> Reply:
        parser = self.parser()
        return parser.push(text).add(parser.finish())

    def grammar(
        self, *, must_call: Tools | None = None, is_strict: bool = False, is_parallel: bool = True
    ) -> str | None:
        """None if the reply is free. With `is_strict`, it need not call a tool, but a call follows its schema."""
        if self.schema is None and not must_call and not is_strict:
            return None
        grammar, calls, endings = Grammar(), self._calls(), []
        if calls:
            rest = grammar.rule(calls.rule_for_all(grammar, must_call or self.tools, is_parallel))
            endings.append(f"{literal(calls.opening)} {rest}")
        if not must_call:
            header = literal(harmony.FINAL if self.markup.is_harmony else "")
            if self.schema is not None:
                endings.append(f"{header} {grammar.json(self.schema)}")
            elif self.markup.is_harmony:
                endings.append(f"{header} {ANY_TEXT}")
            elif calls and calls.opening:
                # Reasoning is free text too.
                return grammar.starting_with(f"{ANY_TEXT} | {grammar.text_through(calls.opening)} {rest}")
            else:
                endings.append(r"/[^{\s](?s:.*)/")
        return grammar.starting_with(f"{self._reasoning_rule(grammar)} {one_of(endings)}")

    def _calls(self) -> CallFormat | None:
        if self.tools and not self.markup.calls:
            raise InputError(
                "the format of this model's tool calls is not known. "
                "Those of Qwen, Llama 3, Mistral, Gemma 4 and GPT-OSS are"
            )
        return self.markup.calls if self.tools else None

    def _is_reasoning(self) -> bool:
        return bool(self.markup.thinking and self.prompt_end.rstrip().endswith(self.markup.thinking.opening))

    def _reasoning_rule(self, grammar: Grammar) -> str:
        thinking = self.markup.thinking
        if not thinking or self.prompt_end.rstrip().endswith(thinking.closing):
            return ""
        gap = literal(harmony.NEXT_MESSAGE) if self.markup.is_harmony else r"/\n{1,2}/?"
        rest = f"{grammar.text_through(thinking.closing)} {gap}"
        if self._is_reasoning():
            return rest
        return f"({literal(thinking.opening)} {rest})?" if self.markup.opens_reasoning else ""
