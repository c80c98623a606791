"""The 150-word encoding of elementwise regions, and the GPU kernel that interprets it."""

import numpy as np
import pytest

import ferrule
from ferrule import ops
from networks import graph_of
from support import CUDA, assert_close, has_gpu, normal

STEP = 1 << 31
ACTIVATIONS = [
    ops.gelu, lambda x: ops.gelu(x, True), ops.silu, ops.relu, ops.sigmoid, ops.tanh, ops.exp, ops.log, ops.sqrt,
    lambda x: 1 / ops.sqrt(x), lambda x: -x, abs, ops.round, ops.sin, ops.cos, ops.tan, ops.atan,
]  # fmt: skip


def regions(graph, **options):
    return [launch.region for launch in ferrule.reflect(graph, "lir", **options).launches]


def long_chain(x):
    x = abs(x)
    for _ in range(70):
        x = ops.sqrt(x)
    return x


def resized(x, skip):
    return ops.relu(skip + ops.repeat(ops.repeat(x, 2, 2), 2, 3))


GRAPHS = {
    "activations": graph_of(lambda x: sum(each(abs(x) + 0.5) for each in ACTIVATIONS), x=[3, 50]),
    "broadcast": graph_of(lambda x, scale: x * scale, x=[1, 5, 70], scale=[1, 5, 1]),
    "select": graph_of(
        lambda a, b: ops.where(a > b, ops.minimum(a, 1) ** 2, ops.cast(ops.cast(b / 3, "bf16"), "f32")), a=[99], b=[99]
    ),
    "views": graph_of(lambda x: ops.concat([ops.transpose(x, [1, 0])[1:] - x[:-1, ::-1], x], 0), x=[6, 6]),
    "resize": graph_of(resized, x=[1, 3, 4, 5], skip=[1, 3, 8, 10]),
    "long": graph_of(long_chain, x=[9]),
}


def test_each_activation_is_one_step():
    for code, activation in enumerate(ACTIVATIONS):
        assert regions(graph_of(activation, x=[5])) == [(0,) * 16 + (0, code, 0, 0) + (0,) * 130]


def test_words():
    def function(a, b):
        return ops.where(a[2:] < b, ops.cast(ops.cast(b, "f16"), "f32"), a[2:] - b)

    (words,) = regions(graph_of(function, a=[6], b=[4]))
    assert words[:16] == (2,) + (0,) * 15
    steps = [(3, 2, 0, 1), (1, 9, 1, 0), (1, 0, STEP | 1, 0), (2, 1, 0, 1), (4, STEP, STEP | 2, STEP | 3)]
    assert words[16:] == sum(steps, ()) + (0,) * 114
    assert f"region {' '.join(map(str, words))}" in ferrule._inspect(graph_of(function, a=[6], b=[4]), "lir")


def test_resize_prologue():
    assert [words[144:] for words in regions(GRAPHS["resize"])] == [(1, 1, 3, 8, 10, 1)]


def test_a_long_region_is_split_and_never_cut_short():
    assert regions(GRAPHS["long"]) == [()]
    assert sorted(words[16:144].count(8) for words in regions(GRAPHS["long"], **CUDA, effort=0)) == [6, 32, 32]


def test_other_types_get_generated_code():
    graph = graph_of(lambda x: ops.cast(ops.exp(x), "f16"), x=[5])
    assert regions(graph) == [()]
    assert "interpret(" not in ferrule._inspect(graph, "code", **CUDA, effort=0)


def test_one_kernel_serves_every_region():
    misses = ferrule.cache_stats().misses
    for graph in GRAPHS.values():
        assert "interpret(" in ferrule._inspect(graph, "code", **CUDA, effort=0)
    assert ferrule.cache_stats().misses == misses + 1


@pytest.mark.skipif(not has_gpu(), reason="no CUDA device")
@pytest.mark.parametrize("name", GRAPHS)
def test_interpreted_regions_match_generated_code(name):
    interpreted, generated = (ferrule.compile(GRAPHS[name], device="cuda", effort=effort) for effort in (0, 1))
    feeds = {info.name: normal(*info.shape, seed=seed) for seed, info in enumerate(generated.manifest.inputs)}
    assert_close(interpreted.run(feeds), generated.run(feeds))
    assert not np.isnan(generated.run(feeds)["y"]).any()
