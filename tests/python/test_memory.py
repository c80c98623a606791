"""Memory is given back, and running out of it is an error like any other."""

import resource
from pathlib import Path

import numpy as np
import pytest

import ferrule
from ferrule import ops
from networks import graph_of
from support import fresh_python, mlp, normal

pytestmark = pytest.mark.unsanitized
X = {"x": normal(5, 8)}


def resident_bytes():
    return int(Path("/proc/self/statm").read_text().split()[1]) * resource.getpagesize()


def growth(action, count):
    for number in range(count // 5):
        action(number)
    before = resident_bytes()
    for number in range(count):
        action(number)
    return resident_bytes() - before


def test_memory_is_flat_over_random_shapes_and_compiles():
    model = ferrule.compile(graph_of(lambda x: ops.softmax(x @ ops.transpose(x, [1, 0])), x=["rows", "columns"]))
    data, sizes = normal(1600), np.random.default_rng(0).integers(1, 41, (100_000, 2))
    assert growth(lambda number: model(data[: sizes[number].prod()].reshape(sizes[number])), 100_000) < 2 << 20
    source = mlp().SerializeToString()
    assert growth(lambda _: ferrule.compile(source).run(X), 1000) < 2 << 20


def test_models_of_ever_new_sizes_leave_nothing_behind():
    """In a process of its own, since a leak would first fill what earlier tests have freed."""
    code = """
import sys
sys.path.append(sys.argv[1])
from test_memory import ferrule, graph_of, growth, ops

def compile_and_drop(number):
    graph = graph_of(lambda x: ops.max_pool(ops.softmax(x[..., 1:]), [3, 3]), x=[1, 3, f"h{number}", 9 + number])
    ferrule._inspect(graph, "lir")

print(growth(compile_and_drop, 500))
"""
    assert int(fresh_python(code, Path(__file__).parent)) < 2 << 20


def held_bytes(device):
    listed = next(each for each in ferrule.devices() if each.device.startswith(device))
    return resident_bytes() if device == "cpu" or "software" in listed.name else -listed.free_bytes


def test_the_arena_shrinks_after_one_large_run(device):
    def two_layers(x):
        return ops.relu(x @ x.graph.constant(normal(64, 2048))) @ x.graph.constant(normal(2048, 64))

    model = ferrule.compile(graph_of(two_layers, x=["rows", 64]), device=device)
    small = normal(4, 64)
    expected = model(small)["y"]
    before = held_bytes(device)
    model(normal(60_000, 64))
    assert held_bytes(device) - before > 400 << 20
    for _ in range(300):
        np.testing.assert_array_equal(model(small)["y"], expected)
    # Lavapipe compiles the large run's tiling in this process, and keeps the code.
    assert held_bytes(device) - before < (120 if device == "vulkan" else 40) << 20


@pytest.mark.parametrize("room", [0, 1, 2, 4, 6, 9, 12, 20, 40, 80, 520])
def test_running_out_of_memory_in_a_compile(room, mlp_file):
    code = """
import resource, sys, ferrule
with open("/proc/self/statm") as sizes:
    used = int(sizes.read().split()[0]) * resource.getpagesize()
resource.setrlimit(resource.RLIMIT_AS, (used + (int(sys.argv[2]) << 20), resource.RLIM_INFINITY))
try:
    ferrule.compile(sys.argv[1])
except ferrule.DeviceError as error:
    print(error)
resource.setrlimit(resource.RLIMIT_AS, (resource.RLIM_INFINITY,) * 2)
print(ferrule.compile(sys.argv[1]).manifest.inputs[0].name)
"""
    *errors, name = fresh_python(code, mlp_file, room).splitlines()
    assert all("memory" in error for error in errors)
    assert bool(errors) == (room < 64)
    assert name == "x"


COLLECTING = """<ir_version: 10, opset_import: ["": 21]>
g (float[1024] x, int64 trips, float limit) => (stack) <float one = {1}, bool always = {1}> {
    last, stack = Loop(trips, always, x) <body = each (int64 i, bool go, float[1024] before) => (again, after, shown) {
        after = Add(before, one)
        shown = Neg(after)
        largest = ReduceMax<keepdims = 0>(after)
        again = CONDITION
    }>
}"""


@pytest.mark.parametrize("condition", ["Identity(go)", "Less(largest, limit)"])
def test_a_loop_needs_no_memory_but_its_outputs_and_its_arena(condition):
    code = """
import re, sys, numpy as np, onnx.parser, ferrule
from pathlib import Path

def kilobytes(name):
    return int(re.search(name + r":\\s+(\\d+)", Path("/proc/self/status").read_text())[1])

model = ferrule.compile(onnx.parser.parse_model(sys.argv[1]))
Path("/proc/self/clear_refs").write_text("5")
before = kilobytes("VmRSS")
stack = model(np.zeros(1024, np.float32), np.array(40_000), np.array(1e9, np.float32))["stack"]
assert stack[-1, 0] == -40_000
print((kilobytes("VmHWM") - before) * 1024 / stack.nbytes)
"""
    assert float(fresh_python(code, COLLECTING.replace("CONDITION", condition))) < 1.05
