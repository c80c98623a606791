"""Compiles seeded random models and their gradients, and compares them with ONNX Runtime and `onnx.reference`."""

import collections
import contextlib
import functools
import os
import sys

import numpy as np
import onnx

import ferrule
from random_gradients import NoDerivativeError, gradient_error
from random_graph import Flavor, RandomGraph, RejectedError, agree
from random_steps import DTYPES, HEAVY_STEPS, RANKS, STEPS, binary, unary
from random_views import view
from workers import fuzzer_parser, print_failures, report_crash_as, run_isolated

HALF_TOLERANCES = {"f16": 1e-2, "bf16": 8e-2}
# Neither is a fault of Ferrule's.
EXCUSED = ("passed", "reference crashed")


def extended(g, step, x):
    value = step(g, x)
    if value.rank > 6 or not (g.allows_empty or all(array.size for array in value.arrays)):
        raise RejectedError
    g.values.append(value)
    return value


def grow_freely(g):
    """Any ops on any values."""
    made = []
    wanted = g.randint(2, 9)
    while len(made) < wanted:
        with contextlib.suppress(RejectedError):
            if not g.values or g.chance(0.03):
                g.values.append(g.fresh([g.dim() for _ in range(g.choice((1, 2, 2, 3, 3, 4, 4)))], g.choice(DTYPES)))
            made.append(extended(g, g.choice(STEPS), g.values[-1] if g.chance(0.8) else g.choice(g.values)))
    return made


def grow_between_views(g):
    """A chain of heavy ops, with runs of views before, between and after them."""

    def size():
        sizes = (3, 4, 5, 7, 8, 9, 12, 16)
        return tuple(g.choices(sizes, k=g.runs)) if g.chance(0.3) else g.fixed(g.choice(sizes))

    heavy = g.choices(HEAVY_STEPS, k=g.choice((1, 1, 2)))
    rank = g.choice(RANKS[heavy[0]])
    batch, channels = (
        g.fixed(g.choice((1, 1, 2))),
        g.fixed(g.choice((1, 2, 3, 3, 4, 8, 16, 32) if rank < 5 else (1, 3))),
    )
    dims = [size(), size()] if rank == 2 else [batch, channels, *(size() for _ in range(rank - 2))]
    quarters = (np.float32(g.numbers.integers(-8, 8, shape) / 4) for shape in zip(*dims, strict=True))
    g.values.append(g.fed(map(g.spiked, quarters)))
    for op in [*heavy, None]:
        for step in [*g.choices((view,) * 6 + (unary, binary), k=g.choice((0, 1, 1, 2, 3))), op]:
            for _ in range(4 if step else 0):
                with contextlib.suppress(RejectedError):
                    extended(g, step, g.values[-1])
                    break
    return g.values[1:] or grow_freely(g)


def random_model(seed):
    """The graph that made it, the model, its outputs, and the feeds of each run."""
    g = RandomGraph(seed)
    made = g.choice((grow_freely, grow_between_views))(g)
    # Most values that other nodes read stay inside, so that they can fuse.
    outputs = [value for value in made if value.name not in g.read or value is made[-1] or g.chance(0.1)]
    model, runs = g.finish(outputs)
    return g, model, outputs, runs


def check_values(g, model, outputs, runs, options):
    precision = g.choice(list(HALF_TOLERANCES)) if g.flavor is Flavor.HALF else "f32"
    compiled = ferrule.compile(model, precision=precision, **options)
    for run, feeds in enumerate(runs):
        for value, actual in zip(outputs, compiled.run(feeds).values(), strict=True):
            expected = value.arrays[run]
            # What rounds on the way is wrong in proportion to the largest number on the way.
            rounds_early = g.flavor is Flavor.HALF or (g.flavor is Flavor.EXTREME and not value.is_exact)
            if not agree(actual, expected, HALF_TOLERANCES.get(precision, 1e-4), value.scale if rounds_early else None):
                return "wrong", f"{value.name} in run {run}, in {precision}: got {actual!r}, not {expected!r}"
    return "passed", ""


def check_gradient(g, model, outputs, runs, options):
    real = {value.name: value.dtype for value in outputs if value.dtype.kind == "f"}
    try:
        # f32 may put a number on the other side of a kink, so a miss is tried again at another point.
        for point in range(3):
            if (error := gradient_error(model, runs[-1], real, point, options)) <= 1:
                return "passed", ""
    except NoDerivativeError:
        return check_values(g, model, outputs, runs, options)
    return "wrong", f"the gradient's error is {error:.3g} times what is allowed"


def check(seed, device):
    # ONNX Runtime dies of some empty tensors.
    report_crash_as("reference crashed")
    try:
        g, *program = random_model(seed)
    except Exception as error:  # It would end the process, and so be taken for the reference's crash.
        return "not built", repr(error)
    report_crash_as("crashed")
    try:
        status, detail = (check_gradient if g.flavor is Flavor.GRADIENT else check_values)(
            g, *program, {"device": device, "cache_dir": ""}
        )
    except ferrule.Error as error:
        status, detail = "failed", str(error)
    return status, f"{g.flavor.name} {' '.join(node.op_type for node in g.nodes)}: {detail}"


def main():
    arguments = fuzzer_parser(__doc__, count=10000).parse_args()
    if arguments.print is not None:
        print(onnx.printer.to_text(random_model(arguments.print)[1]))
        return 0
    os.environ["FERRULE_GUARD_PAGES"] = "1"
    seeds = range(arguments.first, arguments.first + arguments.count)
    results = dict(run_isolated(functools.partial(check, device=arguments.device), seeds, arguments.jobs))
    counts = collections.Counter(status for status, _ in results.values())
    print_failures({seed: result for seed, result in results.items() if result[0] not in EXCUSED})
    print(f"{len(seeds)} models on {arguments.device}: {dict(counts)}")
    return 0 if counts.keys() <= set(EXCUSED) else 1


if __name__ == "__main__":
    sys.exit(main())
