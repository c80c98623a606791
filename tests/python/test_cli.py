"""The `ferrule` program."""

import json
import subprocess
import sys
from pathlib import Path

import ml_dtypes
import numpy as np
import onnx
import pytest

import ferrule
from support import assert_close, cli, difference, embedding, mlp, node, normal, onnx_model, reference, tensor


@pytest.fixture(autouse=True)
def in_temporary_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def cli_json(*arguments):
    return json.loads(cli(*arguments, "--json").stdout)


def saved_outputs(*arguments):
    return {output["name"]: np.load(output["file"]) for output in cli_json("run", *arguments, "-o", "out")["outputs"]}


@pytest.mark.parametrize("order", ["C", "F"])
def test_run_reads_and_writes_npy(mlp_file, order, device):
    x = normal(3, 8)
    np.save("x.npy", np.asarray(x, order=order))
    assert_close(saved_outputs("-i", "x=x.npy", mlp_file, "--device", device), reference(mlp(), {"x": x}))


@pytest.mark.parametrize("dtype", [np.int8, np.uint16, np.int64, np.float16, np.float64, ml_dtypes.bfloat16])
def test_run_keeps_types(dtype):
    onnx.save(difference(dtype), "model.onnx")
    np.save("a.npy", np.array([[5, 7]], dtype))
    np.save("b.npy", np.array([[1, 2]], dtype))
    arguments = ("model.onnx", "-i", "a=a.npy", "-i", "b=b.npy")
    assert saved_outputs(*arguments)["y"].view(dtype).tolist() == [[4, 5]]
    assert "[1, 2] = [4, 5]" in cli("run", *arguments).stdout


def test_output_names_stay_inside_the_folder(tmp_path):
    nodes = [node("Mul", ["x", "x"], "../y"), node("Relu", ["x"], ".._y")]
    onnx.save(onnx_model(nodes, [tensor("x", [])], [tensor("../y", []), tensor(".._y", [])]), "model.onnx")
    np.save("x.npy", np.float32(2))
    assert saved_outputs("model.onnx", "-i", "x=x.npy") == {"../y": 4, ".._y": 2}
    assert len(list((tmp_path / "out").iterdir())) == 2


def test_random_inputs_follow_the_seed_and_dims(mlp_file):
    first, again, other = (cli_json("run", mlp_file, "--dim", "batch=3", "--seed", seed) for seed in (1, 1, 2))
    assert first == again != other
    assert [output["shape"] for output in first["outputs"]] == [[3, 4], [3, 16]]
    assert "batch is 1" in cli("run", mlp_file).stderr


def test_random_inputs_take_sizes_from_files():
    onnx.save(difference(), "model.onnx")
    np.save("a.npy", normal(2, 5))
    assert cli_json("run", "model.onnx", "-i", "a=a.npy")["outputs"][0]["shape"] == [2, 5]
    assert "rows" in cli("run", "model.onnx", "-i", "a=a.npy", "--dim", "rows=3", status=1).stderr


def test_random_integers_are_valid_indices():
    onnx.save(embedding(), "model.onnx")
    assert "vectors: f32[500, 4]" in cli("run", "model.onnx", "--dim", "length=500").stdout


def test_bench(mlp_file, device):
    arguments = ("bench", mlp_file, "--dim", "batch=2", "--runs", 5, "--profile", "--device", device)
    result = cli_json(*arguments)
    assert (result["runs"], result["inputs"]) == (5, {"x": [2, 8]})
    assert list(result["latency_ms"].values()) == sorted(result["latency_ms"].values())
    assert len(result["profile"]) == result["kernels"]
    assert "/product/MatMul" in result["profile"][0]["nodes"]
    assert all(word in cli(*arguments).stdout for word in ("p50", "over 5 runs", "GFLOP/s"))
    assert "profile" not in cli_json("bench", mlp_file, "--seconds", 0)


def test_the_profile_groups_equal_kernels_and_stays_within_its_limits():
    nodes = [node("MatMul", [f"x{i}", "w"], f"x{i + 1}") for i in range(5)] + [node("Softmax", ["x5"], "y")]
    onnx.save(onnx_model(nodes, [tensor("x0", [24, 64])], [tensor("y", [24, 64])], {"w": normal(64, 64)}), "model.onnx")
    arguments = ("bench", "model.onnx", "--runs", 1)
    result = cli_json(*arguments, "--profile")
    groups = result["groups"]
    assert sum(group["launches"] for group in groups) == len(result["profile"]) > len(groups)
    assert [group["seconds"] for group in groups] == sorted((group["seconds"] for group in groups), reverse=True)
    assert ([1, 24, 64], [64]) in [(group["shape"], group["depth"]) for group in groups]
    assert all(0 < row["share_of_limit"] <= 1 for row in groups + result["profile"])
    assert result["peak_resident_bytes"] < cli_json(*arguments)["peak_resident_bytes"] + 100e6


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
def test_run_reads_npz(save):
    onnx.save(difference(), "model.onnx")
    a, b = normal(300, 70), np.zeros((300, 70), np.float32, order="F") + np.arange(70, dtype=np.float32)
    save("both.npz", b=b, a=a)
    save("one.npz", a)
    assert_close(saved_outputs("model.onnx", "-i", "both.npz"), {"y": a - b})
    assert_close(saved_outputs("model.onnx", "-i", "a=both.npz", "-i", "b=one.npz"), {"y": a - a})
    assert "no input 'arr_0'" in cli("run", "model.onnx", "-i", "one.npz", status=1).stderr
    whole = Path("both.npz").read_bytes()
    for damaged in (whole[:5000], whole[:5000] + b"\0\1\2" + whole[5003:], whole[:-6] + b"\xff\xff\xff\xff\0\0"):
        Path("both.npz").write_bytes(damaged)
        assert "damaged" in cli("run", "model.onnx", "-i", "both.npz", status=1).stderr


@pytest.mark.parametrize("command", ["run", "bench", "compile", "verify", "inspect"])
def test_help_leads_with_an_example_and_the_main_flags(command):
    usage = cli(command, "--help").stdout
    assert f"ferrule {command} model.onnx" in "".join(usage.splitlines()[:4])
    assert usage.index("--threads") < usage.index("--effort")


def test_bench_writes_a_trace(mlp_file, tmp_path, device):
    result = cli_json("bench", mlp_file, "--runs", 1, "--trace", tmp_path / "trace.json", "--device", device)
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    assert len(events) == result["kernels"]
    assert events[1]["ts"] == events[0]["dur"] > 0
    assert events[0]["args"]["peak_flops_per_second"] > events[0]["args"]["peak_bytes_per_second"] / 100 > 0
    assert "cannot write" in cli("bench", mlp_file, "--runs", 1, "--trace", tmp_path, status=1).stderr


def test_inspect(mlp_file):
    texts = {level: cli("inspect", mlp_file, "--level", level).stdout for level in ("hir", "mir", "lir", "code")}
    assert len(set(texts.values())) == 4
    assert cli_json("inspect", mlp_file).items() >= {"level": "hir", "text": texts["hir"]}.items()


def test_inspected_text_runs(mlp_file, tmp_path):
    (tmp_path / "model.txt").write_text(cli("inspect", mlp_file).stdout)
    assert_close(saved_outputs("model.txt"), saved_outputs(mlp_file))


def test_options_are_listed_and_are_flags():
    rows = cli_json("options")
    assert {row["name"]: row["value"] for row in rows} == ferrule.CompileOptions().to_dict()
    listing, usage = cli("options").stdout, cli("run", "--help").stdout
    for row in rows:
        assert row["variable"] in listing
        assert "--" + row["name"].replace("_", "-") in usage


def test_flags_win_over_the_file_which_wins_over_the_environment(tmp_path, monkeypatch):
    for variable in ("FERRULE_THREADS", "FERRULE_OPT_LEVEL", "FERRULE_VERBOSE"):
        monkeypatch.setenv(variable, "1")
    monkeypatch.setenv("FERRULE_PRECISION", "f16")
    (tmp_path / "options.json").write_text('{"threads": 2, "opt_level": 0}')
    flags = ("--threads", 3, "--options", "options.json", "--verbose=false", "--cache-dir", "")
    values = {row["name"]: row["value"] for row in cli_json("options", *flags)}
    assert (
        values.items() >= {"precision": "f16", "opt_level": 0, "threads": 3, "verbose": False, "cache_dir": ""}.items()
    )


def test_a_switch_takes_no_value(mlp_file):
    assert "nodes" in cli("run", "--verbose", mlp_file).stderr


def test_cache(mlp_file, cache_dir):
    cli("run", mlp_file)
    assert cli_json("cache", "stats")["entries"] > 0
    cli("cache", "clear")
    assert cli_json("cache", "stats") == {"cache_dir": str(cache_dir), "entries": 0}


def test_the_package_starts_the_program():
    started = subprocess.run([sys.executable, "-m", "ferrule", "--version"], capture_output=True, text=True, check=True)
    assert started.stdout == cli("--version").stdout == f"ferrule {ferrule.__version__}\n"
    assert f'version = "{ferrule.__version__}"' in (Path(__file__).parents[2] / "pyproject.toml").read_text()


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("", "Usage"),
        ("walk", "walk"),
        ("run", "MODEL"),
        ("cache", "subcommand"),
        ("run mlp.onnx --fast", "--fast"),
        ("run mlp.onnx --threads many", "threads"),
        ("run mlp.onnx --options absent.json", "absent.json"),
        ("run mlp.onnx --options mlp.onnx", "JSON"),
        ("run mlp.onnx -i x", "NAME=FILE"),
        ("run mlp.onnx --dim batch", "SYMBOL=SIZE"),
        ("run mlp.onnx --dim batch=-1", "SYMBOL=SIZE"),
        ("run mlp.onnx --dim bach=2", "They have: batch"),
        ("run mlp.onnx --dim batch=2 --dim-binding batch=3", "already 3"),
        ("bench mlp.onnx --runs 0", "--runs"),
        ("inspect mlp.onnx --level ast", "ast"),
    ],
)
@pytest.mark.usefixtures("mlp_file")
def test_wrong_call(arguments, cause):
    result = cli(*arguments.split(), status=2)
    assert cause in result.stderr
    assert result.stdout == ""


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("absent.onnx", "absent.onnx"),
        ("mlp.onnx --device cuda:99", "error: "),
        ("mlp.onnx -i z=x.npy", "no input 'z'"),
        ("mlp.onnx -i x=absent.npy", "No such file"),
        ("mlp.onnx -i x=mlp.onnx", "not a .npy file"),
        ("mlp.onnx -i x=short.npy", "truncated"),
        ("mlp.onnx -i x=text.npy", "<U1"),
        ("mlp.onnx -i x=swapped.npy", "big-endian"),
        ("mlp.onnx -i x=wide.npy", "f64"),
        ("mlp.onnx -i x=x.npy -o x.npy", "x.npy"),
    ],
)
@pytest.mark.usefixtures("mlp_file")
def test_failed_job(arguments, cause, tmp_path):
    x = normal(2, 8)
    for name, array in {"x": x, "text": np.array(["a"]), "swapped": x.astype(">f4"), "wide": x.astype(float)}.items():
        np.save(name, array)
    (tmp_path / "short.npy").write_bytes((tmp_path / "x.npy").read_bytes()[:-1])
    assert cause in cli("run", *arguments.split(), status=1).stderr
