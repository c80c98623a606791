"""Every option changes something, and every way to set one is checked."""

import ast
import json
import pickle
import re
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import onnx
import pytest

import ferrule
from ferrule import CompileOptions
from options_page import options_table
from support import CUDA, assert_close, cli, fresh_python, has_gpu, mlp, node, normal, onnx_model, reference, tensor

FEEDS = {"x": normal(5, 8)}

COUNT_NEW_THREADS = """
import os, sys, numpy, ferrule
before = len(os.listdir("/proc/self/task"))
model = ferrule.compile(sys.argv[1], threads=int(sys.argv[2]))
model(numpy.ones((512, 512), numpy.float32))
print(len(os.listdir("/proc/self/task")) - before)
"""

COUNT_HITS_AND_MISSES = """
import json, sys, ferrule
ferrule.compile(sys.argv[1], **json.loads(sys.argv[2]))
print(ferrule.cache_stats().hits, ferrule.cache_stats().misses)
"""


def hits_and_misses(path, options="{}"):
    return tuple(map(int, fresh_python(COUNT_HITS_AND_MISSES, path, options).split()))


def test_each_option_has_a_test_of_its_effect():
    """It is named after the option, sets the option, and asserts something."""
    files = [*Path(__file__).parent.glob("test_options*.py"), Path(__file__).with_name("test_artifacts.py")]
    nodes = [node for file in files for node in ast.parse(file.read_text()).body if isinstance(node, ast.FunctionDef)]
    bodies = {node.name: "\n".join(map(ast.unparse, node.body)) for node in nodes}
    for name in CompileOptions().to_dict():
        assert name in bodies.get(f"test_{name}", ""), name
        assert re.search(r"assert|check_", bodies[f"test_{name}"]), name


def test_the_documentation_lists_the_table():
    assert options_table() in (Path(__file__).parents[2] / "docs/options.md").read_text(), "run `make docs`"


def test_device():
    assert "__global__" in ferrule._inspect(mlp(), "code", device="cuda", target="sm_90")
    assert "__global__" not in ferrule._inspect(mlp(), "code", device="cpu")


def test_target():
    assert "llvm.fma.v16f32" in ferrule._inspect(one_product(), "code", target="x86-64-v4")
    assert "llvm.fma.v16f32" not in ferrule._inspect(one_product(), "code", target="x86-64-v3")
    model = ferrule.compile(mlp(), target="x86-64-v3")
    assert "x86-64-v3" in model.report.target
    assert_close(model.run(FEEDS), reference(mlp(), FEEDS))


@pytest.mark.parametrize("target", ["pentium9", "sm_90"])
def test_target_that_the_cpu_cannot_honour(target):
    with pytest.raises(ferrule.OptionError, match=target):
        ferrule.compile(mlp(), target=target)


def test_threads(tmp_path):
    x, y = tensor("x", [512, 512]), tensor("y", [512, 512])
    onnx.save(onnx_model([node("MatMul", ["x", "x"], "y")], [x], [y]), tmp_path / "square.onnx")
    one, two = (int(fresh_python(COUNT_NEW_THREADS, tmp_path / "square.onnx", threads)) for threads in (1, 2))
    assert (one, two) == (0, 1)


def test_results_do_not_depend_on_threads():
    x = normal(3000, 8)
    assert_close(ferrule.compile(mlp(), threads=1)(x), ferrule.compile(mlp(), threads=2)(x), tolerance=0)


@pytest.mark.parametrize(("precision", "tolerance"), [("f16", 1e-2), ("bf16", 8e-2)])
def test_precision(precision, tolerance, device):
    exact = ferrule.compile(mlp(), device=device).run(FEEDS)
    rounded = ferrule.compile(mlp(), device=device, precision=precision).run(FEEDS)
    assert_close(rounded, exact, tolerance)
    assert not np.allclose(rounded["hidden"], exact["hidden"], rtol=1e-5, atol=1e-5)


def test_opt_level(cache_dir):
    compiled = set()
    for level in (0, 3):
        assert_close(ferrule.compile(mlp(), opt_level=level).run(FEEDS), reference(mlp(), FEEDS))
        compiled.add(frozenset(file.read_bytes() for file in cache_dir.rglob("*") if file.is_file()))
        ferrule.clear_cache()
    assert len(compiled) == 2


def tilings(**options):
    """How many ways to run the model's kernels are compiled for a GPU."""
    return ferrule._inspect(one_product(), "code", **CUDA, precision="f16", **options).count("// kernel ")


def one_product():
    graph = ferrule.Graph()
    x = graph.input("x", ["rows", 256])
    graph.output("y", x @ graph.constant(normal(256, 256)) - x)
    return graph


def timed_tilings(capfd, **options):
    if not has_gpu():
        pytest.skip("no CUDA device")
    ferrule.compile(one_product(), device="cuda", precision="f16", verbose=True, **options)(normal(256, 256))
    return len(re.findall(r"\d/\d+=", capfd.readouterr().err))


def test_effort():
    assert tilings(effort=0) < tilings(effort=1)


def test_autotune_level():
    assert tilings(effort=0, autotune_level=0) < tilings(effort=0, autotune_level=1)


def test_exhaustive_tiling_search():
    assert tilings() < tilings(exhaustive_tiling_search=True)


def test_tuning_persists_until_a_deeper_request(capfd):
    assert timed_tilings(capfd) == 0
    shortlist = timed_tilings(capfd, effort=2)
    assert shortlist > 1
    assert timed_tilings(capfd, effort=2) == 0
    assert timed_tilings(capfd, exhaustive_tiling_search=True) > shortlist


def test_disable_device_graph():
    if not has_gpu():
        pytest.skip("no CUDA device")
    import torch

    def launches_a_graph(**options):
        model = ferrule.compile(mlp(), device="cuda", fusion_opts={"skip_fusion": True}, **options)
        model.run(FEEDS)
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
            assert_close(model.run(FEEDS), reference(mlp(), FEEDS))
        return not any("LaunchKernel" in event.name for event in profile.events())

    assert launches_a_graph()
    assert not launches_a_graph(disable_device_graph=True)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("effort", 2),
        ("autotune_level", 1),
        ("exhaustive_tiling_search", True),
        ("disable_device_graph", True),
        ("library_fusion", False),
    ],
)
def test_the_cpu_refuses_what_it_cannot_honour(name, value):
    with pytest.raises(ferrule.OptionError, match=rf"{name}.*cuda"):
        ferrule.compile(mlp(), **{name: value})


def test_verbose(capfd):
    ferrule.compile(mlp())
    assert capfd.readouterr() == ("", "")
    ferrule.compile(mlp(), verbose=True)
    printed = capfd.readouterr()
    assert printed.out == ""
    assert "nodes" in printed.err


def test_dim_binding(device):
    model = ferrule.compile(mlp(), device=device, dim_binding={"batch": 5})
    assert [info.shape for info in model.manifest.outputs] == [(5, 4), (5, 16)]
    assert_close(model.run(FEEDS), reference(mlp(), FEEDS))
    with pytest.raises(ferrule.InputError, match="'x'"):
        model(normal(4, 8))
    with pytest.raises(ferrule.OptionError, match=r"bach.*batch"):
        ferrule.compile(mlp(), device=device, dim_binding={"bach": 5})


def test_cache_dir(mlp_file, tmp_path):
    elsewhere = tmp_path / "elsewhere"
    options = f'{{"cache_dir": "{elsewhere}"}}'
    hits, misses = hits_and_misses(mlp_file, options)
    assert (hits, misses > 0) == (0, True)
    assert hits_and_misses(mlp_file, options) == (misses, 0)
    assert ferrule.cache_stats(cache_dir=elsewhere).entries > 0
    assert ferrule.cache_stats().entries == 0

    ferrule.clear_cache(cache_dir=elsewhere)
    assert ferrule.cache_stats(cache_dir=elsewhere).entries == 0
    assert hits_and_misses(mlp_file, options) == (0, misses)


def test_cache_max_bytes(cache_dir):
    def size():
        return sum(file.stat().st_size for file in cache_dir.iterdir())

    ferrule.compile(mlp())
    whole = size()
    ferrule.compile(mlp(), opt_level=1, cache_max_bytes=whole // 2)
    assert 0 < size() <= whole // 2


def test_processes_share_a_cache(mlp_file, cache_dir):
    with ThreadPoolExecutor(3) as pool:
        totals = {sum(counts) for counts in pool.map(hits_and_misses, [mlp_file] * 3)}
    assert totals == {len(list(cache_dir.iterdir()))}
    assert hits_and_misses(mlp_file)[1] == 0


def test_a_changed_weight_never_gets_a_stale_program(mlp_file):
    model = mlp()
    for factor in (1, 2):
        model.graph.initializer[1].CopyFrom(onnx.numpy_helper.from_array(normal(16) * factor, "bias"))
        onnx.save(model, mlp_file)
        assert_close(ferrule.compile(mlp_file).run(FEEDS), reference(model, FEEDS))


def test_empty_cache_dir_writes_nothing(mlp_file, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert hits_and_misses(mlp_file, '{"cache_dir": ""}')[0] == 0
    assert [path for path in tmp_path.rglob("*") if path.is_file()] == [mlp_file]


def test_only_options_that_affect_code_are_in_the_cache_key(mlp_file):
    hits_and_misses(mlp_file)
    assert hits_and_misses(mlp_file, '{"opt_level": 2, "precision": "f32", "verbose": true}')[1] == 0
    assert hits_and_misses(mlp_file, '{"opt_level": 1}')[0] == 0


def test_damaged_cache_entries_are_compiled_again(mlp_file, cache_dir):
    cold = hits_and_misses(mlp_file)
    for file in filter(Path.is_file, cache_dir.rglob("*")):
        file.write_bytes(file.read_bytes()[:100])
    assert hits_and_misses(mlp_file) == cold


def test_explicit_settings_win_over_the_environment(monkeypatch):
    def batch(*options, **fields):
        return ferrule.compile(mlp(), *options, **fields).manifest.inputs[0].shape[0]

    monkeypatch.setenv("FERRULE_DIM_BINDING", "batch=2")
    assert batch() == 2
    assert batch(dim_binding={"batch": 3}) == 3
    assert batch(CompileOptions.baseline()) == "batch"
    assert batch(CompileOptions.from_env()) == 2
    assert batch(CompileOptions(dim_binding={"batch": 4}), dim_binding={"batch": 5}) == 5


def test_options_object(cache_dir):
    options = CompileOptions(threads=np.int64(3), cache_dir=cache_dir)
    options.precision = "f16"
    assert (options.threads, options.precision, options.device, options.cache_dir) == (3, "f16", "cpu", str(cache_dir))
    assert options.replace(threads=1).threads == 1
    assert options.threads == 3
    assert pickle.loads(pickle.dumps(options)) == options != CompileOptions()
    with pytest.raises(ferrule.OptionError, match="threads"):
        options.thread = 2
    with pytest.raises(AttributeError, match="thread"):
        _ = options.thread


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("device", "gpu"),
        ("device", "cuda:-1"),
        ("target", ""),
        ("threads", -1),
        ("threads", "2"),
        ("threads", 2**70),
        ("threads", float("nan")),
        ("precision", "f8"),
        ("opt_level", 4),
        ("verbose", 1),
        ("dim_binding", {"batch": -1}),
        ("dim_binding", {"batch": 1.5}),
        ("cache_dir", object()),
        ("arena_alignment", 48),
        ("policy", {"compute": "f64"}),
        ("policy", {"ops": {"matmull": "f16"}}),
        ("scaled_quant", "f9e4m4"),
        ("scaled_quant", "f4e0m3"),
        ("scaled_quant", {"lhs_format": "int8"}),
        ("rng", {"seed": -1}),
        ("optimize", ["simplfy"]),
        ("supported_ops", ["mat_mul"]),
        ("force_common_kinds", ["add"]),
        ("fusion_opts", {"max_steps": -1}),
        ("param_bindings", {"w": ["a"]}),
        ("quant_param_bindings", {"w": ("Q8_K", b"")}),
        ("quant_param_bindings", {"w": ("Q8_0", [256])}),
    ],
    ids=lambda value: "object" if type(value) is object else None,
)
def test_bad_value_is_refused_before_any_work(name, value):
    with pytest.raises(ferrule.OptionError, match=name):
        ferrule.compile("absent.onnx", **{name: value})


def test_unknown_option_gets_the_closest_match():
    with pytest.raises(ferrule.OptionError, match=r"'precison'.*Did you mean 'precision'.*opt_level"):
        CompileOptions(precison="f16")


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"fusion_opts": {"max_step": 3}}, r"no field 'max_step'. Did you mean 'max_steps'.*skip_fusion"),
        ({"seed": 3}, r"'seed' is a field of the option 'rng'"),
        ({"transpose_propagate": "dwon"}, r"Did you mean 'down'.*up, down, none"),
        ({"rng": {"backend": "filox"}}, r"rng.backend.*Did you mean 'philox'"),
    ],
)
def test_mistakes_are_explained(fields, message):
    with pytest.raises(ferrule.OptionError, match=message):
        CompileOptions(**fields)


def test_aliases_and_nested_fields_in_variables(monkeypatch):
    assert CompileOptions(cudnn_hlo_optimize=False) == CompileOptions(library_fusion=False)
    monkeypatch.setenv("FERRULE_DISABLE_MPSGRAPH", "On")
    monkeypatch.setenv("FERRULE_RNG", "ORT, seed=7")
    monkeypatch.setenv("FERRULE_POLICY", '{"ops": {"conv": "BF16"}}')
    expected = CompileOptions(
        disable_device_graph=True, rng={"backend": "ort", "seed": 7}, policy={"ops": {"conv": "bf16"}}
    )
    assert CompileOptions.from_env() == expected


def test_every_option_round_trips():
    options = CompileOptions(
        policy="always_f16",
        optimize="cleanup",
        param_bindings={"w": normal(2, 3)},
        quant_param_bindings={"q": ("Q4_0", b"\0\xff")},
    )
    assert pickle.loads(pickle.dumps(options)) == options


def test_a_file_as_windows_saves_it(tmp_path):
    lines = [
        "\ufeff{",
        '  "device": "CPU", // the default',
        '  "precision": "BF16", "dce": "False",',
        '  "scaled_quant": {"format": "F8E4M3", "layout": "Per-Row"}',
        "}",
    ]
    (tmp_path / "options.json").write_bytes("\r\n".join(lines).encode())
    values = {
        row["name"]: row["value"]
        for row in json.loads(cli("options", "--json", "--options", tmp_path / "options.json").stdout)
    }
    assert values == CompileOptions(precision="bf16", dce=False, scaled_quant="f8e4m3,layout=per_row").to_dict()


def test_bad_variable_is_named(monkeypatch):
    monkeypatch.setenv("FERRULE_THREADS", "many")
    with pytest.raises(ferrule.OptionError, match=r"FERRULE_THREADS.*many"):
        ferrule.compile(mlp())


def test_scan_unroll_max_length():
    layer = node("RNN", ["x", "w", "w"], "y")
    model = onnx_model([layer], [tensor("x", [3, 1, 4])], [tensor("y", [3, 1, 1, 4])], {"w": normal(1, 4, 4)})
    for limit, is_looped in ((3, False), (2, True)):
        kernels = ferrule.compile(model, scan_unroll_max_length=limit).report.kernels
        assert any(kernel.kind == "host" for kernel in kernels) == is_looped


def test_an_explicit_precision_is_told_from_the_default(monkeypatch):
    assigned = CompileOptions()
    assigned.precision = "f32"
    for options, is_given in [(CompileOptions.from_env().replace(threads=1), False), (assigned, True)]:
        assert options._has_precision == pickle.loads(pickle.dumps(options))._has_precision == is_given
    monkeypatch.setenv("FERRULE_PRECISION", "f32")
    assert CompileOptions.from_env()._has_precision
