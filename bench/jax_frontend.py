"""Times three Flax models in f32 under `ferrule.jax.jit` and `jax.jit`: the forward pass, and a step of AdamW.

Compile time is that of the first call, tracing included, with every cache empty.
"""

from __future__ import annotations

import argparse
import functools
import gc
import os
import tempfile
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
import optax

import ferrule.jax
from jax_models import TASKS
from measure import TOLERANCES, Scores, Table, add_timing_arguments, clock_for, relative_l2, take_turns


def workload(name: str, mode: str) -> tuple[Callable[..., Any], tuple[Any, ...]]:
    task = TASKS[name]
    parameters, (inputs, labels) = task.parameters(), jax.device_put(task.batch())
    if mode == "forward":
        return task.model.apply, (parameters, inputs)
    optimizer = optax.adamw(1e-3)
    return task.training_step(optimizer), (parameters, optimizer.init(parameters), inputs, labels)


def error_of(actual: Any, expected: Any, mode: str) -> float:
    """For a step, the worst of the new parameters, the new moments, which hold the gradients, and the loss."""

    def as_vector(tree: Any) -> Any:
        return np.concatenate([np.ravel(leaf) for leaf in jax.tree.leaves(tree) if leaf.dtype == np.float32])

    pairs = zip(actual, expected, strict=True) if mode == "train" else [(actual, expected)]
    return max(relative_l2(as_vector(ours), as_vector(theirs)) for ours, theirs in pairs)


def print_profile(function: ferrule.jax.Function, inputs: tuple[Any, ...], count: int) -> None:
    model, feeds = function.compiled(*inputs)
    profiles = model.profile(feeds)
    print(f"{1e3 * sum(each.seconds for each in profiles):10.3f} ms in {len(profiles)} kernels")
    for each in sorted(profiles, key=lambda each: -each.seconds)[:count]:
        work = f"{each.kernel.kind} {list(each.shape)} {list(each.depth)}, {each.kernel.nodes[-1]}"
        print(f"{1e3 * each.seconds:10.3f} ms {each.share_of_limit:4.0%} of its limit: {work}")


def compare(name: str, mode: str, arguments: argparse.Namespace, table: Table, scores: Scores) -> None:
    function, inputs = workload(name, mode)
    clock = clock_for(arguments)
    # Flax and JAX import and set up much in their first trace, which neither side should pay for.
    jax.eval_shape(function, *inputs)

    def finished(engine: Any) -> Any:
        return jax.block_until_ready(engine(*inputs))

    with tempfile.TemporaryDirectory() as cache:
        ours = ferrule.jax.jit(function, device=arguments.device, threads=arguments.threads, cache_dir=cache)
        engines = {"JAX": jax.jit(function), "Ferrule": ours}
        calls = {label: functools.partial(finished, engine) for label, engine in engines.items()}
        results, compile_seconds = {}, {}
        for label, call in calls.items():
            jax.clear_caches()
            gc.collect()  # Or a full collection falls into one side's time.
            start = clock()
            results[label] = call()
            compile_seconds[label] = clock() - start
    if (error := error_of(results["Ferrule"], results["JAX"], mode)) > TOLERANCES["f32"]:
        raise ValueError(f"the outputs differ from JAX's by {error:.1e}")
    times = take_turns(calls, arguments.rounds, arguments.seconds, clock=clock)
    label = f"{name} {mode}"
    figures = [f"{figure:.2f}" for figure in (*compile_seconds.values(), *times.values())]
    table.row(label, f"{error:.1e}", *figures, scores.add(label, times))
    if arguments.profile:
        print_profile(ours, inputs, arguments.profile)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=list(TASKS), help=", ".join(TASKS))
    parser.add_argument("--modes", nargs="+", choices=("forward", "train"), default=["forward", "train"])
    parser.add_argument("--device", choices=("cpu", "cuda"), default="cpu")
    parser.add_argument("--profile", type=int, default=0, metavar="N", help="list Ferrule's N slowest kernels")
    add_timing_arguments(parser, seconds=3, rounds=10)
    arguments = parser.parse_args()
    # XLA has no setting for its threads: it takes every core that the process may use when its back end starts.
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[-arguments.threads :])
    jax.config.update("jax_platforms", "cpu" if arguments.device == "cpu" else "cuda,cpu")
    # On a GPU, JAX would otherwise multiply in TF32.
    jax.config.update("jax_default_matmul_precision", "highest")
    table = Table("", "error", "JAX compile s", "Ferrule compile s", "JAX ms", "Ferrule ms", "speed-up")
    scores = Scores()
    for name in arguments.models:
        for mode in arguments.modes:
            with scores.attempt(f"{name} {mode}"):
                compare(name, mode, arguments, table, scores)
    scores.finish()


if __name__ == "__main__":
    main()
