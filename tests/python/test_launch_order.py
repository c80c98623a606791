"""On a GPU, small launches are batched, and indices are checked in the first launches."""

import numpy as np
import pytest

import ferrule
from ferrule import ops
from support import CUDA, assert_close, has_gpu, kernel_kinds, normal

LAYERS = 70


def deep_classifier():
    graph = ferrule.Graph()
    x = ops.gather(graph.constant(normal(20, 16)), graph.input("ids", ["n"], "i64"))
    weights = graph.constant(np.roll(np.eye(16, dtype=np.float32), 1, 1))
    for _ in range(LAYERS):
        x = x @ weights
    labels = graph.input("labels", ["n"], "i64") - 1
    graph.output("y", ops.gather_along(x, labels[:, None], 1))
    return graph


def classified(ids, labels):
    return {"y": np.roll(normal(20, 16), LAYERS, 1)[ids, labels - 1][:, None]}


def test_late_indices_are_checked_first():
    launches = ferrule.reflect(deep_classifier(), "lir", **CUDA).launches
    lookup = launches[-1].kernel.nodes[-1]
    assert len(launches) > LAYERS
    assert lookup in launches[1].kernel.nodes
    assert launches[1].kernel.kind == "loop"


def test_early_checks_keep_results_and_errors(compiled):
    model, ids = compiled(deep_classifier()), np.int64([3, -1, 7])
    for labels in np.int64([[1, 16, 5], [0, -15, 2]]):
        assert_close(model(ids, labels), classified(ids, labels))
        for bad in (17, -16, 2**40):
            with pytest.raises(ferrule.InputError, match=f"index {bad - 1} is out of range for an axis of size 16"):
                model(ids, np.int64([1, bad, 1]))


@pytest.mark.skipif(not has_gpu(), reason="no CUDA device")
def test_a_run_that_is_left_in_flight_still_raises():
    torch = pytest.importorskip("torch")
    model, ids = ferrule.compile(deep_classifier(), device="cuda"), np.int64([3, -1, 7])
    for labels in np.random.default_rng(0).integers(1, 17, (4, 3)):
        for _ in range(3):
            y = model(torch.tensor(ids).cuda(), torch.tensor(labels).cuda())["y"]
            assert_close({"y": torch.from_dlpack(y).cpu().numpy()}, classified(ids, labels))
        with pytest.raises(ferrule.InputError, match="index 16 is out of range"):
            model(torch.tensor(ids).cuda(), torch.tensor([1, 1, 17]).cuda())
        assert_close(model(ids, labels), classified(ids, labels))


def two_lookups():
    graph = ferrule.Graph()
    table = graph.input("table", [9, 32])
    graph.output("a", ops.gather(table, graph.input("i", ["m"], "i64")) * 2)
    graph.output("b", ops.gather(table, graph.input("j", ["n"], "i64")) + 1)
    return graph


def test_small_launches_of_different_lengths_are_one():
    assert kernel_kinds(two_lookups(), **CUDA) == ["loop"]


def test_batched_launches_keep_to_their_own_rows(compiled):
    model, table = compiled(two_lookups()), normal(9, 32)
    for m, n in [(3, 70), (70, 3), (0, 5), (5, 0)]:
        i, j = np.arange(m) % 9, -1 - np.arange(n) % 9
        assert_close(model(table, i, j), {"a": table[i] * 2, "b": table[j] + 1})
    with pytest.raises(ferrule.InputError, match="index 9 is out of range"):
        model(table, np.int64([9]), np.int64([0, 1, 2]))


@pytest.mark.skipif(not has_gpu(), reason="no CUDA device")
def test_inputs_that_take_turns_among_addresses_on_cuda():
    """Sets of addresses that come back get CUDA graphs of their own, and a set that stays gets the first one."""
    torch = pytest.importorskip("torch")
    graph = ferrule.Graph()
    x = graph.input("x", [16, 16])
    for layer in range(LAYERS):
        x = x @ graph.input(f"w{layer}", [16, 16])
    graph.output("y", x)
    model = ferrule.compile(graph, device="cuda")
    sets = [torch.eye(16, device="cuda").roll(shift, 1).repeat(LAYERS + 1, 1, 1) for shift in range(3)]
    for number, shift in enumerate([0, 1, 2] * 5 + [2] * 3 + [0, 1] * 3):
        sets[shift][0] = number * torch.eye(16, device="cuda")
        y = torch.from_dlpack(model(*sets[shift])["y"])
        assert torch.equal(y.cpu(), number * torch.eye(16).roll(shift * LAYERS, 1))
        del y


@pytest.mark.skipif(not has_gpu(), reason="no CUDA device")
def test_a_few_inputs_that_take_turns_on_cuda():
    """They update the nodes of one graph, until that has cost as much as a graph for each set."""
    torch = pytest.importorskip("torch")
    graph, moving = ferrule.Graph(), 13
    x = graph.input("x", [16, 16])
    for layer in range(LAYERS):
        x = x @ graph.input(f"w{layer}", [16, 16])
    graph.output("y", x)
    model = ferrule.compile(graph, device="cuda")
    fixed = torch.eye(16, device="cuda").repeat(LAYERS + 1 - moving, 1, 1)
    sets = [torch.eye(16, device="cuda").roll(shift, 1).repeat(moving, 1, 1) for shift in range(3)]
    for number, shift in enumerate([0, 1, 2] * LAYERS + [2] * 3 + [0, 1] * 3):
        fixed[0] = number * torch.eye(16, device="cuda")
        y = torch.from_dlpack(model(*fixed, *sets[shift])["y"])
        assert torch.equal(y.cpu(), number * torch.eye(16).roll(shift * moving, 1))
        del y
