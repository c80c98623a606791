"""Times one model through `torch.compile`, through `torch.export` and from its ONNX file, all compiled by Ferrule."""

from __future__ import annotations

import argparse
import sys
from typing import Any

import torch

import ferrule
from export import build, example_inputs
from measure import TOLERANCES, Engine, Table, relative_l2
from models import MODELS, Feeds, onnx_file
from run import take_turns


def compare(name: str, threads: int, table: Table) -> None:
    model = MODELS[name]
    module, feeds = build(model, random_weights=False), model.feeds()
    from_onnx = ferrule.compile(onnx_file(model, "dynamo", random_weights=False), threads=threads)
    examples = example_inputs(model, batch=2)
    dynamic = torch.export.ShapesCollection()
    for example in examples:
        dynamic[example] = dict.fromkeys((0, 1) if model.is_text else (0,), torch.export.Dim.DYNAMIC)
    exported = ferrule.compile(torch.export.export(module, examples, dynamic_shapes=dynamic), threads=threads)
    compiled = torch.compile(module, backend="ferrule", options={"threads": threads})

    def in_torch(feeds: Feeds, function: Any = compiled) -> Any:
        with torch.no_grad():
            return function(*map(torch.from_numpy, feeds.values())).numpy()

    engines: dict[str, Engine] = {
        "ONNX": lambda feeds: from_onnx.run(feeds)[model.output],
        "export": lambda feeds: exported(*feeds.values())["output"],
        "compile": in_torch,
    }
    expected = in_torch(feeds, module)
    if (error := max(relative_l2(engine(feeds), expected) for engine in engines.values())) > TOLERANCES["f32"]:
        sys.exit(f"{name}: the outputs differ from PyTorch's by {error:.1e}")
    table.row(name, f"{error:.1e}", *(f"{time:.2f}" for time in take_turns(engines, feeds, 10, 3).values()))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=["bert", "gpt2", "resnet50"])
    parser.add_argument("--threads", type=int, default=2)
    arguments = parser.parse_args()
    table = Table("ms", "error", "ONNX", "torch.export", "torch.compile")
    for name in arguments.models:
        compare(name, arguments.threads, table)


if __name__ == "__main__":
    main()
