import collections
import functools
import gc
import os
import random

import numpy as np
import onnx
import pytest

import ferrule
from support import CUDA, has_gpu, has_vulkan, mlp

# AVX2; AVX-512 alone; with bf16 and VNNI; with AMX; and AVX2 with VNNI.
PROCESSORS = ["x86-64-v3", "x86-64-v4", "cooperlake", "sapphirerapids", "alderlake", "cuda", "vulkan"]
SHARING_A_CACHE = {"llm", "onnx", "pytorch", "stablehlo", "train"}
# Of each test, on Vulkan.
SAMPLED_CASES, SAMPLED_WHOLE_MODELS = 4, 1


@pytest.fixture(autouse=True)
def cache_dir(request, tmp_path, tmp_path_factory, monkeypatch):
    """Each test starts from the default options and an empty cache of its own.

    But whole models have most of their kernels in common, so the folders that test those share a cache.
    """
    for variable in [name for name in os.environ if name.startswith("FERRULE_")]:
        monkeypatch.delenv(variable)
    home = tmp_path / "cache"
    if request.path.parent.name in SHARING_A_CACHE and request.path.stem != "test_sentences":
        base = tmp_path_factory.getbasetemp()
        home = (base.parent if "PYTEST_XDIST_WORKER" in os.environ else base) / "cache"
    monkeypatch.setenv("XDG_CACHE_HOME", str(home))
    return home / "ferrule"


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


def pytest_addoption(parser):
    parser.addoption("--every-case", action="store_true", help="run all of each test's cases on Vulkan, not a sample")


def pytest_collection_modifyitems(config, items):
    """Lavapipe takes about a second to compile a product, so each test has only some of its cases run there."""
    on_vulkan = collections.defaultdict(list)
    for item in items:
        if "vulkan" in map(str, item.callspec.params.values() if hasattr(item, "callspec") else ()):
            on_vulkan[item.path, item.originalname].append(item)
    dropped = set()
    for (path, name), cases in on_vulkan.items():
        kept = SAMPLED_WHOLE_MODELS if path.parent.name == "llm" else SAMPLED_CASES
        if config.getoption("--every-case"):
            kept = len(cases)
        # `torch.compile` runs where PyTorch's tensors are, which is never on a Vulkan device.
        if path.stem.startswith("test_torch") and path.stem != "test_torch_trainer":
            kept = 0
        dropped |= set(random.Random(name).sample(cases, len(cases))[kept:])
    items[:] = [item for item in items if item not in dropped]


def pytest_collection_finish():
    """Each full garbage collection would otherwise walk the million objects that the frameworks' imports leave."""
    gc.freeze()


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
