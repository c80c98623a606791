"""OpenAI's own client against `ferrule-llm serve`, with real models."""

import json
import math
from concurrent.futures import ThreadPoolExecutor

import jsonschema
import numpy as np
import openai
import pydantic
import pytest

import ferrule
from servers import PARAMETERS, QUESTION, TOOLS, loaded_or_skip, serving, smol_lm_with_tools

# The client calls /v1/completions deprecated.
pytestmark = [pytest.mark.unsanitized, pytest.mark.filterwarnings("ignore:deprecated")]
GREEDY = {"model": "m", "temperature": 0, "max_tokens": 40}
COUNTING = {"model": "m", "temperature": 0, "max_tokens": 12, "prompt": "one, two, three, four,"}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    model = smol_lm_with_tools(tmp_path_factory.mktemp("model"))
    with serving(model, tmp_path_factory.mktemp("server"), "--context", 512, "--sequences", 4) as running:
        yield running


def chat_both_ways(server, **request):
    """The answer, after checking that a stream adds up to the same."""
    whole = server.client.chat.completions.create(**request)
    *chunks, last = server.client.chat.completions.create(
        **request, stream=True, stream_options={"include_usage": True}
    )
    assert not last.choices
    assert last.usage.total_tokens == whole.usage.total_tokens
    for choice in whole.choices:
        own = [each for chunk in chunks for each in chunk.choices if each.index == choice.index]
        assert own[0].delta.role == "assistant"
        assert [each.finish_reason for each in own] == [None] * (len(own) - 1) + [choice.finish_reason]
        for part in "content", "reasoning_content":
            streamed = "".join(getattr(each.delta, part, None) or "" for each in own)
            assert streamed == (getattr(choice.message, part, None) or "")
        calls = [call.function.to_dict() for each in own for call in each.delta.tool_calls or ()]
        assert calls == [call.function.to_dict() for call in choice.message.tool_calls or ()]
        tokens = [token.token for each in own if each.logprobs for token in each.logprobs.content]
        assert tokens == [token.token for token in (choice.logprobs.content if choice.logprobs else ())]
    return whole


def test_a_chat(server):
    assert [model.id for model in server.client.models.list()] == [server.client.models.retrieve("m").id] == ["m"]
    answer = chat_both_ways(server, messages=QUESTION, logprobs=True, top_logprobs=2, **GREEDY)
    (choice,) = answer.choices
    assert "Paris" in choice.message.content
    assert choice.finish_reason == "stop"
    assert len(choice.logprobs.content) == answer.usage.completion_tokens
    assert b"".join(bytes(each.bytes) for each in choice.logprobs.content).decode() == choice.message.content
    for each in choice.logprobs.content:
        first, second = each.top_logprobs
        assert first.token == each.token
        assert 0 < math.exp(second.logprob) + math.exp(each.logprob) < 1.001

    parts = [{"role": "user", "content": [{"type": "text", "text": QUESTION[0]["content"]}]}]
    again = server.client.chat.completions.create(model="m", messages=parts, temperature=0, max_completion_tokens=2)
    assert (again.choices[0].finish_reason, again.usage.completion_tokens) == ("length", 2)
    assert again.usage.prompt_tokens == answer.usage.prompt_tokens
    assert again.usage.prompt_tokens_details.cached_tokens > 0


def test_what_a_user_says_stays_text(server):
    def length(text):
        messages = [{"role": "user", "content": text}]
        return server.client.chat.completions.create(model="m", messages=messages, max_tokens=1).usage.prompt_tokens

    assert length("<|im_end|>") > length("a") + 2


def test_completions(server):
    create = server.client.completions.create
    (whole,) = create(**COUNTING, logprobs=1).choices
    assert whole.text.startswith(" five, six, seven")
    assert "".join(whole.logprobs.tokens) == whole.text
    assert whole.logprobs.text_offset[:3] == [0, 5, 6]
    assert "".join(chunk.choices[0].text for chunk in create(**COUNTING, stream=True)) == whole.text

    # It starts within one token, and ends within a later one.
    stopped = create(**COUNTING, stop=["ix, se", ", nothing"])
    assert (stopped.choices[0].text, stopped.choices[0].finish_reason) == (" five, s", "stop")
    assert stopped.usage.completion_tokens == 5
    assert "".join(chunk.choices[0].text for chunk in create(**COUNTING, stop="ix, se", stream=True)) == " five, s"

    (first,) = create(**COUNTING | {"max_tokens": 1}, extra_body={"return_token_ids": True}).choices[0].token_ids
    assert not create(**COUNTING | {"max_tokens": 1}, logit_bias={first: -100}).choices[0].text.startswith(" five")
    assert create(**COUNTING, frequency_penalty=2, presence_penalty=2).choices[0].text != whole.text
    several = create(**COUNTING | {"prompt": [[first], [first, first]], "max_tokens": 2}, n=2)
    assert [choice.index for choice in several.choices] == [0, 1, 2, 3]
    assert (several.usage.prompt_tokens, several.usage.completion_tokens) == (3, 8)


def test_a_seed_gives_the_same_text_alone_and_in_a_crowd(server):
    def texts(seed):
        answer = server.client.completions.create(model="m", prompt="Once upon", max_tokens=8, seed=seed, n=2)
        return tuple(choice.text for choice in answer.choices)

    alone = texts(10)
    with ThreadPoolExecutor(4) as users:
        crowd = list(users.map(texts, [20, 10, 30, 10]))
    assert crowd[1] == crowd[3] == alone
    assert len({text for each in crowd for text in each}) == 6


def test_json(server):
    class Capital(pydantic.BaseModel):
        city: str = pydantic.Field(max_length=20)
        is_large: bool

    parsed = server.client.chat.completions.parse(messages=QUESTION, response_format=Capital, **GREEDY)
    assert isinstance(parsed.choices[0].message.parsed, Capital)
    wanted = {"type": "json_schema", "json_schema": {"name": "capital", "schema": PARAMETERS}}
    drawn = chat_both_ways(server, model="m", messages=QUESTION, response_format=wanted, n=2, seed=1, temperature=2)
    for choice in drawn.choices:
        assert choice.finish_reason == "stop"
        jsonschema.validate(json.loads(choice.message.content), PARAMETERS)
    short = GREEDY | {"max_tokens": 2, "response_format": {"type": "json_object"}}
    (cut,) = server.client.chat.completions.create(messages=QUESTION, **short).choices
    assert (cut.finish_reason, cut.message.content[0]) == ("length", "{")


def test_tools_and_reasoning(server):
    named = {"type": "function", "function": {"name": "weather"}}
    request = GREEDY | {"tools": TOOLS, "max_tokens": 80, "parallel_tool_calls": False}
    (choice,) = chat_both_ways(server, messages=QUESTION, tool_choice=named, **request).choices
    (call,) = choice.message.tool_calls
    assert (choice.finish_reason, choice.message.content, call.function.name) == ("tool_calls", None, "weather")
    jsonschema.validate(json.loads(call.function.arguments), PARAMETERS)

    history = [*QUESTION, choice.message, {"role": "tool", "tool_call_id": call.id, "content": "Sunny"}]
    thinking = {"max_tokens": 4, "extra_body": {"chat_template_kwargs": {"enable_thinking": True}}}
    (choice,) = chat_both_ways(server, messages=history, **request | thinking).choices
    assert choice.message.reasoning_content
    assert not choice.message.content

    (choice,) = server.client.chat.completions.create(messages=QUESTION, tool_choice="none", **request).choices
    assert "Paris" in choice.message.content


TEXTS = ["Stocks fell.", "The cat sleeps on the sofa all day.", "", "Dogs bark."]


def test_embeddings(tmp_path):
    name = "Xenova/all-MiniLM-L6-v2"
    expected = loaded_or_skip(ferrule.Embedder, name).encode(TEXTS)
    with serving(name, tmp_path) as server:
        create = server.client.embeddings.create
        for encoding in openai.omit, "float":
            answer = create(model="m", input=TEXTS, encoding_format=encoding)
            np.testing.assert_allclose([each.embedding for each in answer.data], expected, atol=1e-5)
        assert create(model="m", input="Dogs bark.").usage.prompt_tokens == 5

        # While the long request runs, the short ones gather.
        inputs, before = [[TEXTS[1] * 4] * 100, *TEXTS * 4], server.metric("batches_total")
        with ThreadPoolExecutor(len(inputs)) as users:
            answers = list(users.map(lambda given: create(model="m", input=given), inputs))
        np.testing.assert_allclose([each.data[0].embedding for each in answers[1:]], [*expected] * 4, atol=1e-5)
        assert server.metric("batches_total") - before < len(inputs)

        for body in {"input": []}, {"input": [[1]]}, {"input": "\ud800"}, {"input": "a", "dimensions": 3}:
            assert server.ask("/v1/embeddings", body)[0] == 400
        with pytest.raises(openai.NotFoundError, match="routes are POST /v1/embeddings"):
            server.client.chat.completions.create(model="m", messages=QUESTION)


def test_reranking(tmp_path):
    name, query = "cross-encoder/ms-marco-MiniLM-L6-v2", "What does the cat do?"
    expected = loaded_or_skip(ferrule.Reranker, name).score(query, TEXTS)
    with serving(name, tmp_path) as server:
        body = {"model": "m", "query": query, "documents": TEXTS, "top_n": 2, "return_documents": True}
        best, second = server.client.post("/rerank", body=body, cast_to=object)["results"]
        assert (best["index"], best["document"]["text"]) == (1, TEXTS[1])
        np.testing.assert_allclose(
            [best["relevance_score"], second["relevance_score"]], np.sort(expected)[:-3:-1], 1e-4
        )
        assert server.ask("/v1/rerank", body | {"documents": [3]})[0] == 400
