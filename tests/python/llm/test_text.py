"""Tokenizers, chat, artifacts and the command line, with a real model."""

import json
import subprocess
import sys

import numpy as np
import pytest

import ferrule
from checkpoints import logits_of, random_model, save_gguf, torch, transformers
from ferrule.llm._language_model import _local_path
from ferrule.llm._text.tokenizer import Tokenizer

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"
TEXTS = ["Hello, world!", "  It's 12345 o'clock\n\n", "naïve 東京 🙂🙂 ok", "<|im_start|>user\nHi<|im_end|>"]
QUESTION = [{"role": "user", "content": "What is the capital of France?"}]


@pytest.fixture(scope="module")
def folder():
    try:
        return _local_path(NAME)
    except ferrule.ModelError as error:
        pytest.skip(str(error))


def test_a_real_model(folder, device):
    shares = []
    llm = ferrule.llm.load(NAME, device=device, precision="f32", context=256, progress=shares.append)
    assert shares == sorted(shares)
    assert shares[-1] == 1
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    tokens = tokenizer.apply_chat_template(QUESTION, add_generation_prompt=True)["input_ids"]
    assert llm._tokenizer.encode_chat(QUESTION) == tokens
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32).requires_grad_(False)
    np.testing.assert_allclose(llm.logits(tokens), logits_of(model, tokens), atol=1e-3, rtol=0)
    pieces = list(llm.chat(QUESTION, max_tokens=100))
    assert "Paris" in "".join(pieces)
    assert 1 < len(pieces) < 100


def test_a_byte_level_vocabulary_in_gguf(folder):
    original = json.loads((folder / "tokenizer.json").read_text())
    tokens = sorted(original["model"]["vocab"], key=original["model"]["vocab"].get)
    special = {added["content"] for added in original["added_tokens"]}
    settings = {"model": "gpt2", "pre": "smollm", "tokens": tokens, "merges": original["model"]["merges"]}
    settings["token_type"] = [3 if token in special else 1 for token in tokens]
    ours = Tokenizer({f"tokenizer.ggml.{key}": value for key, value in settings.items()})
    reference = transformers.PreTrainedTokenizerFast(tokenizer_file=str(folder / "tokenizer.json"))
    for text in TEXTS:
        assert ours.encode(text) == reference.encode(text)
        pieces = list(ours.stream(ours.encode(text)))
        assert "".join(pieces) == reference.decode(reference.encode(text), skip_special_tokens=True)
        assert not any("\ufffd" in piece for piece in pieces)


TEMPLATE = "{{ bos_token }}{% for message in messages %}{{ message.content }}{% endfor %}"
PIECES = [
    "<unk>",
    "<s>",
    "</s>",
    *(f"<0x{byte:02X}>" for byte in range(256)),
    "▁a",
    "bc",
    "ab",
    "▁abc",
    "▁",
    "a",
    "b",
    "c",
]


def with_pieces(template):
    def change(writer):
        writer.add_tokenizer_model("llama")
        writer.add_token_list(PIECES)
        writer.add_token_scores([-float(i) for i in range(len(PIECES))])
        writer.add_token_types([2, 3, 3] + [6] * 256 + [1] * 8)
        writer.add_bos_token_id(1)
        writer.add_eos_token_id(2)
        writer.add_chat_template(template)

    return change


@pytest.fixture
def small(tmp_path):
    return save_gguf(
        random_model("llama2", vocab_size=len(PIECES)), tmp_path / "model.gguf", change=with_pieces(TEMPLATE)
    )


@pytest.mark.parametrize("suffix", ["so", "bc"])
def test_an_artifact_holds_the_model_and_its_tokenizer(small, suffix, device, tmp_path):
    llm = ferrule.llm.load(small, device=device)
    assert [PIECES[token] for token in llm.encode("abc ab é")] == ["<s>", "▁abc", "▁a", "b", "▁", "<0xC3>", "<0xA9>"]
    assert llm.decode(llm.encode("abc ab é")) == "abc ab é"
    with pytest.raises(ferrule.InputError, match="vocabulary"):
        llm.decode([len(PIECES)])
    with pytest.raises(ferrule.OptionError, match="takes max_tokens"):
        llm.generate("abc", max_new_tokens=3)
    llm.save(artifact := tmp_path / "saved" / f"model.{suffix}")
    small.unlink()
    assert list(ferrule.llm.load(artifact).chat(QUESTION, max_tokens=30)) == list(llm.chat(QUESTION, max_tokens=30))
    with pytest.raises(ferrule.OptionError, match="cannot be changed"):
        ferrule.llm.load(artifact, context=7)


def test_a_schema_is_followed_with_pieces_that_mark_spaces(small):
    llm, expected = ferrule.llm.load(small), {"abc a": "é</s>"}
    stream = llm.chat(QUESTION, json_schema={"const": expected})
    assert (json.loads("".join(stream)), stream.finish_reason) == (expected, "stop")


def test_a_template_is_sandboxed():
    files = {"tokenizer.ggml.model": "llama", "tokenizer.ggml.tokens": ["a"], "tokenizer.ggml.scores": [0]}
    with pytest.raises(ferrule.ModelError, match="unsafe"):
        Tokenizer(files | {"tokenizer.chat_template": "{{ messages.__class__.__mro__ }}"}).encode_chat(QUESTION)
    with pytest.raises(ferrule.InputError, match="roles must alternate"):
        Tokenizer(files | {"tokenizer.chat_template": "{{ raise_exception('roles must alternate') }}"}).encode_chat(
            QUESTION
        )


def test_the_command_line(small):
    def run(*arguments, status=0, typed=b""):
        command = [sys.executable, "-m", "ferrule._llm_cli", *map(str, arguments)]
        result = subprocess.run(command, input=typed, capture_output=True, check=False)
        assert result.returncode == status, result.stderr
        return (result.stderr if status else result.stdout).decode()

    llm = ferrule.llm.load(small)
    expected = "".join(llm.generate("abc", max_tokens=9, temperature=1, seed=4)) + "\n"
    flags = "--max-tokens", 9, "--temperature", 1, "--seed", 4, "--threads", 1, "--no-nan=false"
    assert run("generate", "--dce", small, "abc", *flags) == expected
    assert (
        run("chat", small, "--max-tokens", 9, typed=b"abc\r\n")
        == "".join(llm.chat([{"role": "user", "content": "abc"}], max_tokens=9)) + "\n"
    )
    assert json.loads(run("bench", small, "--prompt-tokens", 20, "--json"))["decode_tokens_per_second"] > 0
    run("save", small, "-o", small.with_suffix(".so"))
    assert "context holds 300" in run("generate", small.with_suffix(".so"), typed=b"c" * 400, status=1)
    assert "precision" in run("generate", small, "a", "--precision", "f8", status=2)
