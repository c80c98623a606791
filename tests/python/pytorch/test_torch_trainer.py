"""A `Trainer` of a module follows PyTorch's own training, and its export opens where the module came from."""

import copy

import pytest

import ferrule
from torch_support import F, assert_close, fresh_dynamo, torch  # noqa: F401

transformers, peft = pytest.importorskip("transformers"), pytest.importorskip("peft")


def eager_losses(module, batches, loss_of):
    optimizer, losses = torch.optim.SGD(module.parameters(), 0.1), []
    for batch in batches:
        optimizer.zero_grad()
        (loss := loss_of(batch)).backward()
        optimizer.step()
        losses.append(loss.item())
    return losses


def llama():
    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_attention_heads": 4, "num_key_value_heads": 2}
    config = transformers.LlamaConfig(
        vocab_size=50, num_hidden_layers=1, tie_word_embeddings=True, initializer_range=0.2, **sizes
    )
    return transformers.LlamaForCausalLM(config)


def text_batches():
    for rows, length in ((2, 7), (3, 5), (1, 9)):
        ids = torch.randint(50, (rows, length))
        mask = (torch.arange(length) < length - torch.arange(rows)[:, None]).long()
        yield {"input_ids": ids, "attention_mask": mask, "labels": ids.masked_fill(mask == 0, -100)}


def train_both(module, device):
    """Gives the trainer, and PyTorch's trained copy."""
    batches, tuned = list(text_batches()), copy.deepcopy(module)
    trainer = ferrule.Trainer(
        module, "causal_lm", ferrule.optim.SGD(0.1), {"device": device}, example_inputs=batches[0]
    )
    assert_close(
        [trainer.step(batch) for batch in batches], eager_losses(tuned, batches, lambda batch: tuned(**batch).loss)
    )
    assert sorted(trainer.trained) == sorted(name for name, each in module.named_parameters() if each.requires_grad)
    return trainer, tuned.eval()


@torch.no_grad()
def assert_same_logits(tuned, loaded, llm):
    ids = torch.randint(50, (1, 6))
    assert_close(loaded(ids).logits, tuned(ids).logits, atol=1e-4)
    assert_close(torch.from_numpy(llm.logits(ids[0].tolist())), tuned(ids).logits[0], atol=1e-3)


def test_a_language_model_keeps_its_tied_weights(device, tmp_path):
    trainer, tuned = train_both(llama(), device)
    trainer.export(tmp_path / "tuned")
    loaded = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "tuned")
    assert loaded.lm_head.weight is loaded.model.embed_tokens.weight
    assert_same_logits(tuned, loaded, ferrule.llm.load(tmp_path / "tuned", precision="f32"))


def test_lora(device, tmp_path):
    llama().save_pretrained(tmp_path / "base")

    def base():
        return transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "base")

    config = peft.LoraConfig(r=4, lora_alpha=12, target_modules="all-linear", task_type="CAUSAL_LM")
    trainer, tuned = train_both(peft.get_peft_model(base(), config), device)
    trainer.export(tmp_path / "lora")
    loaded = peft.PeftModel.from_pretrained(base(), tmp_path / "lora")
    assert_same_logits(tuned, loaded, ferrule.llm.load(tmp_path / "lora", precision="f32"))
    assert_same_logits(tuned, loaded, ferrule.llm.load(tmp_path / "base", adapter=tmp_path / "lora", precision="f32"))
    peft.get_peft_model(base(), peft.LoraConfig(use_dora=True)).save_pretrained(tmp_path / "dora")
    with pytest.raises(ferrule.ModelError, match="use_dora"):
        ferrule.llm.load(tmp_path / "dora")


@pytest.mark.parametrize("is_exported", [False, True])
def test_batch_norms_follow_the_steps_and_frozen_weights_stay(device, is_exported):
    layers = torch.nn.Conv2d(3, 4, 3), torch.nn.BatchNorm2d(4), torch.nn.ReLU(), torch.nn.MaxPool2d(2)
    module = torch.nn.Sequential(*layers, torch.nn.Flatten(), torch.nn.Linear(36, 5))
    module[0].bias.requires_grad_(False)
    batches, tuned = [(torch.randn(6, 3, 8, 8), torch.randint(5, (6,))) for _ in range(3)], copy.deepcopy(module)
    source = torch.export.export(module, batches[0][:1]) if is_exported else module
    settings = {"example_inputs": None if is_exported else batches[0]}
    trainer = ferrule.Trainer(source, "cross_entropy", ferrule.optim.SGD(0.1), {"device": device}, **settings)
    expected = eager_losses(tuned, batches, lambda batch: F.cross_entropy(tuned(batch[0]), batch[1]))
    assert_close([trainer.step(*batch) for batch in batches], expected)
    weights = {name: torch.from_numpy(array) for name, array in trainer.params().items()}
    assert_close(
        weights,
        {name: each for name, each in tuned.state_dict().items() if name not in ("0.bias", "1.num_batches_tracked")},
    )
    assert_close(
        trainer.evaluate(batches[:1])["loss"], F.cross_entropy(tuned.eval()(batches[0][0]), batches[0][1]).item()
    )


@pytest.mark.parametrize("dropout", [torch.nn.Dropout, torch.nn.Dropout1d])
def test_random_layers_are_on_only_in_steps(dropout):
    """Dropping whole channels is traced as plain random numbers, as stochastic depth is."""
    module, x = torch.nn.Sequential(torch.nn.Linear(8, 8), dropout(0.5)), torch.randn(64, 2, 8)
    trainer = ferrule.Trainer(module, "mse", ferrule.optim.SGD(0), example_inputs=x)
    target = module[0](x).detach()
    assert module[1].training
    assert trainer.evaluate([(x, target)])["loss"] < 1e-10
    assert_close(trainer.step(x, target), target.square().mean().item())
