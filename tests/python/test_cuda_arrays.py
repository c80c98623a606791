"""Inputs and outputs that stay on the GPU. PyTorch stands for the caller."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import ferrule
from support import assert_close, difference, has_gpu, mlp, normal, reference

pytestmark = pytest.mark.skipif(not has_gpu(), reason="no CUDA device")

# About ten milliseconds, in which a missing wait reads stale data.
DELAY_CYCLES = 20_000_000


@pytest.fixture
def torch():
    return pytest.importorskip("torch")


def on_host(torch, outputs):
    return {name: torch.from_dlpack(array).cpu().numpy() for name, array in outputs.items()}


def test_new_shapes_run_while_another_thread_waits_for_the_gpu(torch):
    model = ferrule.compile(mlp(), device="cuda")
    assert len(model.report.kernels) > 2, "fewer kernels are launched without a graph"
    inputs = [normal(rows, 8) for rows in range(1, 200)]
    with ThreadPoolExecutor(1) as pool:
        results = pool.submit(lambda: [model(x) for x in inputs])
        while not results.done():
            torch.cuda.synchronize()
    for x, outputs in zip(inputs, results.result(), strict=True):
        assert_close(outputs, reference(mlp(), {"x": x}))


def test_cuda_inputs_give_cuda_outputs(torch):
    x = normal(5, 8)
    model = ferrule.compile(mlp(), device="cuda")
    outputs = model(torch.from_numpy(x).cuda())
    model(torch.zeros(5, 8, device="cuda"))
    assert isinstance(outputs["hidden"], ferrule.CudaArray)
    assert (outputs["hidden"].shape, outputs["hidden"].dtype) == ((5, 16), np.float32)
    assert_close(on_host(torch, outputs), reference(mlp(), {"x": x}))


def test_outputs_feed_later_runs_beside_host_inputs(torch):
    a, b = normal(3, 4), normal(3, 4, seed=1)
    model = ferrule.compile(difference(), device="cuda")
    once = model(torch.from_numpy(a).cuda(), b)["y"]
    assert_close(on_host(torch, model(once, b)), {"y": a - b - b})


def test_strided_inputs(torch):
    storage = torch.from_numpy(normal(8, 12)).cuda()
    a, b = storage[1::2, ::4].T, storage[0, :4].expand(3, 4)
    assert_close(on_host(torch, ferrule.compile(difference(), device="cuda")(a, b)), {"y": (a - b).cpu().numpy()})


@pytest.mark.parametrize("own_stream", [False, True])
def test_work_is_ordered_across_streams(torch, own_stream):
    model = ferrule.compile(difference(), device="cuda")
    a, b = torch.zeros(64, 64, device="cuda"), torch.ones(64, 64, device="cuda")
    model(a, b)  # The first run at a size may wait for the device.
    producer, runner, consumer = (torch.cuda.Stream() for _ in range(3))
    torch.cuda.synchronize()
    with torch.cuda.stream(producer):
        torch.cuda._sleep(DELAY_CYCLES)
        a += 5
        outputs = model.run({"a": a, "b": b}, stream=runner.cuda_stream if own_stream else None)
    with torch.cuda.stream(consumer):
        assert_close(on_host(torch, outputs), {"y": np.full((64, 64), 4, np.float32)})


def test_a_cpu_model_refuses_cuda_inputs(torch):
    with pytest.raises(ferrule.InputError, match="'x'"):
        ferrule.compile(mlp())(torch.zeros(2, 8, device="cuda"))
