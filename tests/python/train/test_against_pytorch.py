"""Optimizers, losses and whole models follow PyTorch step for step."""

import warnings

import numpy as np
import onnx
import onnxruntime
import pytest

import ferrule
from ferrule import optim
from small_runs import batches, classifier
from support import normal

torch = pytest.importorskip("torch")
functional = torch.nn.functional


def twin_of(trainer):
    """`classifier` in PyTorch: its weights, and its forward function."""
    weights = {
        name: torch.tensor(array, requires_grad="running" not in name) for name, array in trainer.params().items()
    }

    def forward(x):
        x = torch.tensor(x) @ weights["hidden.weight"] + weights["hidden.bias"]
        if "norm.weight" in weights:
            x = functional.batch_norm(
                x,
                *(weights[f"norm.{part}"] for part in ("running_mean", "running_var", "weight", "bias")),
                training=True,
            )
        return x.relu() @ weights["head.weight"] + weights["head.bias"]

    return weights, forward


def assert_same_weights(trainer, weights):
    for name, array in trainer.params().items():
        np.testing.assert_allclose(array, weights[name].detach(), atol=2e-5, err_msg=name)


@pytest.mark.parametrize(
    ("kind", "arguments"),
    [
        ("SGD", {"maximize": True}),
        ("SGD", {"momentum": 0.9, "dampening": 0.3, "weight_decay": 0.1}),
        ("SGD", {"momentum": 0.8, "nesterov": True, "weight_decay": 0.1}),
        ("Adam", {"betas": (0.8, 0.9), "weight_decay": 0.1, "amsgrad": True}),
        ("Adam", {"eps": 1e-3, "weight_decay": 0.1, "decoupled_weight_decay": True}),
        ("AdamW", {}),
        ("RAdam", {"weight_decay": 0.1}),
        ("RAdam", {"weight_decay": 0.1, "decoupled_weight_decay": True}),
    ],
)
def test_optimizers(kind, arguments, device):
    trainer = ferrule.Trainer(
        classifier(), optimizer=getattr(optim, kind)(lr=0.02, **arguments), compile_options={"device": device}
    )
    weights, forward = twin_of(trainer)
    theirs = getattr(torch.optim, kind)(weights.values(), lr=0.02, **arguments)
    for x, y in batches(100):
        theirs.zero_grad()
        (loss := functional.cross_entropy(forward(x), torch.tensor(y))).backward()
        theirs.step()
        assert trainer.step(x, y) == pytest.approx(loss.item(), rel=1e-5)
    assert_same_weights(trainer, weights)
    assert [report.copied_states for report in trainer.reports().values()] == [(), ()]


def test_accumulation_clipping_groups_schedules_and_batch_norm(device):
    rate = optim.linear_schedule(0.2, 5, warmup=2, last=0.01)
    optimizer = optim.SGD(rate, 0.9, weight_decay=0.1, groups=[{"params": "*.bias", "weight_decay": 0, "lr": 0.05}])
    trainer = ferrule.Trainer(
        classifier(normalises=True), "cross_entropy", optimizer, {"device": device}, accumulate=2, clip_norm=0.5
    )
    weights, forward = twin_of(trainer)
    groups = [[w for name, w in weights.items() if name.endswith(kind)] for kind in (".weight", ".bias")]
    theirs = torch.optim.SGD(
        [{"params": groups[0]}, {"params": groups[1], "weight_decay": 0}], 0.05, 0.9, weight_decay=0.1
    )
    for step in range(7):
        theirs.zero_grad()
        theirs.param_groups[0]["lr"] = [0.1, 0.2, 0.2, 0.41 / 3, 0.22 / 3, 0.01, 0.01][step]
        for x, y in batches(13, seed=step):
            trainer.step(x, y)
            (functional.cross_entropy(forward(x), torch.tensor(y), reduction="sum") / 13).backward()
        assert trainer.gradient_norm == pytest.approx(
            torch.nn.utils.clip_grad_norm_(groups[0] + groups[1], 0.5).item(), rel=1e-4
        )
        theirs.step()
    assert trainer.steps == 7
    assert_same_weights(trainer, weights)
    assert [report.copied_states for report in trainer.reports().values()] == [(), ()]


CHANCES = np.abs(normal(5, 3, seed=1)) / 4


@pytest.mark.parametrize(
    ("loss", "target", "theirs"),
    [
        ("cross_entropy", np.array([0, -100, 2, 1, -100]), functional.cross_entropy),
        ("cross_entropy", CHANCES, functional.cross_entropy),
        ("binary_cross_entropy", CHANCES, functional.binary_cross_entropy_with_logits),
        ("MSE", CHANCES, functional.mse_loss),
        ("l1", CHANCES, functional.l1_loss),
        (lambda y, t: (y - t) ** 4, CHANCES, lambda y, t: ((y - t) ** 4).mean()),
        (lambda y, t: ferrule.ops.max(y * t), CHANCES, lambda y, t: (y * t).max()),
        ("none", None, lambda y, _: y.mean()),
    ],
)
def test_losses(loss, target, theirs, device):
    trainer = ferrule.Trainer(classifier(), loss, optim.SGD(1), {"device": device})
    weights, forward = twin_of(trainer)
    x = normal(5, 6)
    (expected := theirs(forward(x), None if target is None else torch.tensor(target))).backward()
    assert trainer.evaluate([({"x": x}, target)])["loss"] == pytest.approx(expected.item(), rel=1e-5)
    assert trainer.step(x, target) == pytest.approx(expected.item(), rel=1e-5)
    assert_same_weights(trainer, {name: w - w.grad for name, w in weights.items()})


class Logits(torch.nn.Module):
    def __init__(self, body):
        super().__init__()
        self.body = body

    def forward(self, *inputs):
        return self.body(**dict(zip(("input_ids", "attention_mask"), inputs, strict=True))).logits


def transformer_case(name):
    transformers = pytest.importorskip("transformers")
    if name == "bert":
        sizes = {"hidden_size": 48, "num_hidden_layers": 2, "num_attention_heads": 3, "intermediate_size": 100}
        config = transformers.BertConfig(
            vocab_size=61, hidden_dropout_prob=0, attention_probs_dropout_prob=0, pad_token_id=None, **sizes
        )
        module = transformers.BertForSequenceClassification(config)
    else:
        config = transformers.GPT2Config(
            vocab_size=61, n_embd=48, n_layer=2, n_head=3, resid_pdrop=0, embd_pdrop=0, attn_pdrop=0, use_cache=False
        )
        module = transformers.GPT2LMHeadModel(config)

    def batch(step):
        ids = torch.randint(61, (3 + step % 2, 9 + step % 5))
        mask = (torch.arange(ids.shape[1]) < torch.arange(len(ids))[:, None] + 7).long()
        return (ids, mask), ids[:, 0] % 2 if name == "bert" else ids.roll(-1, 1).masked_fill(mask == 0, -100)

    return Logits(module), batch, {0: "batch", 1: "length"}


def resnet_case(_):
    transformers = pytest.importorskip("transformers")
    config = transformers.ResNetConfig(
        embedding_size=8, hidden_sizes=[8, 16, 24, 32], depths=[2, 2, 2, 2], layer_type="basic", num_labels=5
    )
    body = transformers.ResNetForImageClassification(config)
    body.register_forward_hook(lambda module, inputs, outputs: outputs.logits)
    return body, lambda step: ((torch.randn(8 + step % 2, 3, 64, 64),), torch.randint(5, (8 + step % 2,))), {0: "batch"}


@pytest.mark.parametrize(
    ("name", "case"), [("bert", transformer_case), ("gpt2", transformer_case), ("resnet18", resnet_case)]
)
def test_models_from_onnx(name, case, device, tmp_path):
    torch.manual_seed(0)
    module, batch, axes = case(name)
    with torch.no_grad(), warnings.catch_warnings(action="ignore"):
        # The exporter would merge vectors that are equal.
        for vector in (each for each in module.state_dict().values() if each.dim() == 1):
            vector += 0.1 * torch.rand_like(vector)
        inputs = batch(0)[0]
        names = [f"input{position}" for position in range(len(inputs))]
        torch.onnx.export(
            module.eval(),
            inputs,
            tmp_path / "model.onnx",
            input_names=names,
            dynamic_axes=dict.fromkeys(names, axes),
            dynamo=False,
            do_constant_folding=False,
            training=torch.onnx.TrainingMode.PRESERVE,
        )

    def their_loss(inputs, labels):
        module.zero_grad()
        (loss := functional.cross_entropy(module.train()(*inputs).flatten(0, -2), labels.flatten())).backward()
        return loss.item()

    # The first step is large, so that it shows the gradients.
    rates = [0.5] + [1e-3] * 29
    trainer = ferrule.Trainer(
        tmp_path / "model.onnx", optimizer=optim.SGD(rates.__getitem__), compile_options={"device": device}
    )
    before, (inputs, labels) = trainer.params(), batch(0)
    assert trainer.step(inputs, labels) == pytest.approx(their_loss(inputs, labels), rel=1e-5)
    after, weights = trainer.params(), module.state_dict(keep_vars=True)
    assert len(after) == len({id(each) for each in weights.values() if each.is_floating_point()})
    for key in after:
        if weights[key].grad is not None:
            np.testing.assert_allclose(
                (before[key] - after[key]) / rates[0],
                weights[key].grad,
                atol=2e-6 + 1e-3 * weights[key].grad.abs().max(),
                err_msg=key,
            )
        weights[key].data = torch.tensor(after[key]) if weights[key].grad is not None else weights[key].data

    theirs = torch.optim.SGD(module.parameters(), rates[1])
    for step in range(1, 30):
        inputs, labels = batch(step)
        assert trainer.step(inputs, labels) == pytest.approx(their_loss(inputs, labels), abs=1e-4)
        theirs.step()
        # Both go on from the same weights. Otherwise one ReLU that rounds to the other side would part them for good.
        for key, ours in trainer.params().items():
            if weights[key].grad is not None:
                np.testing.assert_allclose(ours, weights[key].detach(), atol=1e-4, err_msg=key)
                weights[key].data = torch.tensor(ours)
    assert [report.copied_states for report in trainer.reports().values()] == [(), ()]

    trainer.export(tmp_path / "tuned.onnx")
    onnx.checker.check_model(tmp_path / "tuned.onnx")
    [logits] = onnxruntime.InferenceSession(tmp_path / "tuned.onnx").run(
        None, {name: x.numpy() for name, x in zip(names, inputs, strict=True)}
    )
    np.testing.assert_allclose(logits, module.eval()(*inputs).detach(), atol=2e-4)


def test_a_shuffling_data_loader_resumes_exactly(tmp_path):
    def run(folder, stop):
        torch.manual_seed(stop)
        [(x, y)] = batches(40, 40)
        data = torch.utils.data.TensorDataset(torch.tensor(x), torch.tensor(y))
        loader = torch.utils.data.DataLoader(data, 8, shuffle=True, generator=torch.Generator().manual_seed(1))
        trainer = ferrule.Trainer(classifier())
        trainer.fit(loader, loader, 3, checkpoints=tmp_path / folder, max_steps=stop)
        return trainer.params()

    run("parts", 7)
    np.testing.assert_equal(run("parts", 15), run("whole", 15))
