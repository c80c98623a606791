"""Reflection at three levels, and the web page."""

import html
import json
import re
import shutil
import subprocess

import onnx
import pytest

import ferrule
from ferrule import nn, ops
from support import CUDA, cli, mlp, normal


def two_blocks():
    graph = ferrule.Graph("two_blocks")
    x = nn.rms_norm(graph.input("x", ["length", 16]), "norm")
    weights = (graph.param(name, normal(16, 16, seed=seed)) for seed, name in enumerate(("gate", "up", "down")))
    graph.output("y", ops.relu(nn.swiglu(nn.attention(x, x, x, label="mix"), *weights, label="mlp")))
    return graph


def test_hir():
    hir = ferrule.reflect(two_blocks())
    assert (hir.name, hir.fusion_policy) == ("two_blocks", "fused")
    assert hir.node_count == ferrule._inspect(two_blocks()).count("\n%")
    assert [(info.name, info.shape) for info in hir.inputs + hir.outputs] == [
        ("x", ("length", 16)),
        ("y", ("length", 16)),
    ]
    assert [info.name for info in hir.params] == ["norm.weight", "gate", "up", "down"]
    assert [(block.label, block.kind) for block in hir.blocks] == [("mix", "attention"), ("mlp", "swiglu")]
    assert ferrule.reflect(two_blocks(), block_specialization="unfused_primitives").fusion_policy == "primitives"


def test_mir():
    mir = ferrule.reflect(two_blocks(), "mir")
    assert list(mir.op_counts) == sorted(mir.op_counts)
    assert (mir.op_counts["matmul"], mir.op_counts["attention"], sum(mir.op_counts.values())) == (3, 1, mir.node_count)


@pytest.mark.parametrize("target", [{}, CUDA], ids=["cpu", "cuda"])
def test_layout_for_a_binding_generates_no_code(target):
    before = ferrule.cache_stats()
    layout = ferrule.reflect(two_blocks(), "lir", dim_binding={"length": 100}, **target)
    assert ferrule.cache_stats() == before
    assert [(each.name, each.shape, each.bytes) for each in layout.inputs] == [("x", (100, 16), 6400)]
    assert layout.params_by_block == {"": ("norm.weight",), "mlp": ("gate", "up", "down")}
    assert (
        0 <= layout.arena_bytes - max(each.offset + each.bytes for each in layout.temporaries) < layout.arena_alignment
    )
    assert layout.assumed_sizes == {}


def test_manifest_difference():
    template = ferrule.reflect(two_blocks(), "lir")
    specialized = ferrule.reflect(
        two_blocks(), "lir", dim_binding={"length": 100}, param_bindings={"up": normal(16, 16)}
    )
    difference = ferrule.manifest_difference(template, specialized)
    assert template.assumed_sizes == {"length": 1}
    assert difference.template_arena_bytes < difference.specialized_arena_bytes
    assert (difference.params_only_in_template, difference.params_only_in_specialized) == (("up",), ())


def test_probe_specialization():
    def labels(choice, **options):
        return [
            each.label
            for each in ferrule.probe_specialization(two_blocks(), choice, **options)
            if each.choice == choice
        ]

    assert labels("fused_transformer_layer") == ["mix"]
    assert labels("fused_transformer_layer", **CUDA) == ["mix"]
    assert labels("unfused_primitives") == ["mix", "mlp"]


def test_cache_key():
    def key(model=None, batch=1, **options):
        return ferrule.reflect_component(model or mlp(), "decode", {"batch": batch}, **options).cache_key

    changed = mlp()
    changed.graph.initializer[0].raw_data = bytes(8 * 16 * 4)
    assert key() == key(precision="F32", opt_level=2, verbose=True, threads=1)
    assert key(params=["w1"]) == key(changed, params=["w1"])
    assert len({key(), key(changed), key(batch=2), key(opt_level=1), key(target="x86-64-v3"), key(no_nan=True)}) == 6


def test_inspect_json(mlp_file):
    def inspect(*flags):
        return json.loads(cli("inspect", mlp_file, "--json", "--params", "w1", *flags).stdout)

    assert inspect()["params"] == [{"name": "w1", "dtype": "f32", "shape": [8, 16]}]
    assert inspect("--block-specialization", "unfused_primitives")["specialization"] == []
    assert inspect("--level", "mir")["op_counts"]["matmul"] == 2
    lir = inspect("--level", "lir", "--dim-binding", "batch=64")
    assert lir["outputs"][0]["bytes"] == 64 * 4 * 4
    assert lir["difference_from_template"]["specialized_arena_bytes"] == lir["arena_bytes"]
    assert lir["cache_key"] == ferrule.reflect_component(mlp_file, "", {"batch": 64}, params=["w1"]).cache_key


@pytest.mark.skipif(not shutil.which("chromium"), reason="no Chromium")
@pytest.mark.unsanitized
def test_the_page_in_a_browser(tmp_path):
    model, name = mlp(), "</script><img src=x onerror=\"document.title='hacked'\"><!--"
    model.graph.node[1].name = name
    onnx.save(model, tmp_path / "model.onnx")
    cli(
        "inspect",
        tmp_path / "model.onnx",
        "--html",
        tmp_path / "page.html",
        "--profile",
        "--dim",
        "batch=3",
        "--fusion-opts",
        "max_steps=4",
    )

    def shown(fragment):
        flags = [
            "--headless",
            "--no-sandbox",
            "--disable-background-networking",
            f"--user-data-dir={tmp_path}/profile",
            "--dump-dom",
        ]
        dom = subprocess.run(
            ["chromium", *flags, (tmp_path / "page.html").as_uri() + fragment],
            capture_output=True,
            text=True,
            check=True,
        ).stdout
        return dom[: dom.index('<script type="application/json"')]

    overview, launch = shown(""), shown("#0")
    assert "<title>test</title>" in overview
    assert html.escape(name, quote=False) in overview
    assert re.search(r"Missed fusions</h3><p[^>]*>/probabilities/Softmax.*Slowest launches", overview)
    assert "<rect" in overview
    assert all(text in overview for text in ("Offset in memory", "f32[3, 16]", "1×3×16 over 8", "A matrix product"))  # noqa: RUF001
    assert re.search(r"Launch 0: contract.*GFLOP/s.*/product/MatMul.*Generated code.*define ", launch, re.DOTALL)
