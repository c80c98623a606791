"""A trainer keeps bad gradients from the weights, small ones from vanishing, and constants from being trained."""

from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy
from numpy.testing import assert_allclose, assert_array_equal

import ferrule
from exported_with_notes import exported_with_notes
from ferrule import nn, ops, optim
from small_runs import classifier
from support import normal

FIXTURES = Path(__file__).parents[2] / "fixtures"


@pytest.mark.parametrize(
    "options", [{}, {"clip_norm": 1}, {"accumulate": 2}, {"compile_options": {"precision": "f16"}}], ids=str
)
def test_a_nan_gradient_of_a_finite_loss_changes_nothing(device, options):
    def loss(output, target):
        """A target of 0 gives the root an infinite slope, and multiplies that by 0."""
        return ops.mean(ops.sqrt(ops.sigmoid(output) * target))

    options = options | {"compile_options": options.get("compile_options", {}) | {"device": device}}
    trainer = ferrule.Trainer(classifier(normalises=True), loss, optim.AdamW(0.01), **options)
    x, good = normal(8, 6), np.ones((8, 3), np.float32)
    for _ in range(3):
        trainer.step(x, good)
    before, steps = trainer.params(), trainer.steps
    with pytest.raises(ferrule.TrainingError, match=rf"gradient's norm is nan in step {steps + 1}"):
        trainer.step(x * 2, good * 0)
    for name, array in trainer.params().items():
        assert_array_equal(array, before[name], err_msg=name)
    for _ in range(2):
        trainer.step(x, good)
    assert trainer.steps > steps
    assert all(np.isfinite(array).all() for array in trainer.params().values())


def faint_trainer(size, **options):
    """Its gradients are about `size`, and its learning rate makes up for that."""
    graph = ferrule.Graph()
    x = ops.tanh(nn.linear(graph.input("x", ["batch", 6]), "first", 16))
    graph.output("y", nn.linear(ops.tanh(nn.linear(x, "second", 16)), "head", 3))

    def loss(output, target):
        return ops.mean(output * target) * size

    return ferrule.Trainer(graph, loss, optim.SGD(0.002 / size), **options)


@pytest.mark.parametrize("accumulate", [1, 3])
@pytest.mark.parametrize("size", [1e-9, 1, 1e7])
def test_f16_follows_f32_whatever_the_size_of_the_gradients(device, size, accumulate):
    changes = []
    for precision in ("f32", "f16"):
        settings = {"device": device, "policy": f"always_{precision}"} if size == 1 else {"device": device}
        trainer = faint_trainer(size, accumulate=accumulate, compile_options=settings | {"precision": precision})
        before = trainer.params()["first.weight"]
        for number in range(6):
            # A later micro-batch overflows at the scale that the first one found.
            trainer.step(normal(8, 6, seed=number), normal(8, 3, seed=number) * (100 if number == 1 else 1))
        assert trainer.steps == 6 // accumulate
        changes.append(trainer.params()["first.weight"] - before)
    assert np.linalg.norm(changes[1] - changes[0]) < 0.02 * np.linalg.norm(changes[0])


def test_the_loss_scale_resumes_between_micro_batches(device, tmp_path):
    whole, first, second = (
        faint_trainer(1, accumulate=2, compile_options={"device": device, "precision": "f16"}) for _ in range(3)
    )
    data = [(normal(8, 6, seed=number), normal(8, 3, seed=number)) for number in range(4)]
    for trainer, part in ((whole, data), (first, data[:3])):
        for batch in part:
            trainer.step(*batch)
    first.save(tmp_path / "half.safetensors")
    second.resume(tmp_path / "half.safetensors")
    second.step(*data[3])
    assert_array_equal(second.params()["first.weight"], whole.params()["first.weight"])


@pytest.mark.filterwarnings("ignore")
def test_only_the_parameters_of_an_exported_module_are_trained():
    torch = pytest.importorskip("torch")
    pytest.importorskip("onnxscript")

    class Masked(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.linear = torch.nn.Linear(8, 8)
            self.register_buffer("positions", torch.randn(4, 8))
            self.table = torch.randn(8)

        def forward(self, x):
            return (
                torch.softmax(self.linear(x + self.positions) + torch.triu(torch.full((4, 8), -5.0), 1), -1)
                * self.table
            )

    module, x, target = Masked().eval(), normal(2, 4, 8), normal(2, 4, 8, seed=1)
    exported = torch.onnx.export(module, (torch.tensor(x),), verbose=False).model_proto
    trainer, optimizer = ferrule.Trainer(exported, "mse", optim.SGD(1)), torch.optim.SGD(module.parameters(), 1)
    for _ in range(5):
        optimizer.zero_grad()
        loss = torch.nn.functional.mse_loss(module(torch.tensor(x)), torch.tensor(target))
        loss.backward()
        optimizer.step()
        assert_allclose(trainer.step(x, target), loss.item(), rtol=1e-5)
    assert sorted(trainer.params()[name].shape for name in trainer.trained) == [(8,), (8, 8)]


def test_a_constant_is_trained_if_it_is_named_and_may_still_be_frozen():
    model = exported_with_notes()
    assert ferrule.Trainer(model, "mse").trained == ["val_1"]
    assert ferrule.Trainer(model, "mse", frozen="mask").trained == ["val_1"]
    assert ferrule.Trainer(model, "mse", trained=["*", "mask"]).trained == ["val_1", "mask"]
    assert [each.name for each in ferrule.compile(ferrule.grad(model, cotangents=True)).manifest.outputs] == [
        "grad_x",
        "grad_val_1",
    ]


def test_a_checkpoint_of_release_0_1_that_trained_constants_resumes_whole(tmp_path):
    path = FIXTURES / "trained-constants-1.safetensors"
    for _ in range(2):
        trainer = ferrule.Trainer(exported_with_notes(), "mse")
        trainer.resume(path)
        assert trainer.steps == 3
        for name in ("val_1", "mask"):
            assert_array_equal(trainer.params()[name], safetensors.numpy.load_file(path)[f"weights/{name}"])
        trainer.save(path := tmp_path / "again.safetensors")


def test_a_bad_label_leaves_no_trace_in_statistics_or_pending_gradients(device):
    spoiled, clean = (
        ferrule.Trainer(
            classifier(normalises=True), optimizer=optim.SGD(0.1), accumulate=2, compile_options={"device": device}
        )
        for _ in range(2)
    )
    x, labels = normal(8, 6), np.arange(8) % 3
    with pytest.raises(ferrule.InputError, match="out of range"):
        spoiled.step(x * 100, labels + 5)
    for trainer in (spoiled, clean):
        trainer.step(x, labels)
    with pytest.raises(ferrule.InputError):
        spoiled.step(x[:, :5], labels)  # Refused before it runs, so the pending gradients stay.
    for trainer in (spoiled, clean):
        trainer.step(x, labels)
    assert spoiled.steps == 1
    for name, array in clean.params().items():
        assert_array_equal(spoiled.params()[name], array, err_msg=name)
