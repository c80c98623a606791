"""Times torch.compile, with max-autotune and freezing, in a CUDA graph. Compiling takes minutes for each model."""

from __future__ import annotations

import argparse
import time

import torch

import export
from gpu import as_peer, median_milliseconds
from measure import Table
from models import MODELS


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=["vit"])
    parser.add_argument("--batch", type=int, default=1)
    arguments = parser.parse_args()
    torch.backends.cudnn.benchmark = True

    table = Table(torch.cuda.get_device_name(), "compile s", "f16 ms")
    for name in arguments.models:
        module, start = export.build(MODELS[name], random_weights=True), time.perf_counter()
        peer = as_peer(module, MODELS[name].feeds(arguments.batch), "f16")
        peer.module.compile(options={"max_autotune": True, "coordinate_descent_tuning": True, "freezing": True})
        milliseconds = median_milliseconds(peer.capture(), 1)
        table.row(f"{name} b{arguments.batch}", f"{time.perf_counter() - start:.0f}", f"{milliseconds:.3f}")


if __name__ == "__main__":
    main()
