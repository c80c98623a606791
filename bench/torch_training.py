"""Times a step of an ordinary PyTorch training loop, with the model under `torch.compile`."""

from __future__ import annotations

import argparse
import copy
import os
import sys
import tempfile
import time
from typing import Any

import torch
import torchvision
import transformers

from measure import Call, Table, add_timing_arguments, take_turns

CHECKED_STEPS = 3


def workload(name: str, batch: int, length: int) -> tuple[Any, Any, Any]:
    """A model, its input and its labels. Dropout is off, since each engine would draw other numbers."""
    if name == "gpt2":
        config = transformers.GPT2Config(resid_pdrop=0, embd_pdrop=0, attn_pdrop=0, use_cache=False)
        text = torch.randint(config.vocab_size, (batch, length + 1))
        return transformers.GPT2LMHeadModel(config), text[:, :-1].contiguous(), text[:, 1:].contiguous()
    return torchvision.models.get_model(name), torch.randn(batch, 3, 224, 224), torch.randint(1000, (batch,))


def stepper(module: Any, inputs: Any, labels: Any, engine: str, arguments: argparse.Namespace) -> Call:
    module, inputs, labels = (each.to(arguments.device) for each in (copy.deepcopy(module), inputs, labels))
    if inputs.dim() == 4:
        module, inputs = (each.to(memory_format=torch.channels_last) for each in (module, inputs))
    optimizer = torch.optim.SGD(module.parameters(), 1e-4, fused=True)

    def loss_of() -> Any:
        with torch.autocast(arguments.device, torch.bfloat16, enabled=arguments.precision == "bf16"):
            logits = module(inputs)
            return torch.nn.functional.cross_entropy(getattr(logits, "logits", logits).flatten(0, -2), labels.flatten())

    options = {"threads": arguments.threads, "fallback": False, "cache_max_bytes": 0}
    settings = {"backend": "ferrule", "options": options} if engine == "Ferrule" else {}
    forward = loss_of if engine == "eager" else torch.compile(loss_of, **settings)

    def step() -> float:
        optimizer.zero_grad()
        (loss := forward()).backward()
        optimizer.step()
        return float(loss.detach())

    return step


def compare(name: str, arguments: argparse.Namespace) -> None:
    torch.manual_seed(0)
    module, inputs, labels = workload(name, arguments.batch, arguments.length)
    steps, losses, first_seconds = {}, {}, {}
    for engine in ["Ferrule", "eager", *([] if arguments.no_inductor else ["Inductor"])]:
        steps[engine], start = stepper(module, inputs, labels, engine, arguments), time.perf_counter()
        losses[engine] = [steps[engine]()]
        first_seconds[engine] = time.perf_counter() - start
        losses[engine] += [steps[engine]() for _ in range(CHECKED_STEPS - 1)]
    tolerance = 1e-3 if arguments.precision == "f32" else 1e-2
    if not all(
        abs(ours / eager - 1) < tolerance for ours, eager in zip(losses["Ferrule"], losses["eager"], strict=True)
    ):
        sys.exit(f"{name}: the losses differ: {losses}")
    times = take_turns(steps, arguments.rounds, arguments.seconds)
    table = Table(name, "ms a step", "over Ferrule's", "s for the first")
    for engine, each in times.items():
        table.row(engine, f"{each:.1f}", f"{each / times['Ferrule']:.2f}", f"{first_seconds[engine]:.1f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=["resnet50", "gpt2"], help="gpt2, or any of torchvision's")
    parser.add_argument("--device", default="cpu", choices=["cpu", "cuda"])
    parser.add_argument("--precision", default="f32", choices=["f32", "bf16"], help="bf16 is by autocast")
    parser.add_argument("--batch", type=int, default=8)
    parser.add_argument("--length", type=int, default=128)
    parser.add_argument("--no-inductor", action="store_true")
    add_timing_arguments(parser, seconds=3, rounds=3)
    arguments = parser.parse_args()
    torch.set_num_threads(arguments.threads)
    with tempfile.TemporaryDirectory() as empty:
        os.environ["TORCHINDUCTOR_CACHE_DIR"] = empty
        for name in arguments.models:
            compare(name, arguments)


if __name__ == "__main__":
    main()
