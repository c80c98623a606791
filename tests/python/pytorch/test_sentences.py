"""`Embedder` and `Reranker` against sentence-transformers, on tiny models that it has saved."""

import json
import shutil
import string

import numpy as np
import pytest

import ferrule
from support import fresh_python

st = pytest.importorskip("sentence_transformers")
torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")
modules = pytest.importorskip("sentence_transformers.sentence_transformer.modules")
# Guard pages would repeat every kernel of a network that other tests cover.
pytestmark = pytest.mark.unsanitized

WIDTH = 16
TEXTS = ["", " ", "Hello, World", "a", "Grüße aus 東京 🙂", "the long one " * 40, "[SEP] in [PAD] a text", "b c d"]
INPUTS = ("input_ids", "attention_mask", "token_type_ids")


def tiny_bert(folder, architecture):
    letters = [*string.ascii_letters, "ü", "東"]
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *letters, *(f"##{letter}" for letter in letters)]
    vocabulary = {word: number for number, word in enumerate(words)}
    transformers.BertTokenizer(vocabulary, do_lower_case=False).save_pretrained(folder)
    sizes = {"hidden_size": WIDTH, "intermediate_size": 32, "num_attention_heads": 2, "num_hidden_layers": 1}
    config = transformers.BertConfig(
        vocab_size=len(words), max_position_embeddings=48, num_labels=1, initializer_range=0.3, **sizes
    )
    torch.manual_seed(0)
    network = architecture(config).eval()
    network.save_pretrained(folder)
    return network


@pytest.fixture(scope="module")
def bert(tmp_path_factory):
    """Its weights, and beside their folder its ONNX file."""
    folder = tmp_path_factory.mktemp("bert") / "weights"
    network = tiny_bert(folder, transformers.BertModel)

    class Positional(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.network = network

        def forward(self, *inputs):
            return self.network(**dict(zip(INPUTS, inputs, strict=True))).last_hidden_state

    names = {"input_names": list(INPUTS), "output_names": ["last_hidden_state"]}
    axes = {name: {0: "batch", 1: "length"} for name in INPUTS}
    example = tuple(torch.tensor([[1, 1, 1], [1, 1, 0]]) for _ in INPUTS)
    torch.onnx.export(
        Positional().eval(), example, folder.parent / "model.onnx", dynamic_axes=axes, dynamo=False, **names
    )
    return folder


@pytest.fixture(autouse=True)
def one_cache(bert, monkeypatch):
    monkeypatch.setenv("FERRULE_CACHE_DIR", str(bert.parent / "cache"))


def saved(bert, folder, *steps, **settings):
    st.SentenceTransformer(modules=[modules.Transformer(str(bert)), *steps], device="cpu", **settings).save(
        str(folder), create_model_card=False
    )
    (folder / "onnx").mkdir()
    shutil.copy(bert.parent / "model.onnx", folder / "onnx")
    return folder


def change(path, **settings):
    path.write_text(json.dumps(json.loads(path.read_text()) | settings))


def assert_close(actual, expected):
    np.testing.assert_allclose(actual, expected, rtol=1e-4, atol=1e-5, strict=True)


def assert_encodes_alike(folder, embedder=None, **keywords):
    expected = st.SentenceTransformer(str(folder), device="cpu").encode(TEXTS, **keywords)
    assert_close((embedder or ferrule.Embedder(folder)).encode(TEXTS, **keywords), expected)


@pytest.mark.parametrize("include_prompt", [True, False])
def test_every_pooling_with_prompts(bert, tmp_path, include_prompt):
    pooling = modules.Pooling(WIDTH, modules.Pooling.POOLING_MODES[::-1], include_prompt)
    folder = saved(
        bert, tmp_path, pooling, prompts={"query": "find ", "document": "a "}, default_prompt_name="document"
    )
    embedder = ferrule.Embedder(folder)
    for keywords in {}, {"prompt_name": "query"}, {"prompt": ""}, {"prompt": "Other ", "batch_size": 3}:
        assert_encodes_alike(folder, embedder, **keywords)


def test_projections_norms_and_truncated_vectors(bert, tmp_path):
    norm = modules.LayerNorm(12)
    torch.nn.init.normal_(norm.norm.weight), torch.nn.init.normal_(norm.norm.bias)
    residual = modules.Dense(12, 8, bias=False, activation_function=torch.nn.GELU(), use_residual=True)
    steps = modules.Pooling(WIDTH), modules.Dense(WIDTH, 12), norm, residual, modules.Normalize()
    folder = saved(bert, tmp_path, *steps)
    change(folder / "config_sentence_transformers.json", truncate_dim=5)
    (folder / "2_Dense/model.safetensors").unlink()
    torch.save(steps[1].state_dict(), folder / "2_Dense/pytorch_model.bin")
    assert_encodes_alike(folder)


def test_the_files_of_older_releases(bert, tmp_path):
    folder = saved(bert, tmp_path, modules.Pooling(WIDTH))
    (folder / "sentence_bert_config.json").write_text('{"max_seq_length": 9, "do_lower_case": true}')
    switches = {"pooling_mode_mean_tokens": True, "pooling_mode_max_tokens": False, "pooling_mode_cls_token": True}
    (folder / "1_Pooling/config.json").write_text(json.dumps({"word_embedding_dimension": WIDTH} | switches))
    change(folder / "tokenizer_config.json", truncation_side="left", strip_accents=True)
    assert_encodes_alike(folder)


def test_shapes_of_results_and_mistakes_in_calls(bert):
    embedder = ferrule.Embedder(bert, onnx=bert.parent / "model.onnx", max_length=6)
    assert (embedder.encode([]).shape, embedder.encode("a").shape, embedder.width) == ((0, WIDTH), (WIDTH,), WIDTH)
    assert_close(embedder.encode(iter(["a b c d e f g"])), embedder.encode(["a b c d"]))
    many = [TEXTS[number * 5 % len(TEXTS)] for number in range(9000)]
    assert_close(embedder.encode(many)[-len(TEXTS) :], embedder.encode(many[-len(TEXTS) :]))
    assert sum(len(embedder.model.run(feeds)["last_hidden_state"]) for feeds in embedder.feeds(TEXTS)) == len(TEXTS)
    for texts, text in (["a", None], "text 1 must be a string"), (3, "list of strings"), (["\ud83d"], "surrogate"):
        with pytest.raises(ferrule.InputError, match=text):
            embedder.encode(texts)
    for keywords, text in ({"prompt_name": "query"}, "no prompt named 'query'"), ({"batch_size": 0}, "at least 1"):
        with pytest.raises(ferrule.OptionError, match=text):
            embedder.encode(["a"], **keywords)


@pytest.mark.parametrize(
    ("path", "content", "text"),
    [
        ("modules.json", '[{"type": "custom_st.Transformer"}]', "no code of a model's own"),
        ("modules.json", '[{"type": "sentence_transformers.models.StaticEmbedding"}]', "StaticEmbedding"),
        ("modules.json", "[", "cannot read modules.json"),
        ("1_Pooling/config.json", '{"pooling_mode": "median"}', "pooling mode median"),
        ("1_Pooling/config.json", None, "no file 1_Pooling/config.json"),
        ("2_Dense/config.json", '{"activation_function": "mine.Tanh"}', "activation mine.Tanh"),
        ("sentence_bert_config.json", '{"processing_kwargs": {"text": {"max_length": 4}}}', "processing_kwargs"),
        ("config_sentence_transformers.json", '{"model_type": "SparseEncoder"}', "SparseEncoder"),
    ],
)
def test_what_cannot_be_followed_is_refused(bert, tmp_path, path, content, text):
    folder = saved(bert, tmp_path, modules.Pooling(WIDTH), modules.Dense(WIDTH, 4))
    (folder / path).unlink()
    if content:
        (folder / path).write_text(content)
    with pytest.raises(ferrule.ModelError, match=text):
        ferrule.Embedder(folder)


def test_weights_that_would_be_random_are_refused(bert, tmp_path):
    with pytest.raises(ferrule.ModelError, match="no head that scores"):
        ferrule.Reranker(bert)
    folder = shutil.copytree(bert, tmp_path / "deeper")
    change(folder / "config.json", num_hidden_layers=2)
    with pytest.raises(ferrule.ModelError, match=r"lacks 16 weights .* encoder\.layer\.1"):
        ferrule.Embedder(folder)


def test_weights_are_compiled_once_and_again_when_they_change(bert, tmp_path):
    folder = shutil.copytree(bert, tmp_path / "copy")
    assert_encodes_alike(folder)
    code = "import ferrule, sys; ferrule.Embedder(sys.argv[1]).encode(['a']); print('torch' in sys.modules)"
    assert fresh_python(code, folder) == "False\n"
    transformers.BertModel(transformers.AutoConfig.from_pretrained(folder)).save_pretrained(folder)
    assert_encodes_alike(folder)
    assert len(list(bert.parent.glob("cache/*.network1"))) == 1
    ferrule.clear_cache()
    assert not list(bert.parent.glob("cache/*"))


def test_a_reranker_with_its_default_activation_and_a_named_one(tmp_path):
    tiny_bert(tmp_path, transformers.BertForSequenceClassification)
    reranker, reference = ferrule.Reranker(tmp_path), st.CrossEncoder(str(tmp_path), device="cpu")
    for query in "", "Which one", "a long query " * 20:
        assert_close(reranker.score(query, TEXTS), reference.predict([(query, text) for text in TEXTS]))
    assert reranker.score("a", []).shape == (0,)
    with pytest.raises(ferrule.InputError, match="list of strings, not str"):
        reranker.score("a", "b")
    (tmp_path / "config_sentence_transformers.json").write_text('{"activation_fn": "torch.nn.modules.linear.Identity"}')
    expected = reference.predict([("a", text) for text in TEXTS], activation_fn=torch.nn.Identity())
    assert_close(ferrule.Reranker(tmp_path).score("a", TEXTS), expected)
