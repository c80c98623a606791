"""What Ferrule asks of a Vulkan driver, and what it says when one is missing, lacks something or fails."""

import json
import os
import re
import signal
import subprocess
import sys
from pathlib import Path

import pytest

import ferrule
from support import assert_close, cli, has_vulkan, mlp, normal, reference

HERE = Path(__file__).parent
SYSTEM_LAVAPIPE = next(Path("/usr/share/vulkan/icd.d").glob("lvp_icd*.json"), None)
needs_vulkan = pytest.mark.skipif(not has_vulkan(), reason="no Vulkan device")
PRELUDE = """
import ctypes, os, numpy as np, ferrule
from ferrule import ops
from support import mlp, normal

def count(name):
    return ctypes.c_int.in_dll(ctypes.CDLL("libvulkan.so.1"), name).value

def error_of(action):
    try:
        action()
    except ferrule.DeviceError as error:
        return str(error)

def on_vulkan(function, *shape, dtype="f32"):
    graph = ferrule.Graph()
    results = function(graph.input("x", shape, dtype))
    for number, result in enumerate(results if isinstance(results, list) else [results]):
        graph.output(f"y{number}", result)
    return ferrule.compile(graph, device="vulkan")
"""


def run(code, status=0, **variables):
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)} | variables
    # Guard pages would run each kernel by itself.
    environment.pop("FERRULE_GUARD_PAGES")
    command = [sys.executable, "-c", PRELUDE + code]
    result = subprocess.run(command, capture_output=True, text=True, env=environment, check=False)
    assert result.returncode == status, result.stdout + result.stderr
    return result


@pytest.fixture(scope="module")
def spied(tmp_path_factory):
    """Runs code with `spy_loader.c` in place of the loader, and gives the lines that it prints."""
    if not has_vulkan():
        pytest.skip("no Vulkan device")
    folder = tmp_path_factory.mktemp("loader")
    real = re.search(r"/\S*libvulkan\.so\S*", Path("/proc/self/maps").read_text())[0]
    flags = ["-shared", "-fPIC", f'-DREAL_LOADER="{real}"', "-Wl,-soname,libvulkan.so.1"]
    subprocess.run(["cc", *flags, HERE / "spy_loader.c", "-o", folder / "libvulkan.so.1"], check=True)
    return lambda code, **variables: run(code, LD_LIBRARY_PATH=str(folder), **variables).stdout.splitlines()


@needs_vulkan
def test_devices_are_listed_with_targets_that_compile():
    listed = {each.device: each for each in ferrule.devices()}
    assert [row["device"] for row in json.loads(cli("devices", "--json").stdout)] == list(listed)
    assert listed["vulkan:0"].name in cli("devices").stdout
    for device in ("cpu", "vulkan:0"):
        assert (listed[device].obstacle, listed[device].free_bytes > 0) == ("", True)
        assert (
            ferrule.compile(mlp(), device=device, target=listed[device].target).report.target == listed[device].target
        )
    with pytest.raises(ferrule.DeviceError, match="no device vulkan:99"):
        ferrule.compile(mlp(), device="vulkan:99")


@needs_vulkan
def test_a_software_device_is_announced_once():
    result = run("on_vulkan(ops.exp, 4), on_vulkan(ops.sin, 4)\nprint(ferrule.devices())")
    assert result.stderr.count("which is software") == bool(re.search("vulkan:0', name='[^']*software", result.stdout))


def test_no_driver(tmp_path):
    code = "print(error_of(lambda: on_vulkan(ops.exp, 4)))\nprint(ferrule.devices()[-1])"
    said, listed = run(code, VK_DRIVER_FILES=str(tmp_path / "none.json")).stdout.splitlines()
    assert re.search("needs a Vulkan driver.*Install", said)
    assert said in listed


def test_too_little_memory_leaves_the_model_usable(spied):
    code = """
model = on_vulkan(lambda x: ops.unsqueeze(x, 1) * x, "n")
print(*(error_of(lambda: model(np.ones(n, np.float32))) for n in (6000, 2**20)), sep="\\n")
print(model(np.ones(3, np.float32))["y0"].sum())"""
    full, too_large, total = spied(code, FAULT="full")
    assert "out of memory: cannot allocate 144000000 bytes" in full
    assert re.search(r"out of memory: it allocates at most \d+ bytes in one piece", too_large)
    assert total == "9.0"


def test_weights_are_spread_over_allocations(spied):
    code = """
tables = [normal(2500, 2048, seed=seed) for seed in range(3)]
model = on_vulkan(lambda x: [ops.gather(x.graph.constant(table), x) for table in tables], 2, dtype="i64")
print(all((y == table[[0, -1]]).all() for y, table in zip(model(np.array([0, 2499])).values(), tables)))"""
    assert spied(code, FAULT="small pieces") == ["True"]


def test_a_lost_device(spied):
    code = """
model, x = ferrule.compile(mlp(), device="vulkan"), normal(2, 8)
model(x)
os.environ["FAULT"] = "lost"
print(error_of(lambda: model(x)), error_of(lambda: model(x)), sep="\\n")
del model"""
    assert ["the Vulkan device was lost" in line for line in spied(code)] == [True, True]


def test_what_a_device_lacks_is_named(spied):
    code = """
print(error_of(lambda: on_vulkan(lambda x: ops.sin(x) ** x, 4)(normal(4))))
print(error_of(lambda: on_vulkan(ops.exp, 4, dtype="f64")))"""
    in_f32, in_f64 = spied(code, FAULT="no f64")
    assert in_f32 == "None"
    assert re.search("exp.*needs f64, and the .* lacks the feature shaderFloat64", in_f64)
    assert "cannot be used: it lacks shaderInt64" in spied(code, FAULT="no i64")[0]


def test_each_set_of_sizes_is_recorded_once(spied):
    code = """
model = ferrule.compile(mlp(), device="vulkan")
for rows in (3, 3000, 3, 3000, 3, 3000):
    model(normal(rows, 8))
    print(count("reusable_recordings"))"""
    # The arena grows for the second, so the first is bound again.
    assert spied(code) == ["1", "2", "3", "3", "3", "3"]


def test_only_dependent_kernels_have_a_barrier_between_them(spied):
    code = """
def run(function):
    model, before = on_vulkan(function, 64, 64), count("compute_barriers")
    model(normal(64, 64))
    print(len(model.report.kernels), count("compute_barriers") - before)

run(lambda x: [x @ x.graph.constant(normal(64, 64)), ops.cumsum(x, 0), ops.sum(x, 1)])
run(lambda x: ops.sum(ops.cumsum(x @ x.graph.constant(normal(64, 64)), 0), 1))"""
    assert spied(code) == ["3 0", "3 2"]


def test_pipelines_come_from_the_cache_in_a_later_process(spied):
    code = 'ferrule.compile(mlp(), device="vulkan")(normal(2, 8))\nprint(count("pipelines"), count("cached_pipelines"))'
    (compiled, found), later = (spied(code)[0].split() for _ in range(2))
    assert (int(compiled) > 0, found, later) == (True, "0", [compiled, compiled])


@pytest.mark.skipif("VK_INSTANCE_LAYERS" not in os.environ, reason="the validation layer is off")
def test_the_validation_layer_would_end_a_test():
    code = """
loader, instance = ctypes.CDLL("libvulkan.so.1"), ctypes.c_void_p()
loader.vkCreateInstance((ctypes.c_uint64 * 8)(1), None, ctypes.byref(instance))
device = ctypes.c_void_p()
loader.vkEnumeratePhysicalDevices(instance, ctypes.byref(ctypes.c_uint32(1)), ctypes.byref(device))
structure_of_another_type = (ctypes.c_uint64 * 40)(5)
loader.vkGetPhysicalDeviceFeatures2(device, structure_of_another_type)"""
    run(code, status=-signal.SIGTRAP)


@pytest.mark.parametrize("suffix", ["bc", "so"])
def test_an_artifact_is_built_for_other_devices_and_chooses_its_own(suffix, tmp_path):
    path, x = tmp_path / f"model.{suffix}", normal(40, 8)
    targets = [f"subgroup{size}" for size in (4, 8, 16, 32, 64)]
    targets += ["subgroup32-matrix16x16x16", "subgroup32-matrix16x16x16-bf16"]
    code = f"ferrule.compile(mlp(), device='vulkan', precision='f16', target={','.join(targets)!r}).save({str(path)!r})"
    run(code, VK_DRIVER_FILES=str(tmp_path / "none.json"))
    with pytest.raises(ferrule.OptionError, match="compiled for vulkan"):
        ferrule.load(path, device="cuda")
    if not has_vulkan():
        pytest.skip("no Vulkan device")
    assert_close(ferrule.load(path)(x), reference(mlp(), {"x": x}), 1e-2)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("effort", 0),
        ("precision", "tf32"),
        ("disable_device_graph", True),
        ("target", "sm_90"),
        ("target", "subgroup12"),
    ],
)
def test_options_that_it_cannot_honour(name, value):
    with pytest.raises(ferrule.OptionError, match=name):
        ferrule.compile(mlp(), device="vulkan", **{name: value})


@pytest.mark.skipif(not SYSTEM_LAVAPIPE, reason="the system has no lavapipe of its own")
def test_a_driver_that_cuts_long_loops_short_gives_no_wrong_result():
    code = """
model = on_vulkan(lambda x: ops.transpose(x, [1, 0]) @ x, "n", 8)
for rows in (1000, 300_000):
    try:
        print(model(np.ones((rows, 8), np.float32))["y0"].mean() == rows)
    except ferrule.DeviceError as error:
        print(rows > 1000 and "ended a long loop early" in str(error))"""
    assert run(code, VK_DRIVER_FILES=str(SYSTEM_LAVAPIPE), VK_INSTANCE_LAYERS="").stdout.split() == ["True", "True"]
