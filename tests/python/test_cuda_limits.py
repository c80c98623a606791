"""A GPU at its limits: of memory, of 32-bit offsets, and of what is installed."""

import re
import subprocess
from pathlib import Path

import numpy as np
import pytest

import ferrule
from ferrule import ops
from support import fresh_python, has_gpu, normal

needs_gpu = pytest.mark.skipif(not has_gpu(), reason="no CUDA device")


@pytest.fixture
def torch():
    return pytest.importorskip("torch")


@needs_gpu
def test_a_tensor_past_32_bit_offsets(torch):
    rows, columns = 2**21 + 3, 1024
    x = torch.randn(rows, columns, device="cuda", dtype=torch.float16)
    weights = normal(columns, 16).astype(np.float16) / 32
    graph = ferrule.Graph()
    value = graph.input("x", ["rows", columns], "f16")
    graph.output("doubled", value * 2)
    graph.output("turned", ops.transpose(value, [1, 0]))
    graph.output("peaks", ops.max(value, -1))
    graph.output("product", value @ graph.constant(weights))
    outputs = {name: torch.from_dlpack(array) for name, array in ferrule.compile(graph, device="cuda")(x).items()}
    assert torch.equal(outputs["doubled"], x * 2)
    assert torch.equal(outputs["turned"], x.T)
    assert torch.equal(outputs["peaks"], x.amax(-1))
    torch.testing.assert_close(outputs["product"], x @ torch.from_numpy(weights).cuda(), atol=1e-2, rtol=1e-2)


@needs_gpu
@pytest.mark.parametrize("is_output", [True, False])
def test_a_run_that_finds_no_memory_leaves_the_model_usable(is_output):
    graph = ferrule.Graph()
    x = graph.input("x", ["n"])
    outer = ops.exp(ops.unsqueeze(x, 1) * x)
    graph.output("y", outer if is_output else outer @ x)
    model = ferrule.compile(graph, device="cuda")
    with pytest.raises(ferrule.DeviceError, match="out of memory"):
        model(np.zeros(2**19, np.float32))
    np.testing.assert_array_equal(model(np.zeros(3, np.float32))["y"], np.ones((3, 3)) if is_output else np.zeros(3))


def fake_library(path, functions):
    """Every function of CUDA's that Ferrule names succeeds and does nothing, but for these."""
    library = Path(re.search(r"/\S*libferrule\.so", Path("/proc/self/maps").read_text())[0])
    names = set(re.findall(rb"\0((?:cu|nvrtc)[A-Z]\w+)(?=\0)", library.read_bytes()))
    stubs = [f"int {name}() {{ return 0; }}" for name in map(bytes.decode, names) if f" {name}(" not in functions]
    subprocess.run(
        ["cc", "-shared", "-xc", "-", "-o", path], input="\n".join([functions, *stubs]), text=True, check=True
    )


@pytest.mark.parametrize(
    ("driver", "nvrtc", "advice"),
    [
        (12020, 12, "for CUDA 12.2, and Ferrule needs 12.3 or newer. Install driver 545"),
        (12040, 13, "for CUDA 12.4, and cannot load what NVRTC 13 compiles. Run `pip install nvidia-cuda-nvrtc-cu12`"),
        (12040, 12, "for CUDA 12.4, cannot load kernels from a later CUDA"),
    ],
)
def test_an_old_driver_is_named_and_the_process_goes_on(tmp_path, mlp_file, monkeypatch, driver, nvrtc, advice):
    """In the last case NVRTC 12 is chosen over 13, and the driver refuses the code as it would an artifact's."""
    fake_library(
        tmp_path / "libcuda.so.1",
        f"""
        int cuDriverGetVersion(int* version) {{ *version = {driver}; return 0; }}
        int cuDeviceGetCount(int* count) {{ *count = 1; return 0; }}
        int cuDeviceGetAttribute(int* value, int which, int device) {{
            *value = which == 75 ? 9 : which == 76 ? 0 : 1 << 18;
            return 0;
        }}
        int cuMemAlloc_v2(void** address, long bytes) {{ *address = __builtin_malloc(bytes); return 0; }}
        int cuModuleLoadData(void* module, void* code) {{ return 200; }}
        """,
    )
    version = f"int nvrtcVersion(int* major, int* minor) {{ *major = {nvrtc}; *minor = 0; return 0; }}"
    some_code = "int nvrtcGetCUBINSize(void* program, long* size) { *size = 1; return 0; }"
    fake_library(tmp_path / "libnvrtc.so.12", version + some_code)
    monkeypatch.setenv("LD_LIBRARY_PATH", str(tmp_path), prepend=":")
    code = """
import sys, ferrule
try:
    ferrule.compile(sys.argv[1], device="cuda")
except ferrule.DeviceError as error:
    print(error)
print(ferrule.compile(sys.argv[1]).manifest.inputs[0].name)
"""
    message, name = fresh_python(code, mlp_file).splitlines()
    assert advice in message
    assert name == "x"
