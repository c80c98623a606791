"""Batches, prefixes, sampling and speculation."""

import copy
import functools
import itertools

import numpy as np
import pytest

import ferrule
from checkpoints import greedy, logits_of, random_model, random_tokens, randomize, save_folder, torch


@functools.cache
def loaded(variant, device, base):
    model = random_model(variant)
    path = save_folder(model, base / f"{variant}-{device}")
    return model, ferrule.llm.load(path, device=device, precision="f32", sequences=3, context=100)


@pytest.fixture(params=["qwen3", "qwen3_5"])
def pair(request, device, tmp_path_factory):
    model, llm = loaded(request.param, device, tmp_path_factory.getbasetemp())
    llm.reset()
    return model, llm


@pytest.fixture
def plain(device, tmp_path_factory):
    return loaded("qwen3", device, tmp_path_factory.getbasetemp())


def test_a_batch_of_unequal_lengths(pair):
    model, llm = pair
    prompts = [random_tokens(count, seed=count) for count in (1, 98, 70, 2, 9)]
    expected = [greedy(model, prompt, min(6, 101 - len(prompt))) for prompt in prompts]
    assert llm.generate_batch(prompts, max_tokens=6) == expected
    stop = expected[0][2]
    cut = [tokens[: tokens.index(stop)] if stop in tokens else tokens for tokens in expected]
    assert llm.generate_batch(prompts, max_tokens=6, stop_tokens=[stop]) == cut


def test_a_prefix_is_computed_once(pair):
    model, llm = pair
    prefix = random_tokens(70)
    prompts = [prefix + ending for ending in ([1], [2, 3], [4, 5, 6])]
    answers = llm.generate_batch(prompts, max_tokens=3)
    assert answers == [greedy(model, prompt, 3) for prompt in prompts]
    assert (llm.statistics.prompt_tokens, llm.statistics.computed_prompt_tokens) == (216, 76)

    continued = prompts[0] + answers[0] + [7]
    assert list(llm.generate_tokens(continued, max_tokens=3)) == greedy(model, continued, 3)
    assert llm.statistics.computed_prompt_tokens == 2
    # Recurrent layers cannot go back.
    assert list(llm.generate_tokens([*prefix[:50], 8], max_tokens=3)) == greedy(model, [*prefix[:50], 8], 3)
    assert llm.statistics.computed_prompt_tokens == (1 if llm.architecture == "qwen3" else 51)


@pytest.mark.parametrize(
    ("temperature", "top_k", "top_p", "min_p"),
    [(1.5, 0, 1, 0), (0.7, 5, 1, 0), (1, 0, 0.4, 0), (2, 10, 0.7, 0), (1, 0, 1, 0.2)],
)
def test_sampling_follows_the_distribution(plain, temperature, top_k, top_p, min_p):
    from transformers import MinPLogitsWarper, TemperatureLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

    model, llm = plain
    scores = torch.from_numpy(logits_of(model, [5, 6])[-1:])
    for warp in (
        TemperatureLogitsWarper(float(temperature)),
        TopKLogitsWarper(top_k or 101),
        TopPLogitsWarper(top_p),
        MinPLogitsWarper(min_p),
    ):
        scores = warp(None, scores)
    expected, draws = scores.softmax(-1)[0].numpy(), 3000
    drawn = llm.generate_batch(
        [[5, 6]] * draws, max_tokens=1, temperature=temperature, top_k=top_k, top_p=top_p, min_p=min_p, seed=1
    )
    counts = np.bincount(np.ravel(drawn), minlength=101)
    assert not counts[expected == 0].any()
    assert (np.abs(counts - draws * expected) <= 4.5 * np.sqrt(draws * expected) + 2).all()


def test_sampling_from_a_vocabulary_of_several_pieces(device, tmp_path):
    model = random_model("qwen3", vocab_size=2500)
    llm = ferrule.llm.load(save_folder(model, tmp_path), device=device, precision="f32")
    tokens, draws = [0, 1023, 1024, 2047, 2499], 2000
    bias = dict(zip(tokens, (30 - logits_of(model, [5])[-1, tokens]).tolist(), strict=True))
    drawn = llm.generate_batch([[5]] * draws, max_tokens=1, temperature=1, logit_bias=bias, seed=1)
    counts = np.bincount(np.ravel(drawn), minlength=2500)[tokens]
    assert counts.sum() == draws
    assert np.abs(counts - draws / 5).max() < 80


def test_penalties_and_a_bias_follow_their_definitions(plain):
    model, llm = plain
    prompt, bias, tokens = random_tokens(9), {3: 2.5, 7: -np.inf}, []
    for _ in range(30):
        scores, seen = logits_of(model, prompt + tokens)[-1], list(set(prompt + tokens))
        scores[seen] = np.where(scores[seen] < 0, scores[seen] * 1.2, scores[seen] / 1.2)
        counts = np.bincount(tokens, minlength=101)
        scores += 0.8 * (counts > 0) - 0.3 * counts
        scores[list(bias)] += list(bias.values())
        tokens.append(int(scores.argmax()))
    settings = {"repetition_penalty": 1.2, "presence_penalty": -0.8, "frequency_penalty": 0.3, "logit_bias": bias}
    assert list(llm.generate_tokens(prompt, max_tokens=30, **settings)) == tokens


def test_a_seed_decides_the_tokens(plain):
    _, llm = plain

    def sample(seed, **settings):
        return list(llm.generate_tokens([3], max_tokens=20, temperature=1, seed=seed, **settings))

    assert sample(1) == sample(1) != sample(2)
    assert sample(None) != sample(None)
    assert llm.generate_batch([[3], [4]], max_tokens=20, temperature=1, seed=1)[0] == sample(1)
    assert sample(1, top_k=1) == list(llm.generate_tokens([3], max_tokens=20))


def test_nothing_compiles_after_loading(plain):
    _, llm = plain
    before = ferrule.cache_stats()
    assert len(list(llm.generate_tokens([1], max_tokens=1000, temperature=1))) == 100
    assert (ferrule.cache_stats().hits, ferrule.cache_stats().misses) == (before.hits, before.misses)


def test_mistakes_are_named(plain):
    _, llm = plain
    for prompt, message in (
        ([1] * 101, "101 tokens, and the context holds 100"),
        ([], "no tokens"),
        ([101], "no token 101"),
        ([1.5], "integers"),
    ):
        for call in llm.logits, llm.generate_tokens:
            with pytest.raises(ferrule.InputError, match=message):
                call(prompt)
    for name, value in (
        ("temperature", -1),
        ("top_p", 0),
        ("top_k", -1),
        ("max_tokens", -1),
        ("min_p", 2),
        ("repetition_penalty", 0),
        ("presence_penalty", np.nan),
        ("top_logprobs", 21),
    ):
        with pytest.raises(ferrule.InputError, match=name):
            llm.generate_tokens([1], **{name: value})
    with pytest.raises(ferrule.ModelError, match="no tokenizer"):
        llm.generate("Hello")


class PredictionHead(torch.nn.Module):
    """With the names that Qwen3.5's files use."""

    def __init__(self, model):
        super().__init__()
        width = model.config.hidden_size
        self.fc = torch.nn.Linear(2 * width, width, bias=False)
        self.pre_fc_norm_embedding, self.pre_fc_norm_hidden, self.norm = (
            copy.deepcopy(model.model.norm) for _ in range(3)
        )
        self.layers = torch.nn.ModuleList([copy.deepcopy(model.model.layers[1])])
        randomize(self.requires_grad_(False))

    def drafts(self, model, tokens):
        """For each token from the second on, a guess at the one after it."""
        ids, count = torch.tensor([tokens]), len(tokens) - 1
        embedded, hidden = model.model.embed_tokens(ids[:, 1:]), model.model(ids[:, :-1]).last_hidden_state
        joined = self.fc(torch.cat([self.pre_fc_norm_embedding(embedded), self.pre_fc_norm_hidden(hidden)], -1))
        angles = model.model.rotary_emb(joined, torch.arange(count).expand(3, 1, count))
        mask = torch.full((1, 1, count, count), -torch.inf).triu(1)
        return (
            model.lm_head(self.norm(self.layers[0](joined, position_embeddings=angles, attention_mask=mask)))[0]
            .argmax(-1)
            .tolist()
        )


def test_speculation_changes_no_token(device, tmp_path):
    # With so few tokens, a random head is often right and often wrong.
    model = random_model("qwen3_5", vocab_size=3)
    head = PredictionHead(model)
    path = save_folder(model, tmp_path, {f"mtp.{name}": weight for name, weight in head.named_parameters()})
    llm = ferrule.llm.load(path, device=device, precision="f32")
    assert not llm.report.copied_states
    verdicts = set()
    for length in (5, 70):
        prompt = random_tokens(length, 3, seed=length)
        llm.reset()
        tokens = list(llm.generate_tokens(prompt, max_tokens=40))
        whole = prompt + greedy(model, prompt, 41)
        assert tokens == whole[length:-1]
        drafts, last, outcomes = head.drafts(model, whole), length, []
        while last < length + 39:
            outcomes.append(drafts[last - 1] == whole[last + 1])
            last += 1 + outcomes[-1]
        assert (llm.statistics.drafts, llm.statistics.accepted_drafts) == (len(outcomes), sum(outcomes))
        verdicts |= set(itertools.pairwise(outcomes))
        # The state that speculation leaves serves the next prompt.
        assert list(llm.generate_tokens([*prompt, *tokens, 1], max_tokens=4)) == greedy(model, [*prompt, *tokens, 1], 4)
        assert llm.statistics.computed_prompt_tokens == 2
    assert len(verdicts) == 4

    without = ferrule.llm.load(path, device=device, precision="f32", speculate=False)
    assert list(without.generate_tokens(prompt, max_tokens=40)) == tokens
    assert without.statistics.drafts == 0

    # The token after a draft is penalized for the draft too.
    penalizing = ferrule.llm.load(path, device=device, precision="f32", repetition_penalty=3)
    expected = model.generate(torch.tensor([[0]]), max_new_tokens=20, repetition_penalty=3.0)[0, 1:].tolist()
    assert list(penalizing.generate_tokens([0], max_tokens=20)) == expected
