"""Times products, convolutions and attention on a GPU beside cuBLAS, cuDNN and FlashAttention, taking turns.

Each side replays a CUDA graph of 16 calls. Errors are relative L2 against PyTorch in f32.
"""

from __future__ import annotations

import argparse
import contextlib
import functools
import os
import re
import statistics
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

import torch
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel

import ferrule
from ferrule import ops
from gpu import set_up_pytorch
from measure import Call, Scores, Table

REPEATS = 16
TYPES = {"f16": torch.float16, "bf16": torch.bfloat16, "f8e4m3": torch.float8_e4m3fn}
# Rows, columns and depth, from BERT, GPT-2, ViT-L, Whisper, Llama 1B and Llama 8B.
PRODUCTS = [
    (16384, 2304, 768), (16384, 3072, 768), (16384, 768, 3072), (8192, 50304, 768), (12608, 4096, 1024),
    (12000, 1280, 5120), (4096, 8192, 2048), (4096, 2048, 8192), (2048, 6144, 4096), (8192, 4096, 4096),
    (4096, 14336, 4096), (4096, 4096, 14336), (8192, 8192, 8192),
]  # fmt: skip
# Batch, channels and side, from diffusion decoders and ResNet.
CONVOLUTIONS = [(4, 512, 128), (2, 256, 256), (1, 128, 512), (16, 320, 64), (128, 256, 14), (128, 128, 28)]


@dataclass(frozen=True)
class Case:
    name: str
    flops: float
    dtype: str
    shapes: Sequence[tuple[int, ...]]
    build: Callable[..., ferrule.Value]
    peers: list[Callable[..., torch.Tensor]]
    # Takes the operands in f32. Its result may be only the first entries of the whole.
    reference: Callable[..., torch.Tensor]

    def compile(self, **options: Any) -> ferrule.Model:
        graph = ferrule.Graph()
        graph.output("y", self.build(*(graph.input(f"x{i}", each, self.dtype) for i, each in enumerate(self.shapes))))
        return ferrule.compile(graph, device="cuda", **options)


def turned(x: ferrule.Value) -> ferrule.Value:
    return ops.transpose(x, [1, 0])


def products() -> Iterator[Case]:
    for m, n, k in PRODUCTS:
        shapes = [(m, k), (n, k)]
        linear = functional.linear
        yield Case(f"{m} x {n} x {k}", 2 * m * n * k, "bf16", shapes, lambda x, w: x @ turned(w), [linear], linear)


def gradients() -> Iterator[Case]:
    def of_weights(x: ferrule.Value, g: ferrule.Value) -> ferrule.Value:
        return turned(x) @ g

    def transposed(x: torch.Tensor, g: torch.Tensor) -> torch.Tensor:
        return x.T @ g

    for m, n, k in [(16384, 768, 3072), (4096, 4096, 14336), (8192, 3072, 768)]:
        flops = 2 * m * n * k
        yield Case(f"x w, {m} x {n} x {k}", flops, "bf16", [(m, k), (k, n)], lambda x, w: x @ w, [torch.mm], torch.mm)
        yield Case(f"x' g, {k} x {n} x {m}", flops, "bf16", [(m, k), (m, n)], of_weights, [transposed], transposed)


def fp8() -> Iterator[Case]:
    one = torch.ones((), device="cuda")

    def build(x: ferrule.Value, w: ferrule.Value) -> ferrule.Value:
        return ops.cast(ops.cast(x, "f32") @ turned(ops.cast(w, "f32")), "bf16")

    def peer(x: torch.Tensor, w: torch.Tensor) -> torch.Tensor:
        return torch._scaled_mm(x, w.T, one, one, out_dtype=torch.bfloat16)

    for m, n, k in PRODUCTS[1::2]:
        yield Case(f"{m} x {n} x {k}", 2 * m * n * k, "f8e4m3", [(m, k), (n, k)], build, [peer], functional.linear)


def convolutions() -> Iterator[Case]:
    """Images and kernels have their channels last."""

    def build(x: ferrule.Value, w: ferrule.Value) -> ferrule.Value:
        result = ops.conv(ops.transpose(x, [0, 3, 1, 2]), ops.transpose(w, [0, 3, 1, 2]), padding=[1, 1])
        return ops.transpose(result, [0, 2, 3, 1])

    def peer(x: torch.Tensor, w: torch.Tensor) -> torch.Tensor:
        return functional.conv2d(x.permute(0, 3, 1, 2), w.permute(0, 3, 1, 2), padding=1).permute(0, 2, 3, 1)

    for batch, channels, side in CONVOLUTIONS:
        shapes = [(batch, side, side, channels), (channels, 3, 3, channels)]
        flops = 18 * batch * (side * channels) ** 2
        yield Case(f"{batch} x {channels} x {side} x {side}", flops, "f16", shapes, build, [peer], peer)


def attend_with(backend: SDPBackend, is_causal: bool, *operands: torch.Tensor) -> torch.Tensor:
    with sdpa_kernel(backend):
        return functional.scaled_dot_product_attention(*operands, is_causal=is_causal)


def attend_first_heads(is_causal: bool, *operands: torch.Tensor) -> torch.Tensor:
    return attend_with(SDPBackend.MATH, is_causal, *(each[:1, :2] for each in operands))


def attention() -> Iterator[Case]:
    """Of 16,384 tokens in all, as in the FlashAttention papers."""
    for width in (40, 64, 80, 128, 256):
        for length in (512, 2048, 16384) if width in (64, 128) else (1024, 4096):
            for is_causal in (False, True):
                shape = (16384 // length, 2048 // max(width, 64), length, width)
                backends = (SDPBackend.CUDNN_ATTENTION, SDPBackend.FLASH_ATTENTION)
                yield Case(
                    f"{length} x {width}{', causal' * is_causal}",
                    (2 if is_causal else 4) * 16384 * shape[1] * length * width,
                    "f16",
                    [shape] * 3,
                    functools.partial(ops.attention, causal=is_causal),
                    [functools.partial(attend_with, backend, is_causal) for backend in backends],
                    functools.partial(attend_first_heads, is_causal),
                )


def error_of(actual: torch.Tensor, expected: torch.Tensor) -> float:
    part = actual[tuple(slice(size) for size in expected.shape)]
    return float((part.float() - expected).norm() / expected.norm())


def timer_for(call: Call) -> Callable[[], float]:
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        for _ in range(REPEATS):
            call()

    def seconds() -> float:
        start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        graph.replay()
        start.record()
        graph.replay()
        end.record()
        end.synchronize()
        return float(start.elapsed_time(end)) / 1e3 / REPEATS

    return seconds


def compare(case: Case, model: ferrule.Model, rounds: int) -> tuple[float, float, dict[str, float]]:
    """Our error, the peer's, and the seconds of each."""
    operands = [(torch.randn(shape, device="cuda") / 2).to(TYPES[case.dtype]) for shape in case.shapes]
    feeds = {f"x{i}": operand for i, operand in enumerate(operands)}
    expected = case.reference(*(operand.float() for operand in operands))
    timers: dict[str, Callable[[], float]] = {"Ferrule": lambda: sum(row.seconds for row in model.profile(feeds))}
    peer_errors = []
    for number, peer in enumerate(case.peers):
        # A back end may not have this width.
        with contextlib.suppress(RuntimeError):
            peer_errors.append(error_of(peer(*operands), expected))
            timers[f"peer {number}"] = timer_for(functools.partial(peer, *operands))
    error = error_of(torch.from_dlpack(model.run(feeds)["y"]), expected)
    if not error <= 1.25 * max(peer_errors):
        raise ValueError(f"the error is {error:.1e}, and PyTorch's {max(peer_errors):.1e}")
    samples = [[timer() for timer in timers.values()] for _ in range(rounds)]
    return error, max(peer_errors), dict(zip(timers, map(statistics.median, zip(*samples, strict=True)), strict=True))


def main() -> None:
    families = {family.__name__: family for family in (products, gradients, fp8, convolutions, attention)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    parser.add_argument("families", nargs="*", default=list(families), help="to run")
    parser.add_argument("--only", default="", help="a regular expression to find in a case's name")
    parser.add_argument("--rounds", type=int, default=3, help="turns that each side gets")
    parser.add_argument("--search", action="store_true", help="time every tiling, print them, and use the fastest")
    arguments = parser.parse_args()
    set_up_pytorch()
    options = {"exhaustive_tiling_search": True, "verbose": True} if arguments.search else {}
    cases = {
        name: [case for case in families[name]() if re.search(arguments.only, case.name)] for name in arguments.families
    }
    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        jobs = {name: [pool.submit(case.compile, **options) for case in some] for name, some in cases.items()}

    everything = Scores()
    for name, some in cases.items():
        table, scores = Table(name, "error", "peer's", "TFLOP/s", "peer's", "ratio", first_width=28), Scores()
        for case, job in zip(some, jobs[name], strict=True):
            with everything.attempt(case.name):
                error, peer_error, seconds = compare(case, job.result(), arguments.rounds)
                ours, *theirs = (case.flops / each / 1e12 for each in seconds.values())
                ratio = scores.add(case.name, seconds)
                table.row(case.name, f"{error:.1e}", f"{peer_error:.1e}", f"{ours:.0f}", f"{max(theirs):.0f}", ratio)
        scores.finish()
        print()
    everything.finish()


if __name__ == "__main__":
    main()
