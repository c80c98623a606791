"""Compiles seeded random PyTorch programs, and compares them with eager mode."""

import collections
import functools
import os
import sys
from pathlib import Path

import torch

from torch_oracle import ACCEPTED, check
from torch_programs import RandomProgram

sys.path.append(str(Path(__file__).parents[1] / "onnx"))
from workers import fuzzer_parser, print_failures, run_isolated


def main():
    parser = fuzzer_parser(__doc__, count=1000)
    parser.add_argument("--verbose", action="store_true", help="print each result as it comes, refusals included")
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    if arguments.print is not None:
        print(RandomProgram(arguments.print))
        return 0
    os.environ["FERRULE_GUARD_PAGES"] = "1"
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
