"""Two processes under Open MPI, on this machine's loopback."""

import json
import shutil
import subprocess
import sys

import numpy as np
import pytest

import small_runs
from small_runs import batches, parallel_trainer
from support import has_gpu

pytestmark = pytest.mark.skipif(shutil.which("mpirun") is None, reason="no Open MPI")


def mpirun(*arguments, ranks=2, settings=()):
    loopback = ["--mca", "btl", "self,tcp", "--mca", "btl_tcp_if_include", "lo", "--mca", "pml", "ob1"]
    command = [
        "mpirun",
        "--allow-run-as-root",
        "--oversubscribe",
        "-n",
        str(ranks),
        *settings,
        *loopback,
        sys.executable,
        small_runs.__file__,
    ]
    return subprocess.run([*command, *map(str, arguments)], capture_output=True, text=True, check=False, timeout=50)


def test_two_ranks_match_one_process_with_the_whole_batch(tmp_path, device):
    if device == "cuda":
        pytest.skip("NCCL needs a GPU for each rank")
    result = mpirun(tmp_path, "--device", device)
    assert result.returncode == 0, result.stderr
    alone = parallel_trainer()
    history = alone.fit(batches(48), batches(48, seed=1), 2)
    for name in ("rank", "normalised"):
        np.testing.assert_equal(*(dict(np.load(tmp_path / f"{name}{rank}.npz")) for rank in (0, 1)))
    for name, array in alone.params().items():
        np.testing.assert_allclose(np.load(tmp_path / "rank1.npz")[name], array, atol=1e-6)
    assert json.loads((tmp_path / "rank1.json").read_text()) == [pytest.approx(record, rel=1e-5) for record in history]
    alone.resume(tmp_path / "last.safetensors")
    np.testing.assert_equal(alone.params(), dict(np.load(tmp_path / "rank0.npz")))


@pytest.mark.skipif(not has_gpu(), reason="no CUDA device")
def test_one_gpu_sums_through_nccl(tmp_path):
    result = mpirun(tmp_path, "--device", "cuda", ranks=1, settings=["-x", "NCCL_DEBUG=INFO"])
    assert result.returncode == 0, result.stderr
    assert "NCCL INFO" in result.stdout
    alone = parallel_trainer()
    alone.fit(batches(48), batches(48, seed=1), 2)
    for name, array in alone.params().items():
        np.testing.assert_allclose(np.load(tmp_path / "rank0.npz")[name], array, atol=1e-5)


@pytest.mark.parametrize(
    ("fault", "message"), [("kill", "signal 9"), ("raise", "out of step"), ("stall", "has waited")]
)
def test_a_rank_that_fails_ends_the_job(fault, message, tmp_path):
    result = mpirun(tmp_path, "--fault", fault)
    assert result.returncode != 0
    assert message in result.stdout + result.stderr
