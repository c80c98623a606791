"""What a release stored opens today, and gives the results that it gave then."""

import json

import numpy as np
import pytest

import ferrule
import released_programs
from released_programs import FIXTURES, GPU_PROGRAMS, PROGRAMS
from support import cli, has_gpu, reference

each_version = pytest.mark.parametrize("root", sorted(FIXTURES.glob("artifact-*")), ids=lambda root: root.name)


def assert_results(actual, folder, tolerance=1e-5):
    expected = np.load(folder / "expected.npz")
    assert sorted(actual) == sorted(expected)
    for name, value in actual.items():
        np.testing.assert_allclose(value, expected[name], rtol=tolerance, atol=tolerance, strict=True, err_msg=name)


def test_a_release_has_its_fixtures():
    version = PROGRAMS["straight"].compile().metadata["format_version"]
    newest = max(int(root.name.removeprefix("artifact-")) for root in FIXTURES.glob("artifact-*"))
    is_unreleased = "(unreleased)" in (FIXTURES.parents[1] / "CHANGELOG.md").read_text()
    assert newest == version or (is_unreleased and newest == version - 1)


@each_version
def test_the_kept_results_are_those_of_onnx_runtime(root):
    expected = np.load(root / "control-flow" / "expected.npz")
    for number in (0, 2):  # Without an iteration, ONNX leaves open the shape of what a loop collects.
        feeds = released_programs.control_flow_feeds()[number]
        for name, value in reference(released_programs.control_flow(), feeds).items():
            np.testing.assert_allclose(expected[f"{number} {name}"], value, rtol=1e-5, atol=1e-5)


@each_version
@pytest.mark.parametrize("suffix", ["bc", "so"])
@pytest.mark.parametrize("name", PROGRAMS)
def test_an_artifact_gives_its_old_results(root, name, suffix):
    assert_results(PROGRAMS[name].results(ferrule.load(root / name / f"model.{suffix}")), root / name)


@pytest.mark.parametrize("name", PROGRAMS)
def test_a_fresh_compile_gives_them_too(name, device):
    program = PROGRAMS[name]
    assert_results(program.results(program.compile(device=device)), FIXTURES / "artifact-1" / name, 1e-4)


@each_version
@pytest.mark.parametrize("name", GPU_PROGRAMS)
def test_a_cuda_artifact_gives_its_old_results(root, name):
    path = root / f"cuda-{name}" / "model.bc"
    assert json.loads(cli("inspect", path).stdout)["device"] == "cuda"
    if not has_gpu():
        pytest.skip("no CUDA device")
    tolerance = 1e-2 if GPU_PROGRAMS[name] == "f16" else 1e-4
    program = PROGRAMS[name]
    assert_results(program.results(program.with_first_param(ferrule.load(path))), root / name, tolerance)


@each_version
def test_a_language_model_gives_its_old_tokens(root):
    llm = ferrule.llm.load(root / "language-model" / "model.so")
    assert_results(released_programs.language_model_results(llm), root / "language-model")


@each_version
@pytest.mark.usefixtures("plugin")
def test_a_context_model_gives_its_old_results(root):
    session = released_programs.provider_session(root / "context" / "model.onnx")
    assert_results(released_programs.context_results(session), root / "context")


@pytest.mark.parametrize("suffix", ["bc", "so"])
def test_a_lookup_with_a_param_and_a_state(suffix):
    folder = FIXTURES / "artifact-1" / "lookup"
    actual = ferrule.load(folder / f"model.{suffix}")(np.array([1, 7, 1]))["y"]
    np.testing.assert_allclose(actual, np.load(folder / "expected.npy"), rtol=1e-5)
