"""/v1/completions and /v1/chat/completions."""

from __future__ import annotations

import asyncio
import contextlib
import functools
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import TYPE_CHECKING, Any

from ferrule._errors import DeviceError, Error
from ferrule.llm._language_model import LanguageModel
from ferrule.llm._replies.reply import Reply
from ferrule.llm._server import limits
from ferrule.llm._server.answers import Answer, ChatCompletion, Completion
from ferrule.llm._server.choice import Choice, Delta
from ferrule.llm._server.errors import server_fault
from ferrule.llm._server.exchange import Exchange, Handler
from ferrule.llm._server.fields import Fields
from ferrule.llm._server.metrics import GenerationMetrics, Metrics
from ferrule.llm._server.news import Inbox, News
from ferrule.llm._server.orders import Order, chat_order, completion_order

if TYPE_CHECKING:
    from ferrule.llm._text.constraint import Constraint

# A smaller body is read and tokenized in less time than a thread takes to get the GIL from a busy loop.
_SMALL_BODY_BYTES = 8192


def _usage(order: Order, choices: list[Choice]) -> dict[str, Any]:
    prompt_tokens, generated = sum(map(len, order.prompts)), sum(choice.token_count for choice in choices)
    cached = sum(choice.cached_tokens() for choice in choices[:: order.choices_per_prompt])
    return {
        "prompt_tokens": prompt_tokens,
        "completion_tokens": generated,
        "total_tokens": prompt_tokens + generated,
        "prompt_tokens_details": {"cached_tokens": cached},
    }


class TextRoutes:
    def __init__(self, model: LanguageModel, name: str, metrics: Metrics) -> None:
        self._model, self._name = model, name
        self._tokenizer = model._tokenizer if model._has_tokenizer else None
        if self._tokenizer:
            self._tokenizer.warm_up()
        self._metrics = GenerationMetrics(metrics, model)
        self._news = News(model._native)
        # Masks have threads of their own, so that a long prompt or a hard schema holds up no running sequence.
        self._preparers = ThreadPoolExecutor(2, "ferrule-prepare")
        self._maskers = ThreadPoolExecutor(thread_name_prefix="ferrule-mask")
        self.handlers: dict[str, Handler] = {"/v1/chat/completions": self._chat, "/v1/completions": self._complete}
        self.body_bytes = limits.BODY_BYTES + limits.BODY_BYTES_PER_TOKEN * model.context
        self.has_failed = False

    async def _chat(self, exchange: Exchange) -> None:
        await self._serve(exchange, lambda fields: chat_order(fields, self._model), ChatCompletion)

    async def _complete(self, exchange: Exchange) -> None:
        has_text = self._tokenizer is not None
        await self._serve(exchange, lambda fields: completion_order(fields, self._model, has_text), Completion)

    async def _serve(self, exchange: Exchange, order_of: Callable[[Fields], Order], kind: type[Answer]) -> None:
        def read_order() -> Order:
            return order_of(Fields.of_request(exchange.body, self._name))

        on_thread = functools.partial(asyncio.get_running_loop().run_in_executor, self._preparers)
        order = read_order() if len(exchange.body) <= _SMALL_BODY_BYTES else await on_thread(read_order)
        exchange.hold_places(len(order.prompts) * order.choices_per_prompt)
        constraint = await on_thread(self._compile, order.grammar) if order.grammar else None
        answer, inbox = kind(order, self._name, self._spelling_of), Inbox()
        with self._running(order, constraint, inbox, exchange.arrival) as choices:
            if constraint:
                await self._allow([(choice, None) for choice in choices])
            await (self._stream if order.is_streamed else self._answer_whole)(exchange, order, answer, inbox, choices)

    def _compile(self, grammar: str) -> Constraint:
        return self._model._constraints.following(grammar)

    def _spelling_of(self, token: int) -> bytes:
        return self._model._tokenizer.spelling_of(token)

    async def _stream(
        self, exchange: Exchange, order: Order, answer: Answer, inbox: Inbox, choices: list[Choice]
    ) -> None:
        await exchange.start_events()
        events, unfinished = answer.first_events(len(choices)), len(choices)
        while unfinished:
            if events:
                await exchange.send_events(events)
            events = ""
            for delta in await self._next_deltas(order, inbox):
                events += answer.event(delta)
                unfinished -= delta.finish_reason is not None
        await exchange.send_events(events + answer.last_events(_usage(order, choices)), is_last=True)

    async def _answer_whole(
        self, exchange: Exchange, order: Order, answer: Answer, inbox: Inbox, choices: list[Choice]
    ) -> None:
        wholes, unfinished = [Delta(choice.index, Reply(), [], None) for choice in choices], len(choices)
        while unfinished:
            for delta in await self._next_deltas(order, inbox):
                wholes[delta.index].add(delta)
                unfinished -= delta.finish_reason is not None
        encode = functools.partial(answer.whole, wholes, _usage(order, choices))
        await exchange.send_encoded(await asyncio.to_thread(encode) if order.has_logprobs else encode())

    async def _next_deltas(self, order: Order, inbox: Inbox) -> list[Delta]:
        choices = await inbox.take()
        try:
            deltas = [choice.advance() for choice in choices]
        except Error as error:
            self.has_failed = isinstance(error, DeviceError)
            raise server_fault(error) from error
        self.has_failed = False
        if order.grammar:
            taken = zip(choices, deltas, strict=True)
            await self._allow([(choice, delta.tokens[-1][1]) for choice, delta in taken if delta.tokens])
        return deltas

    async def _allow(self, latest_tokens: list[tuple[Choice, int | None]]) -> None:
        def compute_masks() -> None:
            for choice, token in latest_tokens:
                if choice.constraint:
                    choice.constraint.allow_next(choice.generation, after=token)

        await asyncio.get_running_loop().run_in_executor(self._maskers, compute_masks)

    @contextlib.contextmanager
    def _running(
        self, order: Order, constraint: Constraint | None, inbox: Inbox, arrival: float
    ) -> Iterator[list[Choice]]:
        """Each choice is a generation of its own, so that a stop string can end it alone."""
        choices: list[Choice] = []
        seed, is_chat = order.sampling.seed, order.expected is not None
        try:
            for prompt in order.prompts:
                for draw in range(order.choices_per_prompt):
                    order.sampling.seed = None if seed is None else (seed + draw) % 2**64
                    generation = self._model._native.generate([prompt], order.sampling)
                    reader = None
                    if self._tokenizer:
                        reader = self._tokenizer.reader(order.stop, () if is_chat else prompt, keep_markers=is_chat)
                    choices.append(Choice(len(choices), order, generation, reader, constraint and constraint.copy()))
                    self._news.subscribe(inbox, choices[-1])
            yield choices
        finally:
            for choice in choices:
                choice.generation.cancel()
                self._news.unsubscribe(choice)
            self._count(order, choices, arrival)

    def _count(self, order: Order, choices: list[Choice], arrival: float) -> None:
        if not (started := [choice for choice in choices if choice.token_count]):
            return
        usage = _usage(order, choices)
        self._metrics.prompt_tokens.inc(usage["prompt_tokens"])
        self._metrics.cached_tokens.inc(usage["prompt_tokens_details"]["cached_tokens"])
        self._metrics.generated_tokens.inc(usage["completion_tokens"])
        for choice in started:
            self._metrics.first_token.observe(choice.first_token_time - arrival)
            if choice.token_count > 1:
                seconds = choice.last_token_time - choice.first_token_time
                self._metrics.later_tokens.observe(seconds / (choice.token_count - 1))
