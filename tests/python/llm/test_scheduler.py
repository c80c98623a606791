"""Many sequences at once, in caches too small for them."""

import functools
import random
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import ferrule
from checkpoints import greedy, logits_of, random_model, random_tokens, save_folder, torch

CONTEXT = 290
# Plain, with a window and sinks, recurrent, and with frequencies that depend on the length.
KINDS = ["qwen3", "gpt_oss", "lfm2", "phi3"]


@functools.cache
def loaded(variant, device, base):
    model = random_model(variant, **{"sliding_window": 70} if variant == "gpt_oss" else {})
    path = save_folder(model, base / f"crowded-{variant}-{device}")
    return model, ferrule.llm.load(path, device=device, precision="f32", context=CONTEXT, sequences=5, cache_tokens=400)


@pytest.fixture
def load(device, tmp_path_factory):
    def fresh(variant="qwen3"):
        model, llm = loaded(variant, device, tmp_path_factory.getbasetemp())
        llm.reset()
        return model, llm

    return fresh


def is_idle(llm):
    return (llm.usage.running, llm.usage.waiting, llm.usage.used_pages) == (0, 0, 0)


@pytest.mark.parametrize("variant", KINDS)
def test_requests_come_and_go_and_each_gets_its_own_tokens(variant, load):
    model, llm = load(variant)
    dice, texts, active, done = random.Random(0), [random_tokens(200)], [], []
    while len(done) < 60:
        if not active or (len(active) < 9 and dice.random() < 0.1):
            # Most continue or branch from an earlier text.
            start = dice.choice(texts)[: dice.choice([0, 64, 128, 300, dice.randrange(200)])]
            prompt = (start + random_tokens(dice.choice([1, 3, 70]), seed=len(texts) + len(active)))[: CONTEXT - 5]
            active.append(
                (prompt, [], llm.generate_tokens(prompt, max_tokens=dice.choice([1, 9, 100]), stop_tokens=()))
            )
        prompt, tokens, stream = request = dice.choice(active)
        if dice.random() < 0.005:
            stream.close()
        if (token := next(stream, None)) is None:
            active.remove(request)
            done.append((prompt, tokens))
            texts.append(prompt + tokens)
        else:
            tokens.append(token)
    for _, _, stream in active:
        stream.close()
    assert is_idle(llm)
    assert llm.usage.preemptions > 0
    for prompt, tokens in done:
        # LongRoPE has a pass for the tokens within its short context, and one for the others.
        for end in {len(tokens), min(len(tokens), max(76 - len(prompt), 0))} - {0}:
            first = max(76 - len(prompt), 0) if variant == "phi3" and len(prompt) + end > 76 else 0
            scores = logits_of(model, prompt + tokens[: end - 1])[len(prompt) - 1 :]
            assert (scores.max(-1) - scores[np.arange(end), tokens[:end]])[first:].max(initial=0) < 1e-3


@pytest.mark.parametrize(
    ("variant", "mix"), [("qwen3", None), ("qwen3_moe", "Q4_0"), ("qwen3_5", None), ("llama3", "Q8_0")]
)
def test_a_cpu_gives_the_same_bits_alone_and_in_a_crowd(variant, mix, tmp_path):
    sizes = {
        "hidden_size": 128,
        "intermediate_size": 192,
        "moe_intermediate_size": 64,
        "head_dim": 32,
        "num_attention_heads": 4,
    }
    path = save_folder(random_model(variant, **sizes), tmp_path)
    llm = ferrule.llm.load(path, context=CONTEXT, sequences=12, cache_tokens=1200, quantize=mix)

    def request(seed):
        prompt = random_tokens(1 + seed * 37 % 200, seed=seed)
        return llm.generate_tokens(prompt, max_tokens=60, temperature=seed % 3, top_p=0.9, seed=seed)

    def result(stream):
        return list(stream), stream.logprobs

    alone = [result(request(seed)) for seed in range(16)]
    llm.reset()
    with ThreadPoolExecutor(16) as pool:
        assert list(pool.map(result, [request(seed) for seed in range(16)])) == alone
    assert is_idle(llm)


@pytest.mark.parametrize("variant", KINDS[:3])
def test_users_who_take_turns_keep_their_prefixes(variant, load):
    model, llm = load(variant)
    chats = [random_tokens(40, seed=user) for user in range(2)]
    for turn in range(3):
        for chat in chats:
            reply = list(llm.generate_tokens(chat, max_tokens=10, stop_tokens=()))
            assert reply == greedy(model, chat, 10)
            assert llm.statistics.computed_prompt_tokens == (6 if turn else 40)
            chat += reply + random_tokens(5)


def test_a_generation_that_is_closed_or_not_read_lets_others_run(load):
    model, llm = load()
    prompts = [random_tokens(100, seed=seed) for seed in range(7)]
    streams = [llm.generate_tokens(prompt, max_tokens=150) for prompt in prompts]
    assert [next(stream) for stream in streams] == [greedy(model, prompt, 1)[0] for prompt in prompts]
    for stream in streams:
        stream.close()
    assert is_idle(llm)


def test_logits_that_are_not_finite_fail_only_their_own_request(device, tmp_path):
    model = random_model("qwen3")
    model.model.embed_tokens.weight[13] = torch.nan
    llm = ferrule.llm.load(save_folder(model, tmp_path), device=device, precision="f32")
    good, bad = llm.generate_tokens([1, 2], max_tokens=3), llm.generate_tokens([1, 13] * 40)
    with pytest.raises(ferrule.ModelError, match="not finite"):
        list(bad)
    assert list(good) == greedy(model, [1, 2], 3)
    assert list(llm.generate_tokens([4], max_tokens=3)) == greedy(model, [4], 3)
