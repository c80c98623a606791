"""What a trainer does besides arithmetic: its programs, its loop, its exports and its errors."""

import json

import numpy as np
import onnx
import onnxruntime
import pytest

import ferrule
from ferrule import nn, ops, optim
from small_runs import batches, classifier, samples, stateful_trainer
from support import kernels_asked_for, mlp, node, normal, onnx_model, tensor


def test_nothing_compiles_after_the_first_use(device):
    trainer = stateful_trainer(compile_options={"device": device})
    assert trainer.reports() == {}
    trainer.fit(batches(16), batches(8))
    assert set(trainer.reports()) == {"gradient", "optimizer", "evaluation", "metric"}
    before = kernels_asked_for()
    trainer.fit(batches(51, 5), batches(22, 7), epochs=3)
    assert kernels_asked_for() == before


def test_a_short_last_batch_weighs_right(device):
    metrics = {"first": lambda logits, _: logits[:, 0]}
    trainer = ferrule.Trainer(classifier(dropout=0.5), metrics=metrics, compile_options={"device": device})
    weights, (x, y) = trainer.params(), samples(19)
    logits = (
        np.maximum(x @ weights["hidden.weight"] + weights["hidden.bias"], 0) @ weights["head.weight"]
        + weights["head.bias"]
    )
    loss = np.log(np.exp(logits).sum(-1)) - logits[np.arange(19), y]
    expected = {"loss": loss.mean(), "accuracy": (logits.argmax(-1) == y).mean(), "first": logits[:, 0].mean()}
    for _ in range(2):
        assert trainer.evaluate(batches(19)) == pytest.approx(expected, rel=1e-5)


def test_dropout_draws_afresh_for_each_step_layer_and_seed(device):
    def masks(**options):
        graph = ferrule.Graph()
        first, second = (ops.dropout(graph.param(name, np.zeros(20000, np.float32)), 0.25) for name in "ab")
        graph.output("y", ops.sum(first + second))
        trainer = ferrule.Trainer(graph, "none", optim.SGD(0.75, maximize=True), options | {"device": device})
        history = [trainer.params()]
        for _ in range(2):
            trainer.step({})
            history.append(trainer.params())
        return [np.round(history[step + 1][name] - history[step][name], 5) for step in range(2) for name in "ab"]

    drawn = np.stack(masks() + masks(rng={"seed": 1}))
    assert set(drawn.ravel()) == {0, 1}
    np.testing.assert_allclose(drawn.mean(-1), 0.75, atol=0.015)
    np.testing.assert_allclose(np.corrcoef(drawn), np.eye(8), atol=0.03)
    np.testing.assert_array_equal(masks(), drawn[:4])


def test_dropout_draws_afresh_in_each_step_of_a_scan():
    graph = ferrule.Graph()
    weights = graph.param("weights", np.zeros(4000, np.float32))
    _, [y] = ops.scan(lambda _, step: ([], [step[0] * ops.dropout(weights, 0.5)]), [], [graph.input("x", [2, 1])])
    graph.output("y", y)
    trainer = ferrule.Trainer(graph, "none", optim.SGD(4000))
    trainer.step(np.ones((2, 1), np.float32))
    assert np.unique(trainer.params()["weights"].round()).tolist() == [-2, -1, 0]


def test_bf16_keeps_f32_weights(device):
    runs = [
        ferrule.Trainer(
            classifier(64), optimizer=optim.SGD(1e-4), compile_options={"precision": each, "device": device}
        )
        for each in ("f32", "bf16")
    ]
    start = runs[0].params()["head.weight"]
    for trainer in runs:
        trainer.fit(batches(160, 32))
    exact, narrow = (trainer.params()["head.weight"] - start for trainer in runs)
    assert np.linalg.norm(narrow - exact) < 0.05 * np.linalg.norm(exact)


def test_frozen_weights_and_statistics_stay(tmp_path):
    trainer = ferrule.Trainer(classifier(normalises=True), trained=["h*", "norm.weight"], frozen="hidden.*")
    assert set(trainer.params()) == {"head.weight", "head.bias", "norm.weight"}
    x, y = samples(8)
    assert trainer.evaluate([(x, y)])["loss"] == pytest.approx(trainer.step(x, y))


def test_a_loss_that_is_not_finite_names_the_step_and_spoils_nothing(device):
    trainer = stateful_trainer(compile_options={"device": device})
    trainer.fit(batches(32))
    before, (x, y) = trainer.params(), samples(8)
    with pytest.raises(ferrule.TrainingError, match="nan in step 3"):
        trainer.step(x * np.float32("nan"), y)
    np.testing.assert_equal(trainer.params(), before)
    trainer.fit(batches(32))
    assert all(np.isfinite(array).all() for array in trainer.params().values())


def test_early_stopping_logs_and_the_best_checkpoint(tmp_path, capsys):
    events = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    trainer = ferrule.Trainer(classifier(), optimizer=optim.SGD(lambda step: 0.3 if step < 14 else 0), clip_norm=5)
    validation = batches(30, seed=1)
    history = trainer.fit(
        batches(),
        validation,
        50,
        patience=2,
        checkpoints=tmp_path,
        log=tmp_path / "log.jsonl",
        tensorboard=tmp_path,
        progress=True,
    )
    assert [(record["epoch"], record["step"]) for record in history] == [(1, 7), (2, 14), (3, 21), (4, 28)]
    assert "epoch 4/50" in capsys.readouterr().err
    lines = [json.loads(line) for line in (tmp_path / "log.jsonl").read_text().splitlines()]
    assert [line for line in lines if "validation_loss" in line] == history
    assert [(line["step"], line["lr"]) for line in lines if "gradient_norm" in line][13:15] == [(14, 0.3), (15, 0)]
    assert [each.step for each in events.EventAccumulator(str(tmp_path)).Reload().Scalars("validation_accuracy")] == [
        7,
        14,
        21,
        28,
    ]
    trainer.resume(tmp_path / "best.safetensors")
    assert (trainer.steps, trainer.evaluate(validation)["loss"]) == (14, history[1]["validation_loss"])


def test_the_forms_of_a_batch():
    x, y = samples(8)
    trainer = ferrule.Trainer(classifier())
    forms = [(x, y), [(x,), y], ({"x": x}, y.astype(np.int32)), {"x": x, "labels": y[:, None]}]
    assert len({trainer.evaluate([form], prefetch=0)["loss"] for form in forms}) == 1


def every_layer():
    graph = ferrule.Graph()
    x = nn.conv(graph.input("x", ["batch", 2, 8, "width"]), "conv", 8, [3, 3], strides=[1, 2], padding=[1, 1])
    x = ops.average_pool(
        ops.max_pool(ops.relu(nn.batch_norm(x, "norm")), [3, 1], strides=[2, 1], padding=[1, 0]), [2, 1]
    )
    x = ops.reshape(ops.transpose(x, [0, 3, 1, 2]), ["batch", -1, 16])
    x = nn.layer_norm(x + nn.embedding(graph.arange(x.shape[1]), "positions", 9, 16), "layer_norm")
    heads = ops.transpose(ops.reshape(x, ["batch", -1, 2, 8]), [0, 2, 1, 3])
    x = ops.reshape(ops.transpose(ops.attention(heads, heads, heads, causal=True), [0, 2, 1, 3]), x.shape)
    x = ops.dropout(ops.gelu(ops.concat([ops.cumsum(x, 1)[:, -1], ops.mean(x, 1)[:, ::2]], 1)), 0.1)
    graph.output("logits", nn.linear(nn.rms_norm(x, "rms_norm"), "head", 3))
    return graph


def test_a_built_model_exports_to_onnx_and_to_an_artifact(tmp_path):
    trainer = ferrule.Trainer(
        every_layer(), metrics={"first": lambda logits, _: logits[:, 0]}, compile_options={"opt_level": 1}
    )
    trainer.fit([(normal(4, 2, 8, 9), np.arange(4) % 3)], epochs=3)
    trainer.export(tmp_path / "new" / "model.onnx")
    trainer.export(tmp_path / "model.so")
    onnx.checker.check_model(tmp_path / "new" / "model.onnx", full_check=True)
    session, artifact = (
        onnxruntime.InferenceSession(tmp_path / "new" / "model.onnx"),
        ferrule.load(tmp_path / "model.so"),
    )
    assert artifact.metadata["options"]["opt_level"] == 1
    for x in (normal(1, 2, 8, 1), normal(5, 2, 8, 12)):
        [logits] = session.run(None, {"x": x})
        np.testing.assert_allclose(logits, artifact(x)["logits"], atol=1e-5)
        assert trainer.evaluate([(x, np.zeros(len(x), int))])["first"] == pytest.approx(logits[:, 0].mean(), abs=1e-5)


def test_onnx_cannot_name_an_output_like_an_input(tmp_path):
    graph = ferrule.Graph()
    graph.output("x", graph.input("x", [2]) * graph.param("scale", np.ones(2, np.float32)))
    with pytest.raises(ferrule.Error, match="both be named 'x'"):
        ferrule.Trainer(graph, "mse").export(tmp_path / "model.onnx")


def test_an_onnx_export_keeps_its_types_brings_external_data_and_does_not_drop(tmp_path):
    nodes = [
        node("MatMul", ["x", "frozen"], "a"),
        node("Dropout", ["a", "ratio", "on"], "b"),
        node("MatMul", ["b", "w"], "y"),
    ]
    weights = {"frozen": normal(6, 200), "w": normal(200, 3) / 50, "ratio": np.float32(0.5)}
    weights = {name: array.astype(np.float16) for name, array in weights.items()} | {"on": np.array(True)}
    model = onnx_model(nodes, [tensor("x", ["batch", 6], np.float16)], [tensor("y", ["batch", 3], np.float16)], weights)
    onnx.save(model, tmp_path / "model.onnx", save_as_external_data=True, location="weights")
    trainer = ferrule.Trainer(tmp_path / "model.onnx", frozen="frozen")
    x, y = samples(8)
    trainer.step(x := x.astype(np.float16), y)
    trainer.export(tmp_path / "elsewhere" / "tuned.onnx")
    [logits] = onnxruntime.InferenceSession(tmp_path / "elsewhere" / "tuned.onnx").run(None, {"x": x})
    assert trainer.params()["w"].dtype == np.float32
    np.testing.assert_allclose(logits, x @ weights["frozen"] @ trainer.params()["w"], atol=1e-2)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"compile_options": {"donated_args": "none"}}, "must be auto"),
        ({"compile_options": {"precison": "bf16"}}, "Did you mean 'precision'"),
        ({"loss": "crossentropy"}, "Did you mean 'cross_entropy'"),
        ({"accumulate": 0}, "at least 1"),
        ({"clip_norm": -1}, "positive"),
        ({"optimizer": optim.Adam(betas=(0.9, 1))}, "beta2 must be"),
        ({"optimizer": optim.SGD(nesterov=True)}, "needs momentum"),
        ({"optimizer": "adam"}, "ferrule.optim"),
    ],
)
def test_options_are_checked_before_the_model_is_read(options, message):
    with pytest.raises(ferrule.OptionError, match=message):
        ferrule.Trainer("missing.onnx", **options)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"frozen": "w3"}, "matches no weight"),
        ({"optimizer": optim.SGD(groups=[{"params": "*.bias"}])}, "matches no weight"),
        ({"output": "hiden"}, "Did you mean 'hidden'"),
        ({"output": "hidden", "trained": "w2"}, "no weight that is trained"),
    ],
)
def test_names_that_the_model_lacks(options, message):
    with pytest.raises(ferrule.OptionError, match=message):
        ferrule.Trainer(mlp(), **options)


def test_bad_batches_change_nothing():
    trainer = ferrule.Trainer(classifier())
    before, (x, y) = trainer.params(), samples(8)
    for target, message in [
        (y[:5], "target must have"),
        (y + 3, "out of range"),
        (y - 5, "out of range"),
        (y * 1.0, "integers"),
        (None, "needs a target"),
    ]:
        with pytest.raises(ferrule.InputError, match=message):
            trainer.step(x, target)
    np.testing.assert_equal(trainer.params(), before)
    with pytest.raises(ferrule.InputError, match="no batches in epoch 2"):
        trainer.fit(iter(batches()), epochs=2)
    with pytest.raises(ZeroDivisionError):
        trainer.fit((x, y + 1 // count - 1) for count in (1, 0))
    with pytest.raises(ferrule.OptionError, match="schedule for lr gives nan"):
        ferrule.Trainer(classifier(), optimizer=optim.SGD(lambda _: float("nan"))).step(x, y)


def test_a_metric_of_nan_is_never_the_best(tmp_path):
    class Validation:
        """Only the first pass has NaN."""

        passes = 0

        def __iter__(self):
            self.passes += 1
            for x, labels in batches():
                yield (x * np.float32("nan") if self.passes == 1 else x), labels

    history = ferrule.Trainer(classifier(), optimizer=optim.SGD(0.1)).fit(batches(), Validation(), 4, patience=2)
    assert len(history) == 4
