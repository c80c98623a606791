"""Compiles each model once, and checks it against ONNX Runtime at several batches and lengths, with padded masks."""

from __future__ import annotations

import argparse
import sys
from pathlib import Path

import ferrule
from measure import TOLERANCES, Table, onnx_runtime, relative_l2
from models import EXPORTERS, Feeds, Model, add_selection_arguments, selected_files

# Batch, length and whether the mask is padded. Odd sizes leave partial tiles.
TEXT_SIZES = (
    (1, 128, False),
    (1, 1, False),
    (3, 1, False),
    (1, 7, True),
    (2, 33, True),
    (5, 100, True),
    (1, 300, True),
)
IMAGE_BATCHES = (1, 2, 3)


def cases(model: Model) -> dict[str, Feeds]:
    if not model.is_text:
        return {f"batch {batch}": model.feeds(batch, seed=batch) for batch in IMAGE_BATCHES}
    return {
        f"{batch} x {length}{' padded' if padded else ''}": model.feeds(batch, length, padded=padded, seed=length)
        for batch, length, padded in TEXT_SIZES
    }


def check(model: Model, path: Path, options: ferrule.CompileOptions, table: Table) -> list[str]:
    """Adds a row to the table, and returns what is wrong."""
    compiled = ferrule.compile(path, options)
    reference = onnx_runtime(model, path)
    stats = ferrule.cache_stats(options)
    errors = {
        case: relative_l2(compiled.run(feeds)[model.output], reference(feeds)) for case, feeds in cases(model).items()
    }
    faults = [f"{case}: {error:.1e}" for case, error in errors.items() if error > TOLERANCES[options.precision]]
    if ferrule.cache_stats(options).misses != stats.misses:
        faults.append("a run compiled more kernels")
    worst = max(errors, key=errors.__getitem__)
    table.row(
        path.stem, len(compiled.report.kernels), len(errors), f"{errors[worst]:.1e}", worst, "FAIL" if faults else "ok"
    )
    return faults


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add_selection_arguments(parser, origins=(*EXPORTERS, "hub"))
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--precision", choices=TOLERANCES, default="f32")
    arguments = parser.parse_args()
    options = ferrule.CompileOptions.from_env().replace(device=arguments.device, precision=arguments.precision)
    files = list(selected_files(arguments))

    print(f"{options.device}, {options.precision}: the limit is {TOLERANCES[options.precision]:.0e}\n")
    table = Table("model", "kernels", "sizes", "worst rel. L2", "at".rjust(14), "result")
    failed = []
    for model, path in files:
        try:
            failed += [f"{path.stem}: {fault}" for fault in check(model, path, options, table)]
        except ferrule.Error as error:
            failed.append(f"{path.stem}: {error}")
    if failed:
        sys.exit("\n".join(failed))


if __name__ == "__main__":
    main()
