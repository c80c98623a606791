"""What generate, chat and generate_tokens return, and their keywords."""

import json
from concurrent.futures import ThreadPoolExecutor

import jsonschema
import numpy as np
import pytest

import ferrule
from ferrule.llm._replies.markers import split_at_marker
from servers import PARAMETERS, TOOL_TEMPLATE, TOOLS, tiny_model

ENDLESS = {"max_tokens": 500, "stop_tokens": ()}


@pytest.fixture(scope="module")
def llm(tmp_path_factory):
    folder = tiny_model(tmp_path_factory.mktemp("model"))
    (folder / "chat_template.jinja").write_text(TOOL_TEMPLATE)
    return ferrule.llm.load(folder, sequences=3, context=512, cache_dir="")


@pytest.fixture(scope="module")
def letters(llm):
    """Keywords for a long text of a, b and c."""
    return {"logit_bias": dict.fromkeys(llm.encode("abc"), 50), "temperature": 2, "seed": 1, "max_tokens": 60}


def test_a_stream_says_how_it_went(llm):
    stream = llm.generate_tokens([1, 2], max_tokens=5, top_logprobs=3, stop_tokens=())
    assert stream.finish_reason is None
    tokens = list(stream)
    assert (stream.finish_reason, stream.statistics.generated_tokens) == ("length", 5)
    assert stream.statistics == llm.statistics
    logits = llm.logits([1, 2, *tokens])[1:-1]
    expected = logits - np.log(np.exp(logits).sum(axis=1, keepdims=True))
    for token, each, row in zip(tokens, stream.logprobs, expected, strict=True):
        assert (each.token, each.logprob) == (token, pytest.approx(row[token], abs=1e-3))
        assert [other for other, _ in each.top] == np.argsort(-row)[:3].tolist()
    stream.close()
    assert stream.finish_reason == "length"
    stopped = llm.generate_tokens([1, 2], stop_tokens=tokens[:1])
    assert (list(stopped), stopped.finish_reason) == ([], "stop")


def test_closing_or_dropping_a_stream_frees_its_pages(llm):
    with llm.generate_tokens([1], **ENDLESS) as stream:
        next(stream)
        assert llm.usage.used_pages
    assert (stream.finish_reason, list(stream), llm.usage.used_pages) == ("cancelled", [], 0)
    next(llm.generate("a", **ENDLESS))
    assert (llm.usage.running, llm.usage.used_pages) == (0, 0)


def test_streams_take_turns_and_threads_share_a_model(llm):
    def start(seed):
        return llm.generate_tokens([seed], max_tokens=30, temperature=1, seed=seed, stop_tokens=())

    alone = [list(start(seed)) for seed in range(llm.sequences + 2)]
    assert [list(each) for each in zip(*zip(*map(start, range(len(alone))), strict=True), strict=True)] == alone
    with ThreadPoolExecutor(len(alone)) as threads:
        assert list(threads.map(lambda seed: list(start(seed)), range(len(alone)))) == alone


def test_no_part_of_a_stop_string_is_given_out(llm, letters):
    whole = "".join(llm.generate("a", **letters))
    stop = whole[20:24]
    stream = llm.generate("a", stop=["x", stop], **letters)
    assert ("".join(stream), stream.finish_reason) == (whole.partition(stop)[0], "stop")
    assert "".join(llm.generate("a", stop=whole[-3:] + "x", **letters)) == whole
    plain = llm.generate_batch(["a", "b"], **letters)
    assert llm.generate_batch(["a", "b"], stop="ab", **letters) == [text.partition("ab")[0] for text in plain]


def test_the_longest_start_of_any_marker_is_held():
    assert split_at_marker("xaaab", ["aabc", "bd"]) == ("xa", None, "aab")
    assert split_at_marker("xbdaabc", ["aabc", "bd"]) == ("x", "bd", "aabc")
    assert split_at_marker("xab!", ["abc", "c"]) == ("xab!", None, "")


def test_a_random_model_follows_a_schema(llm):
    settings = {"json_schema": PARAMETERS, "temperature": 1, "seed": 3}
    stream = llm.generate("a", **settings)
    for text in "".join(stream), *llm.generate_batch(["a", "b", "c", "d"], **settings):
        jsonschema.validate(json.loads(text), PARAMETERS)
    assert stream.finish_reason == "stop"
    cut = llm.generate("a", max_tokens=3, **settings)
    assert ("".join(cut), cut.finish_reason) == ('{"c', "length")


def test_a_chat_is_taken_apart(llm, letters):
    # Of the two things that the grammar allows, the bias takes the call, and then the end.
    bias = {llm.encode("<")[0]: 50, llm.stop_tokens[0]: 60}
    question = [{"role": "user", "content": "a"}]
    reply = llm.chat(question, tools=TOOLS, json_schema={"type": "null"}, logit_bias=bias)
    assert "".join(reply).startswith("<tool_call>")
    (call,) = reply.tool_calls
    assert (call.name, reply.content, reply.message["tool_calls"][0]["id"]) == ("weather", "", call.id)
    jsonschema.validate(call.arguments, PARAMETERS)

    thinking = llm.chat([*question, reply.message], template_variables={"enable_thinking": True}, **letters)
    assert "".join(thinking) == thinking.reasoning == thinking.message["reasoning_content"]


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("max_tokens", 1.5),
        ("max_tokens", None),
        ("top_k", 2**70),
        ("temperature", "1"),
        ("min_p", float("nan")),
        ("seed", 1.5),
        ("stop_tokens", 3),
        ("logit_bias", [1]),
        ("logit_bias", {"a": 1}),
        ("top_logprobs", 21),
        ("stop", ""),
        ("stop", [1]),
        ("json_schema", "{}"),
    ],
)
def test_a_bad_keyword_is_named(llm, name, value):
    with pytest.raises(ferrule.InputError, match=name):
        llm.generate("a", **{name: value})


def test_keywords_that_do_not_fit(llm):
    with pytest.raises(ferrule.OptionError, match="no 'stop'"):
        llm.generate_tokens([1], stop="a")
    with pytest.raises(ferrule.InputError, match="stop is for prompts of text"):
        llm.generate_batch([[1]], stop="a")
    for name, value in ("sequences", "2"), ("quantize", 4), ("adapter", 1), ("repetition_penalty", "high"):
        with pytest.raises(ferrule.OptionError, match=name):
            ferrule.llm.load("absent.gguf", **{name: value})
