"""Pass control, dispatch and memory."""

import numpy as np
import pytest

import ferrule
from ferrule import ops
from networks import BERT_FEEDS, bert_layer, graph_of, residual_block
from support import CUDA, assert_close, cli, kernel_kinds, mlp, node, normal, onnx_model, reference, tensor

FEEDS = {"x": normal(5, 8)}


def op_counts(source, **options):
    return ferrule.reflect(source, "mir", **options).op_counts


def check_bert(device, **options):
    model = ferrule.compile(bert_layer(), device=device, **options)
    assert_close(model.run(BERT_FEEDS), ferrule._interpret(bert_layer(), BERT_FEEDS), 1e-4)
    return model


def test_optimize(device):
    graph = graph_of(lambda x: ops.attention(x, x, x) * 1, x=[8, 16])
    counts = {
        str(setting): op_counts(graph, optimize=setting)
        for setting in (False, "cleanup", ["recognize_attention"], "all", True)
    }
    assert counts["True"] == counts["all"]
    assert [name for name in counts if "attention" in counts[name]] == ["['recognize_attention']", "all", "True"]
    assert counts["False"]["mul"] == counts["cleanup"]["mul"] + 1
    for setting in (False, "cleanup", ["merge_siblings"]):
        check_bert(device, optimize=setting)


def test_dce(device):
    built = graph_of(lambda x: [ops.exp(x), -x][1], x=[4])
    imported = onnx_model(
        [node("Exp", ["x"], "unused"), node("Neg", ["x"], "y")], [tensor("x", [4])], [tensor("y", [4])]
    )
    for source in (built, imported):
        assert "exp" not in op_counts(source)
        model = ferrule.compile(source, device=device, dce=False)
        assert sum(len(kernel.nodes) for kernel in model.report.kernels) == 2
        assert_close(model(normal(4)), {"y": -normal(4)})


def test_constant_folding(device):
    graph = graph_of(lambda x: x @ ops.exp(x.graph.constant(normal(4, 4))), x=[2, 4])
    for folds in (True, False):
        model = ferrule.compile(graph, device=device, constant_folding=folds)
        assert any("exp" in name for kernel in model.report.kernels for name in kernel.nodes) != folds
        assert_close(model(normal(2, 4)), {"y": normal(2, 4) @ np.exp(normal(4, 4))})
    check_bert(device, constant_folding=False)


def check_propagation(option, there, back, device):
    def exp_shape(graph, direction):
        text = ferrule._inspect(graph, "mir", **{option: direction})
        return next(line.split(" : ")[1].split(" from")[0] for line in text.splitlines() if "op=exp" in line)

    both, only_before = (
        graph_of(lambda x: back(ops.exp(there(x) * 2)), x=[4, 6]),
        graph_of(lambda x: ops.exp(there(x)), x=[4, 6]),
    )
    directions = ("up", "down", "none")
    for direction in directions:
        model = ferrule.compile(both, device=device, **{option: direction})
        assert_close(model(normal(4, 6)), {"y": np.exp(normal(4, 6) * 2)})
    check_bert(device, **{option: "down"})
    return [[exp_shape(graph, direction) == "f32[4, 6]" for direction in directions] for graph in (both, only_before)]


def test_transpose_propagate(device):
    def swap(x):
        return ops.transpose(x, [1, 0])

    assert check_propagation("transpose_propagate", swap, swap, device) == [[True, True, False], [False, True, False]]


def test_reshape_propagate(device):
    moved = check_propagation(
        "reshape_propagate", lambda x: ops.reshape(x, [24]), lambda x: ops.reshape(x, [4, 6]), device
    )
    assert moved == [[True, True, False], [False, True, False]]


def test_raise_kernels(device):
    def function(x):
        hidden, rows = ops.exp(x), x.graph.size("rows")
        return ops.tanh(
            x.graph.kernel([5, "rows"], lambda i, j: ops.element_at(hidden, [rows - 1 - j, i + 1]) * ops.cast(i, "f32"))
        )

    graph, x = graph_of(function, x=["rows", 6]), normal(3, 6)
    for setting, launches in ((False, 3), (["reads"], 2), (["result"], 2), (True, 1)):
        model = ferrule.compile(graph, device=device, raise_kernels=setting)
        assert len(model.report.kernels) == launches
        assert_close(model(x), {"y": np.tanh(np.exp(x)[::-1, 1:].T * np.arange(5, dtype=np.float32)[:, None])})
    assert "gather" not in op_counts(graph, **{"raise": True})


@pytest.mark.parametrize("raises", [False, True])
def test_a_kernel_cannot_read_out_of_range(raises, device):
    graph = graph_of(lambda x: x.graph.kernel([4], lambda i: ops.element_at(x, [i + 1])), x=[4])
    with pytest.raises(ferrule.InputError, match=r"element_at.*index 4 is out of range"):
        ferrule.compile(graph, device=device, raise_kernels=raises)(normal(4))


def test_raise_first():
    def function(x):
        scores = x @ ops.transpose(x, [1, 0])
        return (
            ops.softmax(
                x.graph.kernel([8, 8], lambda i, j: ops.element_at(scores, [i, j]) - ops.cast(abs(i - j), "f32"))
            )
            @ x
        )

    graph, feeds = graph_of(function, x=[8, 16]), {"x": normal(8, 16)}
    assert "attention" not in kernel_kinds(graph, raise_kernels=True)
    assert "attention" in kernel_kinds(graph, raise_kernels=True, raise_first=True)
    assert ferrule.verify(graph, feeds, raise_kernels=True, raise_first=True)
    with pytest.raises(ferrule.OptionError, match="needs raise_kernels"):
        ferrule.compile(graph, raise_first=True)


def test_opt_runs_passes_and_pipelines(mlp_file, tmp_path):
    assert "softmax(" in cli("opt", mlp_file, "--passes", "decompose,simplify").stdout
    assert cli("opt", mlp_file, "--passes", "decompose_softmax").stdout == ferrule.run_passes(
        mlp_file, ["decompose_softmax"]
    )
    assert "softmax(" not in ferrule.run_passes(mlp_file, ["decompose_softmax"])
    (tmp_path / "mir.txt").write_text(cli("opt", mlp_file, "--pipeline", "onnx-to-mir").stdout)
    assert_close(ferrule.compile(tmp_path / "mir.txt").run(FEEDS), reference(mlp(), FEEDS))
    chained = cli("opt", mlp_file, "--pipeline", "onnx-to-mir", "--pipeline", "mir-to-llvm{target=x86-64-v3 no-nan}")
    assert chained.stdout == ferrule._inspect(mlp_file, "code", target="x86-64-v3")
    assert "Did you mean 'simplify'" in cli("opt", mlp_file, "--passes", "simplfy", status=2).stderr
    assert "no pipeline" in cli("opt", mlp_file, "--pipeline", "mir-to-onnx", status=2).stderr
    assert (
        "cannot follow"
        in cli("opt", mlp_file, "--pipeline", "onnx-to-hir", "--pipeline", "mir-to-lir", status=2).stderr
    )
    assert "Did you mean 'precision'" in cli("opt", mlp_file, "--precison=f16", status=2).stderr


def statuses(source, **options):
    return {info.kind: info.status for info in ferrule.reflect(source, "mir", **options).dispatch}


def test_supported_ops(device):
    primitives = ["add", "sub", "mul", "div", "max", "exp", "reduce"]
    model = ferrule.compile(mlp(), device=device, supported_ops=primitives)
    assert {info.kind: info.status for info in model.report.dispatch} == {
        "add": "native",
        "max": "native",
        "matmul": "decomposed",
        "softmax": "decomposed",
    }
    assert "contract" not in [kernel.kind for kernel in model.report.kernels]
    assert_close(model.run(FEEDS), reference(mlp(), FEEDS))
    assert statuses(mlp(), supported_ops=["matmul", "max"]) == {
        "add": "missing",
        "max": "native",
        "matmul": "native",
        "softmax": "missing",
    }
    with pytest.raises(ferrule.ModelError, match=r"add \(first at /shifted/Add\)(.|\n)*softmax .*needs reduce"):
        ferrule.compile(mlp(), device=device, supported_ops=["matmul", "max"])


def test_kernel_dispatch(device):
    assert {kernel.kind for kernel in check_bert(device, kernel_dispatch="force_common").report.kernels} <= {
        "loop",
        "row",
    }
    common = ferrule.compile(residual_block(), device=device, kernel_dispatch="force_common")
    assert [kernel.kind for kernel in common.report.kernels if kernel.kind != "loop"] == ["row"]
    assert_close(common(normal(2, 16, 8, 8)), ferrule._interpret(residual_block(), {"x": normal(2, 16, 8, 8)}), 1e-4)
    wide = graph_of(lambda x: ops.attention(x, x, x), x=[4, 1024])
    assert statuses(wide)["attention"] == "decomposed"
    with pytest.raises(ferrule.ModelError, match=r"attention .*no kernel.*force_native"):
        ferrule.compile(wide, device=device, kernel_dispatch="force_native")


def test_force_common_kinds(device):
    kinds = [kernel.kind for kernel in check_bert(device, force_common_kinds=["attention"]).report.kernels]
    assert "attention" not in kinds
    assert "contract" in kinds
    assert len(kernel_kinds(bert_layer(), force_common_kinds=["layer_norm"])) > len(kernel_kinds(bert_layer()))


def test_force_native_kinds():
    chosen = statuses(mlp(), kernel_dispatch="force_common", force_native_kinds=["matmul"])
    assert (chosen["matmul"], chosen["softmax"]) == ("native", "decomposed")


def test_arena_alignment(device):
    sizes = []
    for alignment in (8, 64, 4096):
        layout = ferrule.reflect(bert_layer(), "lir", arena_alignment=alignment, dim_binding={"batch": 1, "length": 3})
        assert layout.arena_alignment == alignment
        assert all(each.offset % alignment == 0 for each in layout.temporaries)
        sizes.append(layout.arena_bytes)
        check_bert(device, arena_alignment=alignment)
    assert sizes[0] <= sizes[1] < sizes[2]
    assert ferrule.reflect(bert_layer(), "lir", **CUDA).arena_alignment == 256


def test_donated_args():
    graph = graph_of(lambda a, b: a * 2 + b[::-1], a=["n"], b=["n"])
    a, b = normal(1001), normal(1001, seed=1)
    expected = {"y": a * 2 + b[::-1]}
    assert not np.shares_memory(ferrule.compile(graph)(a, b)["y"], a)
    model = ferrule.compile(graph, donated_args=["b", "a"])
    assert model.report.donated_inputs == ("a",)
    assert ferrule.reflect(graph, "lir", donated_args=["a"]).outputs[0].is_view
    model.profile({"a": a, "b": b})
    frozen = np.frombuffer(a.tobytes(), np.float32)
    assert_close(model(frozen, b), expected)
    np.testing.assert_array_equal(frozen, a)
    assert np.shares_memory(model(a, b)["y"], a)
    assert_close({"y": a}, expected)
    with pytest.raises(ferrule.InputError, match="shares memory"):
        model(a, a)
    with pytest.raises(ferrule.OptionError, match=r"'c'.*a, b"):
        ferrule.compile(graph, donated_args=["c"])


def test_donation_keeps_results_right(device):
    feeds = {name: array.copy() for name, array in BERT_FEEDS.items()}
    model = ferrule.compile(bert_layer(), device=device, donated_args=["x"])
    assert model.report.donated_inputs == ("x",)
    assert_close(model.run(feeds), ferrule._interpret(bert_layer(), BERT_FEEDS), 1e-4)


@pytest.mark.parametrize(("setting", "copied"), [("auto", ()), ("none", ("total",))])
def test_states_are_donated_by_default(setting, copied, device):
    graph = ferrule.Graph()
    total = graph.state("total", [4])
    graph.update(total, total + graph.input("x", [4]))
    graph.output("y", total * 1.5)
    model = ferrule.compile(graph, device=device, donated_args=setting)
    assert model.report.copied_states == copied
    assert [model(np.ones(4, np.float32))["y"][0] for _ in range(3)] == [0, 1.5, 3]
