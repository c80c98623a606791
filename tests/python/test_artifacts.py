"""Saving and loading, in both formats, through Python, C and the command line."""

import ctypes
import json
import resource
import shutil
import signal
import subprocess
from pathlib import Path

import numpy as np
import pytest

import c_interface as c
import ferrule
from ferrule import ops
from networks import bert_layer
from support import (
    CUDA,
    PROGRAM,
    assert_close,
    cli,
    embedding,
    has_gpu,
    mlp,
    node,
    normal,
    onnx_model,
    reference,
    tensor,
)

ROOT = Path(__file__).parents[2]
X = normal(5, 8)
EXPECTED = reference(mlp(), {"x": X})


@pytest.fixture(params=["bc", "so"])
def path(request, tmp_path):
    return tmp_path / "out" / f"model.{request.param}"


def scaled(factor):
    graph = ferrule.Graph()
    graph.output("y", graph.input("x", ["batch", 8]) @ graph.constant(factor * np.eye(8, dtype=np.float32)))
    return ferrule.compile(graph)


def files_in(folder):
    return {file.name: file.read_bytes() for file in folder.iterdir()}


def example_program(artifact, *compiler):
    program = artifact.with_name("run")
    subprocess.run(
        [*compiler, ROOT / "examples/run_artifact.c", "-I", ROOT / "include", artifact, "-o", program], check=True
    )
    return program


def first_values(*command):
    printed = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    return np.array(printed.splitlines()[0].split(), np.float32)


def test_a_moved_artifact_gives_the_same_bits_for_every_size(path, tmp_path, device):
    model = ferrule.compile(mlp(), device=device)
    model.save(path)
    moved = path.parent.rename(tmp_path / "elsewhere") / path.name
    loaded = ferrule.load(moved)
    assert (loaded.manifest, loaded.report.kernels) == (model.manifest, model.report.kernels)
    for x in (X, X[:1], X[:0]):
        assert_close(loaded(x), model(x), 0)
        if path.suffix == ".so":
            assert_close(dict(zip(EXPECTED, c.Native(moved)(x), strict=True)), model(x), 0)


def test_state_and_params_are_kept(path, device):
    for hoists in (False, True):
        graph = ferrule.Graph()
        total = graph.state("total", [2, 4])
        graph.update(total, updated := total + graph.input("x", [2, 8]) @ graph.param("w", [8, 4]))
        graph.output("y", updated)
        model = ferrule.compile(graph, device=device, cache_param_invariant=hoists)
        model.set_param("w", weights := normal(8, 4))
        model(X[:2])
        model.save(path)
        loaded = ferrule.load(path)
        loaded(X[:2])
        loaded.set_param("w", 2 * weights)
        assert_close(loaded(X[:2]), {"y": 3 * X[:2] @ weights})


def test_host_ops_and_sizes_that_depend_on_data(path, device):
    nodes = [node("Relu", ["x"], "positive"), node("NonZero", ["positive"], "y")]
    ferrule.compile(onnx_model(nodes, [tensor("x", ["n", 8])], [tensor("y", None, np.int64)]), device=device).save(path)
    np.testing.assert_array_equal(ferrule.load(path)(X)["y"], np.nonzero(X > 0))
    if path.suffix == ".so":
        np.testing.assert_array_equal(c.Native(path)(X)[0], np.nonzero(X > 0))


def test_metadata(path):
    ferrule.compile(mlp(), target="x86-64-v3", precision="bf16").save(path)
    metadata = ferrule.load(path).metadata
    assert metadata == json.loads(cli("inspect", path).stdout)
    assert (metadata["format"], metadata["format_version"]) == ({".bc": "LLVM_IR", ".so": "NATIVE"}[path.suffix], 2)
    assert metadata["inputs"] == [{"name": "x", "dtype": "f32", "shape": ["batch", 8]}]
    assert (metadata["targets"][0]["name"], metadata["options"]["precision"]) == ("x86-64-v3", "bf16")
    assert str(path.parent).encode() not in path.read_bytes()
    if path.suffix == ".so":
        assert json.loads(c.Native(path).library.inference_get_metadata_json()) == metadata


def test_the_best_target_that_runs_is_chosen(path):
    # No processor has both AMD's and Intel's own extensions.
    ferrule.compile(mlp(), target=["x86-64-v3", "znver4", "sapphirerapids", "host"]).save(path)
    assert_close(ferrule.load(path)(X), EXPECTED)
    assert ferrule.load(path).report.target != "x86-64-v3"
    ferrule.compile(mlp(), target="bdver4").save(path)
    with pytest.raises(ferrule.DeviceError, match=r"bdver4 \(this processor lacks .*xop"):
        ferrule.load(path)


def test_a_cuda_artifact_is_built_without_a_gpu(path):
    ferrule.compile(mlp(), device="cuda", target="sm_80", precision="f16").save(path)
    assert b".target sm_80" in path.read_bytes()
    if has_gpu():
        assert_close(ferrule.load(path)(X), EXPECTED, 1e-2)
    else:
        with pytest.raises(ferrule.DeviceError, match="NVIDIA GPU"):
            ferrule.load(path)
    with pytest.raises(ferrule.OptionError, match="effort"):
        ferrule.compile(
            onnx_model([node("Relu", ["x"], "y")], [tensor("x", [4])], [tensor("y", [4])]), effort=0, **CUDA
        ).save(path)


def test_a_plain_c_program_needs_only_libc_and_libm(tmp_path):
    ferrule.compile(mlp()).save(artifact := tmp_path / "model.so")
    needed = subprocess.check_output(["readelf", "-d", artifact], text=True)
    assert sorted(line.split()[-1] for line in needed.splitlines() if "NEEDED" in line) == [
        "[libc.so.6]",
        "[libm.so.6]",
    ]
    assert artifact.stat().st_size < 1e6
    expected = reference(mlp(), {"x": np.ones((1, 8), np.float32)})["probabilities"][0]
    np.testing.assert_allclose(first_values(example_program(artifact, "cc"), "f32:1x8"), expected, rtol=1e-5)


@pytest.mark.skipif(not shutil.which("qemu-aarch64"), reason="no qemu-aarch64")
def test_an_aarch64_artifact(tmp_path):
    graph = ferrule.Graph()
    image = graph.input("x", [1, 3, "side", 9]) * graph.constant(normal(3, 1, 9))
    for shape in ((32, 3, 3, 3), (32, 32, 3, 3)):
        image = ops.gelu(ops.conv(image, graph.constant(normal(*shape) / 9), padding=[1, 1]))
    tokens = ops.transpose(ops.reshape(image, [32, -1]), [1, 0])
    codes = ops.cast(ops.cast(ops.minimum(ops.relu(tokens * 9), 255), "u8"), "f32")
    tokens = tokens + codes @ ops.cast(graph.constant(np.eye(32, dtype=np.int8)), "f32") / 4096
    graph.output("y", ops.layer_norm(ops.attention(tokens, tokens, tokens)))
    # The linker runs in this process, and must keep nothing from a link for another architecture.
    scaled(1).save(tmp_path / "host.so")
    ferrule.compile(graph, target="aarch64").save(artifact := tmp_path / "model.so")
    program = example_program(artifact, "clang-19", "--target=aarch64-linux-gnu", "-fuse-ld=lld-19")
    expected = ferrule.compile(graph)(np.ones((1, 3, 7, 9), np.float32))["y"][0, :4]
    actual = first_values("qemu-aarch64", "-L", "/usr/aarch64-linux-gnu", program, "f32:1x3x7x9")
    np.testing.assert_allclose(actual, expected, atol=1e-4)
    refused = subprocess.run(["qemu-aarch64", "-L", "/usr/aarch64-linux-gnu", program, "f32:1"], check=False)
    assert refused.returncode == c.INPUT
    with pytest.raises(ferrule.DeviceError, match="it is for aarch64"):
        ferrule.load(artifact)


def test_constants_in_memory(path):
    files = c.MemoryFiles()
    c.compile_with_fs(mlp().SerializeToString(), path, '{"constants_file": "w.bin"}', files)
    assert (list(files.files), list(files_in(path.parent))) == ([b"w.bin"], [path.name])
    models = [c.Loaded("ferrule_load", bytes(path), files.options)]
    models += [c.Native(path, files.options)] if path.suffix == ".so" else []
    for model in models:
        assert_close(dict(zip(EXPECTED, model(X), strict=True)), EXPECTED)

    before = files_in(path.parent), dict(files.files)
    files.room = 100
    with pytest.raises(c.CallFailedError, match=f"{c.ARTIFACT}.*No space left"):
        c.compile_with_fs(embedding().SerializeToString(), path, '{"constants_file": "w.bin"}', files)
    assert (files_in(path.parent), files.files, files.opened) == (*before, {})


def test_c_errors_have_distinct_codes(tmp_path):
    def compiled(model, options=None):
        return c.Loaded("ferrule_compile", model, ctypes.c_size_t(len(model or b"")), options)

    model = embedding().SerializeToString()
    assert compiled(model)(np.array([3]))[0].shape == (1, 4)
    for code, words, action in [
        (c.ARGUMENT, "NULL", lambda: compiled(None)),
        (c.MODEL, "ONNX", lambda: compiled(b"nonsense")),
        (c.OPTION, "threads", lambda: compiled(model, b'{"thread": 1}')),
        (c.INPUT, "out of range", lambda: compiled(model)(np.array([10]))),
        (c.DEVICE, "lacks", lambda: compiled(model, b'{"target": "bdver4"}')(np.array([1]))),
        (c.ARTIFACT, "absent.bc", lambda: c.Loaded("ferrule_load", bytes(tmp_path / "absent.bc"), None)),
    ]:
        with pytest.raises(c.CallFailedError, match=words) as caught:
            action()
        assert caught.value.args[0] == code


def test_a_native_artifact_reports_its_errors(tmp_path):
    def flip(file, position):
        data = bytearray(file.read_bytes())
        data[position] ^= 1
        file.write_bytes(data)

    def complaint(program, *inputs):
        result = subprocess.run([program, *inputs], capture_output=True, text=True, check=False)
        return result.returncode, result.stderr

    ferrule.compile(mlp()).save(artifact := tmp_path / "model.so")
    program = example_program(artifact, "cc")
    code, message = complaint(program, "f32:5x7")
    assert (code, "[5, 7]" in message) == (c.INPUT, True), message
    flip(tmp_path / "constants.bin", -1)
    code, message = complaint(program, "f32:5x8")
    assert (code, "constants.bin is damaged" in message) == (c.ARTIFACT, True), message
    flip(artifact, artifact.read_bytes().index(b"the allocator gave no memory"))
    code, message = complaint(program, "f32:5x8")
    assert (code, "model.so: it is damaged" in message) == (c.ARTIFACT, True), message


def test_a_second_model_leaves_the_first_whole(path):
    second = path.with_stem("second")
    scaled(2).save(path)
    for factor in (3, 4):
        scaled(factor).save(second)
        assert_close(ferrule.load(second)(X), {"y": factor * X})
    first = ferrule.load(path)
    scaled(5).save(path)
    assert_close(first(X), {"y": 2 * X})
    assert_close(ferrule.load(path)(X), {"y": 5 * X})
    assert len(files_in(path.parent)) == 4


def test_constants_file(path, tmp_path):
    ferrule.compile(mlp(), constants_file="weights/mlp.bin").save(path, constants_dir=tmp_path / "shared")
    assert_close(ferrule.load(path, constants_dir=tmp_path / "shared")(X), EXPECTED)
    with pytest.raises(ferrule.ArtifactError, match=r"mlp\.bin is not the constants file of"):
        ferrule.compile(embedding(), constants_file="weights/mlp.bin").save(
            path.with_stem("other"), constants_dir=tmp_path / "shared"
        )
    with pytest.raises(ferrule.OptionError, match="stays inside"):
        ferrule.CompileOptions(constants_file="../up.bin")


def test_output_mode(tmp_path):
    ferrule.compile(mlp(), artifact_format="NATIVE").save(tmp_path / "native")
    ferrule.compile(mlp()).save(tmp_path / "plain")
    assert [(tmp_path / name).read_bytes()[:4] for name in ("native", "plain")] == [b"\x7fELF", b"BC\xc0\xde"]
    with pytest.raises(ferrule.OptionError, match="does not go with"):
        ferrule.compile(mlp(), output_mode="native").save(tmp_path / "model.bc")


def flipped(content, position):
    return content[:position] + bytes([content[position] ^ 1]) + content[position + 1 :]


@pytest.mark.parametrize("rows", [8, 100_000])
def test_a_flipped_byte_is_refused_by_name(path, rows):
    """The larger constants are mapped, and checked by several threads."""
    graph = ferrule.Graph()
    graph.output("y", ops.gather(graph.constant(normal(rows, 16)), graph.input("ids", ["n"], "i64")) * 2)
    ferrule.compile(graph).save(path)
    for file in (path, path.with_name("constants.bin")):
        whole = file.read_bytes()
        for position in (len(whole) * share // 7 for share in range(1, 7)):
            file.write_bytes(flipped(whole, position))
            with pytest.raises(ferrule.ArtifactError, match=f"{file.name}.* is damaged"):
                ferrule.load(path)
        file.write_bytes(whole)


def test_damaged_files_are_named(path):
    scaled(3).save(path)
    other = (constants := path.with_name("constants.bin")).read_bytes()
    scaled(2).save(path)
    whole, weights = path.read_bytes(), constants.read_bytes()
    plan = whole.rindex(b"FERRULEPLAN\0\2")
    for file, content, words in [
        (constants, weights[:-1], "constants.bin is truncated: it has"),
        (constants, b"", "constants.bin is truncated, or is no"),
        (constants, other, "belongs to another"),
        (path, whole[:-9], "truncated"),
        (path, whole[:4], "truncated"),
        (path, b"", "truncated"),
        (path, whole[: plan + 12] + b"\3" + whole[plan + 13 :], "format version 3"),
        (path, whole[: plan + 12] + b"\1" + whole[plan + 13 :], "damaged"),
        (path, whole[: plan + 99] + b"??" + whole[plan + 101 :], "damaged"),
    ]:
        constants.write_bytes(weights)
        file.write_bytes(content)
        with pytest.raises(ferrule.ArtifactError, match=words):
            ferrule.load(path)
    path.write_bytes(whole)
    constants.unlink()
    with pytest.raises(ferrule.ArtifactError, match=r"constants\.bin is missing"):
        ferrule.load(path)
    with pytest.raises(ferrule.ModelError, match="`load`"):
        ferrule.compile(path)


def test_a_full_disk_leaves_earlier_files_whole(tmp_path, mlp_file):
    cli("compile", mlp_file, "-o", path := tmp_path / "out" / "model.bc", "-O", 1, "--mode", "LLVM_IR")
    before = files_in(path.parent)
    (larger := tmp_path / "larger.txt").write_text(ferrule._inspect(bert_layer(1)))

    def limit_files():
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, 20_000))

    result = subprocess.run(
        [PROGRAM, "compile", larger, "-o", path], capture_output=True, text=True, preexec_fn=limit_files, check=False
    )
    assert (result.returncode, files_in(path.parent)) == (1, before)
    assert "cannot write" in result.stderr
    assert "probabilities" in cli("run", path, "--dim", "batch=2").stdout
