"""Times one model in f32 through each of Ferrule's ways in from PyTorch, beside eager mode and Inductor."""

from __future__ import annotations

import argparse
import sys
from typing import Any

import torch

import ferrule
from export import build, example_inputs
from measure import TOLERANCES, Call, Table, relative_l2, take_turns
from models import MODELS, onnx_file


def compare(name: str, arguments: argparse.Namespace, table: Table) -> None:
    model, device, random_weights = MODELS[name], arguments.device, arguments.random_weights
    module, options = build(model, random_weights=random_weights), {"threads": arguments.threads, "device": device}
    from_onnx = ferrule.compile(onnx_file(model, "dynamo", random_weights=random_weights), **options)
    examples = example_inputs(model, batch=2)
    dynamic = torch.export.ShapesCollection()
    for example in examples:
        dynamic[example] = dict.fromkeys((0, 1) if model.is_text else (0,), torch.export.Dim.DYNAMIC)
    exported = ferrule.compile(torch.export.export(module, examples, dynamic_shapes=dynamic), **options)
    module.to(device)
    inputs = {key: torch.from_numpy(array).to(device) for key, array in model.feeds().items()}

    def engine(function: Any) -> Call:
        def call() -> Any:
            with torch.no_grad():
                result = function(*inputs.values())
            if device == "cuda":
                torch.cuda.synchronize()
            return result

        return call

    engines = {
        "eager": engine(module),
        "Inductor": engine(torch.compile(module)),
        "ONNX": engine(lambda *_: from_onnx.run(inputs)[model.output]),
        "export": engine(lambda *tensors: exported(*tensors)["output"]),
        "compile": engine(torch.compile(module, backend="ferrule", options=options)),
        "freeze": engine(torch.compile(module, backend="ferrule", options=options | {"freeze": True})),
    }
    expected, *outputs = (torch.from_dlpack(each()).cpu().numpy() for each in engines.values())
    if (error := max(relative_l2(output, expected) for output in outputs)) > TOLERANCES["f32"]:
        sys.exit(f"{name}: the outputs differ from PyTorch's by {error:.1e}")
    table.row(name, f"{error:.1e}", *(f"{time:.2f}" for time in take_turns(engines, 10, arguments.seconds).values()))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=["minilm", "bert", "gpt2", "resnet50"])
    parser.add_argument("--device", choices=("cpu", "cuda"), default="cpu")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--seconds", type=float, default=3, help="for each engine and model")
    parser.add_argument("--random-weights", action="store_true", help="download nothing")
    arguments = parser.parse_args()
    torch.set_num_threads(arguments.threads)
    torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = False
    table = Table("ms", "error", "eager", "Inductor", "ONNX", "torch.export", "torch.compile", "with freeze")
    for name in arguments.models:
        compare(name, arguments, table)


if __name__ == "__main__":
    main()
