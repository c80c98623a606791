"""Measures a NATIVE artifact from a plain C program: its size, its speed, and the time from start to first result.

The peer is the same job through ONNX Runtime's C library, with no Python around it.
"""

from __future__ import annotations

import argparse
import statistics
import subprocess
import tempfile
import time
from pathlib import Path

import ferrule
from measure import time_calls
from models import MODELS, onnx_file

ROOT = Path(__file__).resolve().parent.parent


def start(command: list[str | Path]) -> tuple[float, list[str]]:
    """The milliseconds until the first line, and every line."""
    began = time.perf_counter()
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        assert process.stdout is not None
        first = process.stdout.readline()
        return 1e3 * (time.perf_counter() - began), [first, *process.stdout]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "onnxruntime",
        type=Path,
        help="a prefix with its headers and library, such as conda-forge's onnxruntime-cpp with its dependencies",
    )
    prefix = parser.parse_args().onnxruntime
    model = MODELS["minilm"]
    path = onnx_file(model, "hub")
    compiled = ferrule.compile(path)

    with tempfile.TemporaryDirectory() as name:
        artifact, ours, theirs = (Path(name) / file for file in ("model.so", "ours", "theirs"))
        compiled.save(artifact)
        subprocess.run(
            ["cc", "-O2", ROOT / "examples/run_artifact.c", f"-I{ROOT}/include", artifact, "-o", ours], check=True
        )
        headers = next(prefix.glob("include/**/onnxruntime_c_api.h")).parent
        library = [f"-L{prefix}/lib", f"-Wl,-rpath,{prefix}/lib", "-lonnxruntime", "-Wl,--allow-shlib-undefined"]
        subprocess.run(
            ["cc", "-O2", ROOT / "bench/start_onnx_runtime.c", f"-I{headers}", *library, "-o", theirs], check=True
        )
        print(f"The artifact has {artifact.stat().st_size / 1e3:.0f} kB.")

        for tokens in (16, 128):
            feeds = {name: array**0 for name, array in model.feeds(1, tokens).items()}
            rounds = []
            for _ in range(9):
                (our_start, our_lines), (their_start, their_lines) = (
                    start([ours, *[f"i64:1x{tokens}"] * 3]),
                    start([theirs, path, str(tokens)]),
                )
                if abs(float(our_lines[0].split()[0]) - float(their_lines[0])) > 1e-4:
                    raise ValueError("the results differ")
                jit = statistics.mean(time_calls(lambda feeds=feeds: compiled.run(feeds), 0.2))  # type: ignore[misc]
                rounds.append((our_start, their_start, float(our_lines[1].split()[0]), jit))
            our_start, their_start, each, jit = map(statistics.median, zip(*rounds, strict=True))
            print(f"{tokens} tokens: first result after {our_start:.1f} ms, against ONNX Runtime's {their_start:.1f}.")
            print(f"  Later runs take {each:.2f} ms, against {jit:.2f} in process.")


if __name__ == "__main__":
    main()
