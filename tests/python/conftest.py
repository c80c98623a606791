import functools
import os

import numpy as np
import onnx
import pytest

import ferrule
from support import CUDA, has_gpu, has_vulkan, mlp

# AVX2; AVX-512 alone; with bf16 and VNNI; with AMX; and AVX2 with VNNI.
PROCESSORS = ["x86-64-v3", "x86-64-v4", "cooperlake", "sapphirerapids", "alderlake", "cuda", "vulkan"]


@pytest.fixture(autouse=True)
def cache_dir(tmp_path, monkeypatch):
    """Each test starts from the default options and an empty cache of its own."""
    for variable in [name for name in os.environ if name.startswith("FERRULE_")]:
        monkeypatch.delenv(variable)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    return tmp_path / "cache" / "ferrule"


@pytest.fixture(autouse=True)
def guard_pages(request, cache_dir, monkeypatch):
    """A kernel that reaches outside a buffer, at either end, then kills the test's process."""
    if not request.node.get_closest_marker("unsanitized"):
        monkeypatch.setenv("FERRULE_GUARD_PAGES", "1")


@pytest.fixture(scope="session")
def plugin():
    ferrule.ort.register()


def present(device):
    if device == "cuda" and not has_gpu():
        pytest.skip("no CUDA device")
    if device == "vulkan" and not has_vulkan():
        pytest.skip("no Vulkan device")
    return device


@pytest.fixture(params=["cpu", "cuda", "vulkan"])
def device(request):
    return present(request.param)


def pytest_collection_modifyitems(items):
    """`torch.compile` runs where PyTorch's tensors are, which is never on a Vulkan device."""

    def is_possible(item):
        compiles_torch = item.path.stem.startswith("test_torch") and item.path.stem != "test_torch_trainer"
        return not (compiles_torch and "vulkan" in item.name)

    items[:] = filter(is_possible, items)


@pytest.fixture(params=PROCESSORS)
def compiled(request):
    """Code is generated for every processor, and run for those that this machine can stand in for."""
    if request.param == "vulkan":
        return functools.partial(ferrule.compile, device=present("vulkan"))
    options = {"target": request.param} if request.param != "cuda" else {"device": "cuda"} if has_gpu() else CUDA

    def compile_or_skip(source, **settings):
        try:
            model = ferrule.compile(source, **options, **settings)
            model.set_param("absent", np.zeros(1))
        except ferrule.InputError:
            return model
        except ferrule.DeviceError as error:
            if has_gpu() and "cannot run code" not in str(error):
                raise
            ferrule._inspect(source, "code", **options, **settings)
            pytest.skip(f"code for {request.param} compiles, but cannot run here")

    return compile_or_skip


@pytest.fixture
def mlp_file(tmp_path):
    path = tmp_path / "mlp.onnx"
    onnx.save(mlp(), path)
    return path
