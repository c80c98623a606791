"""Times language models: on the CPU beside llama.cpp, taking turns, and on a GPU alone. Checks the logits first."""

from __future__ import annotations

import argparse
import itertools
import json
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

import ferrule
from llm_files import MIXES, SIZES, random_file
from measure import Table, relative_l2

LEAST_CONTEXT = 1024
LEAST_VOCABULARY = 32000
SPARE_CACHE_TOKENS = 256
# Both engines round their activations, each in its own way, and random weights magnify that.
TOLERANCE = 0.15
# Gives the seconds for a prompt, and for each token after it.
Engine = Callable[[list[int], int], tuple[float, float]]


def context_for(arguments: argparse.Namespace) -> int:
    needed: int = arguments.prompt + arguments.tokens + 1
    return -(-needed // LEAST_CONTEXT) * LEAST_CONTEXT


def files_of(arguments: argparse.Namespace) -> list[tuple[str, Path]]:
    if arguments.files:
        return [(path.stem, path) for path in arguments.files]
    return [(f"{arguments.size} {mix}", random_file(arguments.size, mix)) for mix in arguments.mixes]


def with_ferrule(model: ferrule.llm.LanguageModel, sequences: int = 1) -> Engine:
    def run(prompt: list[int], count: int) -> tuple[float, float]:
        model.reset()
        # Each sequence has the prompt from another place, so that none shares a prefix.
        prompts = [prompt[shift:] + prompt[:shift] for shift in range(sequences)]
        start = time.perf_counter()
        # Those that start first have tokens waiting, and must not end before the last.
        streams = [model.generate_tokens(each, max_tokens=model.context, stop_tokens=()) for each in prompts]
        times = [time.perf_counter() for _ in itertools.islice(zip(*streams, strict=False), count + 1)]
        for stream in streams:
            stream.close()
        return times[0] - start, float(np.median(np.diff(times)))

    return run


class LlamaCpp:
    """Through its C interface, which decodes several sequences in one batch."""

    def __init__(self, path: Path, context: int, sequences: int, threads: int, flash: bool) -> None:
        import llama_cpp

        self._api, self._sequences = llama_cpp, sequences
        self._model = llama_cpp.Llama(str(path), n_ctx=64, verbose=False)
        settings = llama_cpp.llama_context_default_params()
        settings.n_ctx, settings.n_seq_max, settings.n_batch = context * sequences, sequences, context
        settings.n_threads = settings.n_threads_batch = threads
        settings.flash_attn_type = int(flash)
        self._context = llama_cpp.llama_init_from_model(self._model.model, settings)
        self._batch = llama_cpp.llama_batch_init(context, 0, 1)

    def logits(self, pieces: list[tuple[int, int, list[int]]]) -> list[Any]:
        """After each piece, which is a sequence, a position and the tokens from there on."""
        batch, ends = self._batch, []
        batch.n_tokens = 0
        for sequence, start, tokens in pieces:
            for i, token in enumerate(tokens, batch.n_tokens):
                batch.token[i], batch.pos[i] = token, start + i - batch.n_tokens
                batch.n_seq_id[i], batch.seq_id[i][0], batch.logits[i] = 1, sequence, False
            batch.n_tokens += len(tokens)
            batch.logits[batch.n_tokens - 1] = True
            ends.append(batch.n_tokens - 1)
        if self._api.llama_decode(self._context, batch):
            raise RuntimeError("llama.cpp cannot decode")
        shape = (self._model.n_vocab(),)
        return [np.ctypeslib.as_array(self._api.llama_get_logits_ith(self._context, end), shape) for end in ends]

    def __call__(self, prompt: list[int], count: int) -> tuple[float, float]:
        self._api.llama_memory_clear(self._api.llama_get_memory(self._context), True)
        start = time.perf_counter()
        tokens = [self.logits([(i, 0, prompt[i:] + prompt[:i])])[0].argmax() for i in range(self._sequences)]
        times = [time.perf_counter()]
        for position in range(len(prompt), len(prompt) + count):
            tokens = [row.argmax() for row in self.logits([(i, position, [int(t)]) for i, t in enumerate(tokens)])]
            times.append(time.perf_counter())
        return times[0] - start, float(np.median(np.diff(times)))


def read_bandwidth(threads: int) -> float:
    graph = ferrule.Graph()
    graph.output("y", graph.input("x", [1]) + 1)
    return ferrule.compile(graph, threads=threads).profile({"x": np.zeros(1, np.float32)})[0].peak_bytes_per_second


COLD_START = """
import json, math, pathlib, sys, time
start = time.perf_counter()
import ferrule
model = ferrule.llm.load(sys.argv[1], threads=int(sys.argv[2]), context=int(sys.argv[3]), sequences=1, cache_dir="")
tokens = model.generate_tokens(range(16), max_tokens=16, stop_tokens=())
next(tokens)
seconds = time.perf_counter() - start
list(tokens)
peak = 1024 * int(pathlib.Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0])
caches = sum(math.prod(each.shape) * each.dtype.itemsize for each in model._model.manifest.states)
print(json.dumps([seconds, peak, caches]))
"""


def cold_start(path: Path, threads: int, context: int) -> Any:
    """In a fresh process with no cache of kernels: seconds to the first token, peak resident bytes, and cache bytes."""
    return json.loads(subprocess.check_output([sys.executable, "-c", COLD_START, path, str(threads), str(context)]))


def on_cpu(arguments: argparse.Namespace, prompt: list[int]) -> None:
    threads, context = arguments.threads, context_for(arguments)
    table = Table(
        "model",
        "sequences",
        "difference",
        "prefill/s",
        "llama.cpp",
        "decode/s",
        "llama.cpp",
        "of bandwidth",
        "first token s",
        "peak MB",
        "file + cache MB",
    )
    for (name, path), sequences in itertools.product(files_of(arguments), arguments.sequences):
        first_token, peak, caches = cold_start(path, threads, context)
        model = ferrule.llm.load(path, threads=threads, context=context, sequences=sequences)
        peers = [LlamaCpp(path, context, sequences, threads, flash) for flash in (False, True)]
        if (
            difference := relative_l2(model.logits(prompt[:16])[-1], peers[0].logits([(0, 0, prompt[:16])])[0])
        ) > TOLERANCE:
            raise ValueError(f"the logits differ from llama.cpp's by {difference:.1e}")
        engines: list[Engine] = [with_ferrule(model, sequences), *peers]
        rounds = [[engine(prompt, arguments.tokens) for engine in engines] for _ in range(arguments.rounds)]
        ours, *theirs = np.median(rounds, 0)
        best = np.min(theirs, 0)
        # A step reads the weights and the caches. The limit is the best of its runs, so the best round counts.
        read = model.report.weight_bytes + sequences * caches * (len(prompt) + arguments.tokens / 2) / (
            context + SPARE_CACHE_TOKENS
        )
        share = read / min(each[0][1] for each in rounds) / read_bandwidth(threads)
        table.row(
            name,
            sequences,
            f"{difference:.1e}",
            *(
                f"{sequences * rate:.1f}"
                for rate in (len(prompt) / ours[0], len(prompt) / best[0], 1 / ours[1], 1 / best[1])
            ),
            "" if "moe" in model.architecture else f"{share:.0%}",
            f"{first_token:.2f}",
            *(f"{size / 1e6:.0f}" for size in (peak, path.stat().st_size + caches)),
        )


def on_gpu(arguments: argparse.Namespace, prompt: list[int]) -> None:
    context = context_for(arguments)
    table = Table("model", "sequences", "difference", "prefill/s", "ms a step", "GB/s", "load s")
    for name, path in files_of(arguments):
        # The CPU's 8-bit activations would be the larger error.
        expected = ferrule.llm.load(path, context=context, precision="f32").logits(prompt[:16])[-1]
        for sequences in arguments.sequences:
            start = time.perf_counter()
            model = ferrule.llm.load(path, device=arguments.device, context=context, sequences=sequences)
            loaded = time.perf_counter() - start
            if (difference := relative_l2(model.logits(prompt[:16])[-1], expected)) > TOLERANCE:
                raise ValueError(f"the logits differ from the CPU's by {difference:.1e}")
            engine = with_ferrule(model, sequences)
            rounds = [engine(prompt, arguments.tokens) for _ in range(arguments.rounds + 1)][1:]
            prefill, step = map(statistics.median, zip(*rounds, strict=True))
            table.row(
                name,
                sequences,
                f"{difference:.1e}",
                f"{sequences * len(prompt) / prefill:.0f}",
                f"{step * 1e3:.3f}",
                f"{model.report.weight_bytes / step / 1e9:.0f}",
                f"{loaded:.1f}",
            )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    parser.add_argument("--device", choices=("cpu", "cuda", "vulkan"), default="cpu")
    parser.add_argument("--size", choices=SIZES, default="1b")
    parser.add_argument("--mixes", nargs="+", choices=MIXES, default=MIXES[:2])
    parser.add_argument("--files", nargs="+", type=Path, help="GGUF files, in place of random ones")
    parser.add_argument("--prompt", type=int, default=256, help="tokens")
    parser.add_argument("--tokens", type=int, default=32, help="to decode after the prompt")
    parser.add_argument("--sequences", nargs="+", type=int, default=[1], help="to decode together")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--threads", type=int, default=2)
    arguments = parser.parse_args()
    prompt = np.random.default_rng(0).integers(LEAST_VOCABULARY, size=arguments.prompt).tolist()
    (on_cpu if arguments.device == "cpu" else on_gpu)(arguments, prompt)


if __name__ == "__main__":
    main()
