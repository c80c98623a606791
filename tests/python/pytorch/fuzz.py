"""Compiles seeded random PyTorch programs, and compares them with eager mode."""

import argparse
import collections
import functools
import sys
from pathlib import Path

import torch
from torch_oracle import ACCEPTED, check
from torch_programs import RandomProgram

sys.path.append(str(Path(__file__).parents[1] / "onnx"))
from workers import print_failures, run_isolated


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--jobs", type=int, default=1)
    parser.add_argument("--first", type=int, default=0, help="the first seed")
    parser.add_argument("--count", type=int, default=1000)
    parser.add_argument("--print", type=int, metavar="SEED", help="print one program, and run nothing")
    parser.add_argument("--verbose", action="store_true", help="print each result as it comes, refusals included")
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    if arguments.print is not None:
        print(RandomProgram(arguments.print))
        return 0
    seeds = range(arguments.first, arguments.first + arguments.count)
    results = {}
    for seed, result in run_isolated(functools.partial(check, device=arguments.device), seeds, arguments.jobs):
        results[seed] = result
        if arguments.verbose:
            print_failures({seed: result})
    failures = {seed: result for seed, result in results.items() if result[0] not in ACCEPTED}
    print_failures(failures)
    counts = collections.Counter(status for status, _ in results.values())
    print(f"{len(seeds)} programs on {arguments.device}: {dict(counts)}")
    return 1 if failures else 0


if __name__ == "__main__":
    sys.exit(main())
