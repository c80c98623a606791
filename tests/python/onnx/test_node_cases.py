"""ONNX's own node cases, and a short run of the fuzzer. Both scripts fork, so they get processes of their own."""

import collections
import contextlib
import json
import os
import subprocess
import sys
from pathlib import Path

import ferrule
from node_cases import load_cases
from support import CUDA

LEAST_PASSED = 2112
LEAST_DIFFERENTIATED = 140
# NVRTC takes a while for each kernel, so only every so many cases are compiled without a GPU.
CUDA_STRIDE = 41


def run_script(name, device, *arguments):
    jobs = len(os.sched_getaffinity(0))
    command = [sys.executable, Path(__file__).with_name(name), f"--device={device}", f"--jobs={jobs}", *arguments]
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def test_every_node_case_passes_or_is_refused_as_listed(device, tmp_path):
    run_script("node_cases.py", device, "--json", tmp_path / "results.json")
    counts = collections.Counter(status for status, _ in json.loads((tmp_path / "results.json").read_text()).values())
    assert counts["passed"] >= max(LEAST_PASSED, 0.93 * counts.total())


def test_node_cases_compile_for_cuda():
    compiled = 0
    for case in load_cases()[::CUDA_STRIDE]:
        # What is refused, or has no program before a run, is so on every device.
        with contextlib.suppress(ferrule.ModelError):
            compiled += "__global__" in ferrule._inspect(case.model, "code", **CUDA)
    assert compiled >= 40


def test_each_op_has_the_derivatives_of_finite_differences_and_maps(device):
    assert int(run_script("gradient_cases.py", device, "--each=2").split()[0]) >= LEAST_DIFFERENTIATED


def test_random_models(device):
    run_script("fuzz.py", device, "--count=50" if device == "vulkan" else "--count=300")
