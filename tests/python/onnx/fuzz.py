"""Compiles seeded random models, and compares them with ONNX Runtime and `onnx.reference`."""

import argparse
import collections
import contextlib
import functools
import sys

import onnx

import ferrule
from random_graph import RandomGraph, RejectedError, agree
from random_steps import DTYPES, STEPS
from workers import print_failures, run_isolated


def random_model(seed):
    g = RandomGraph(seed)
    made = []
    wanted = g.randint(2, 9)
    while len(made) < wanted:
        with contextlib.suppress(RejectedError):
            if not g.values or g.chance(0.03):
                g.values.append(g.fresh([g.dim() for _ in range(g.choice((1, 2, 2, 3, 3, 4, 4)))], g.choice(DTYPES)))
            value = g.choice(STEPS)(g, g.values[-1] if g.chance(0.8) else g.choice(g.values))
            if value.rank <= 6 and (g.allows_empty or all(array.size for array in value.arrays)):
                g.values.append(value)
                made.append(value)
    # Most values that other nodes read stay inside, so that they can fuse.
    return g.finish([value for value in made if value.name not in g.read or value is made[-1] or g.chance(0.1)])


def check(seed, device):
    model, runs = random_model(seed)
    try:
        compiled = ferrule.compile(model, device=device, cache_dir="")
        for run, (feeds, expected) in enumerate(runs):
            for name, actual in compiled.run(feeds).items():
                if not agree(actual, expected[name]):
                    return "wrong", f"{name} in run {run}: got {actual!r}, not {expected[name]!r}"
    except ferrule.Error as error:
        return "failed", str(error)
    return "passed", ""


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--jobs", type=int, default=1)
    parser.add_argument("--first", type=int, default=0, help="the first seed")
    parser.add_argument("--count", type=int, default=5000)
    parser.add_argument("--print", type=int, metavar="SEED", help="print one model, and run nothing")
    arguments = parser.parse_args()
    if arguments.print is not None:
        print(onnx.printer.to_text(random_model(arguments.print)[0]))
        return 0
    seeds = range(arguments.first, arguments.first + arguments.count)
    results = dict(run_isolated(functools.partial(check, device=arguments.device), seeds, arguments.jobs))
    counts = collections.Counter(status for status, _ in results.values())
    print_failures({seed: result for seed, result in results.items() if result[0] != "passed"})
    print(f"{len(seeds)} models on {arguments.device}: {dict(counts)}")
    return 0 if counts["passed"] == len(seeds) else 1


if __name__ == "__main__":
    sys.exit(main())
