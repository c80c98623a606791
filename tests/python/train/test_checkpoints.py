"""A run goes on bit for bit, however it was stopped."""

import random
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy

import ferrule
import small_runs
from ferrule import nn, ops, optim
from small_runs import batches, classifier, fit_shuffled, stateful_trainer
from support import normal

EPOCHS = 16


def start(folder, after_batches):
    process = subprocess.Popen(
        [sys.executable, small_runs.__file__, folder, f"--epochs={EPOCHS}"],
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
    )
    for _ in range(after_batches):
        assert process.stdout.readline(), process.stderr.read()
    return process


def test_a_run_that_is_killed_or_interrupted_resumes_to_the_same_bits(tmp_path):
    whole, history = fit_shuffled(tmp_path / "whole", EPOCHS)
    dice = random.Random(0)
    # It saves at every step, which is most of its time, so some of these land in a save.
    for number in [signal.SIGKILL] * 6 + [signal.SIGINT, signal.SIGTERM]:
        process = start(tmp_path / "parts", dice.randint(10, 14))
        time.sleep(dice.random() / 300)
        process.send_signal(number)
        assert b"another order" not in process.communicate()[1]
    parts, resumed_history = fit_shuffled(tmp_path / "parts", EPOCHS)
    np.testing.assert_equal(parts.params(), whole.params())
    assert resumed_history == history
    np.testing.assert_equal(
        *(safetensors.numpy.load_file(tmp_path / run / "best.safetensors") for run in ("parts", "whole"))
    )


def test_a_transformer_resumes_to_the_same_bits(device, tmp_path):
    graph = ferrule.Graph()
    x = ops.gather(graph.param("table", normal(11, 64)), graph.input("ids", ["batch", 1, "length"], "i64"))
    x = ops.dropout(ops.layer_norm(nn.linear(x, "mix", 64)), 0.1)
    graph.output("logits", nn.linear(x + ops.attention(x, x, x, causal=True), "head", 16))
    text = np.random.default_rng(0).integers(0, 11, (4, 6, 1, 200))
    whole, resumed = (ferrule.Trainer(graph, compile_options={"device": device, "precision": "bf16"}) for _ in range(2))
    whole.step(text[0], text[0])
    whole.save(tmp_path / "one.safetensors")
    resumed.resume(tmp_path / "one.safetensors")
    assert [resumed.step(ids, ids) for ids in text] == [whole.step(ids, ids) for ids in text]
    np.testing.assert_equal(resumed.params(), whole.params())


def test_ctrl_c_saves_between_micro_batches(tmp_path):
    def interrupted():
        for number, batch in enumerate(batches()):
            if number == 2:
                signal.raise_signal(signal.SIGINT)
            yield batch

    with pytest.raises(KeyboardInterrupt):
        stateful_trainer().fit(interrupted(), checkpoints=tmp_path, prefetch=0)
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
    assert "gradient/head.bias" in safetensors.numpy.load_file(tmp_path / "last.safetensors")
    with pytest.warns(UserWarning, match="another order"):
        (other := stateful_trainer(), other.resume(tmp_path / "last.safetensors"), other.fit(batches(seed=1)))
    whole, resumed = stateful_trainer(), stateful_trainer()
    assert resumed.fit(batches(), checkpoints=tmp_path) == whole.fit(batches())
    np.testing.assert_equal(resumed.params(), whole.params())


@pytest.mark.parametrize(
    ("other", "message"),
    [
        (lambda: ferrule.Trainer(classifier(17)), r"different model: its .* is f32\[16, 3\], not f32\[17, 3\]"),
        (lambda: ferrule.Trainer(classifier(normalises=True)), "lacks"),
        (lambda: ferrule.Trainer(classifier(activation=ops.tanh)), "the graph or its frozen weights differ"),
        (lambda: ferrule.Trainer(classifier(), optimizer=optim.RAdam()), "trained with AdamW"),
    ],
)
def test_another_model_is_refused(other, message, tmp_path):
    ferrule.Trainer(classifier()).save(tmp_path / "saved")
    with pytest.raises(ferrule.ArtifactError, match=message):
        other().resume(tmp_path / "saved")


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda data: data[:-9], "saved"),
        (lambda data: b"", "truncated"),
        (lambda data: data[:-1] + bytes([data[-1] ^ 1]), "checksum"),
        (lambda data: data.replace(b'"version":"1"', b'"version":"9"'), "Upgrade"),
        (lambda data: safetensors.numpy.save({"x": np.zeros(1)}), "not a checkpoint"),
    ],
)
def test_a_damaged_checkpoint_changes_nothing(damage, message, tmp_path):
    trainer = ferrule.Trainer(classifier())
    trainer.save(path := tmp_path / "saved")
    trainer.fit(batches())
    before = trainer.params()
    path.write_bytes(damage(path.read_bytes()))
    with pytest.raises(ferrule.ArtifactError, match=message):
        trainer.resume(path)
    np.testing.assert_equal(trainer.params(), before)


@pytest.mark.parametrize(
    "path", sorted((Path(__file__).parents[2] / "fixtures").glob("checkpoint-*")), ids=lambda path: path.stem
)
def test_every_format_version_resumes(path):
    """If this fails because the graph differs, raise the project's version: that is what excuses a new fingerprint."""
    resumed, whole = stateful_trainer(), stateful_trainer()
    resumed.resume(path)
    assert resumed.steps == 5
    for trainer in (resumed, whole):
        trainer.fit(batches(), epochs=2)
    np.testing.assert_allclose(resumed.params()["head.weight"], whole.params()["head.weight"], atol=1e-4)
