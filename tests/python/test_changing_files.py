"""Files that are overwritten after they were read, and saves that are killed."""

import itertools
import os
import pickle
import signal
import subprocess
import sys
import threading

import numpy as np
import onnx
import pytest
from numpy.testing import assert_allclose

import ferrule
from networks import graph_of
from support import node, normal, onnx_model, reference, tensor

X = normal(2, 64)


def reduction(seed):
    """Its structure depends on the input `axes`, if that is fed."""
    nodes = [node("MatMul", ["x", "w"], "product"), node("ReduceSum", ["product", "axes"], "y", keepdims=0)]
    inputs = [tensor("x", ["rows", 64]), tensor("axes", [1], np.int64)]
    return onnx_model(nodes, inputs, [tensor("y", ["length"])], {"w": normal(64, 64, seed=seed)})


def product(seed):
    weights = {"w": normal(64, 64, seed=seed), "frozen": normal(64, seed=seed)}
    nodes = [node("MatMul", ["x", "w"], "product"), node("Add", ["product", "frozen"], "y")]
    return onnx_model(nodes, [tensor("x", ["rows", 64])], [tensor("y", ["rows", 64])], weights)


@pytest.fixture(params=itertools.product(["overwritten", "truncated"], ["inline", "external"]), ids="-".join)
def spoilt(request, tmp_path):
    """Saves a model, opens it, and then writes over its files in place."""
    how, where = request.param

    def open_and_spoil(make, open_model):
        for seed in (1, 2):
            (tmp_path / str(seed)).mkdir()
            onnx.save(make(seed), tmp_path / f"{seed}/m.onnx", save_as_external_data=where == "external", location="d")
        opened = open_model(tmp_path / "1/m.onnx")
        for file in (tmp_path / "1").iterdir():
            file.write_bytes(b"" if how == "truncated" else (tmp_path / "2" / file.name).read_bytes())
        return opened

    return open_and_spoil


def test_a_specialised_model_and_its_pickle_keep_their_weights(spoilt):
    model = spoilt(reduction, ferrule.compile)
    feeds = {"x": X, "axes": np.int64([0])}
    for each in (model, pickle.loads(pickle.dumps(model))):
        assert_allclose(each.run(feeds)["y"], reference(reduction(1), feeds)["y"], atol=1e-4)


def test_a_gradient_keeps_its_weights(spoilt):
    graph = spoilt(product, lambda path: ferrule.grad(path, "x", cotangents=True))
    assert_allclose(ferrule.compile(graph)(X, X)["grad_x"], X @ normal(64, 64, seed=1).T, atol=1e-4)


def test_a_trainer_exports_the_model_that_it_read(spoilt, tmp_path):
    spoilt(product, lambda path: ferrule.Trainer(path, "mse", frozen="frozen")).export(tmp_path / "out.onnx")
    exported = reference(onnx.load(tmp_path / "out.onnx"), {"x": X})
    assert_allclose(exported["y"], reference(product(1), {"x": X})["y"], atol=1e-4)


def scaling(factor, width=4):
    return graph_of(lambda x: x * x.graph.constant(np.arange(factor, factor + width, dtype=np.float32)), x=[width])


def factor_in(model):
    return model(np.ones(model.manifest.inputs[0].shape, np.float32))["y"][0]


@pytest.mark.parametrize("width", [4, 2 << 20], ids=["small", "mapped"])
@pytest.mark.parametrize("how", ["overwritten", "truncated"])
def test_constants_that_change_under_a_loaded_model(tmp_path, width, how):
    for factor in (1, 2):
        ferrule.compile(scaling(factor, width)).save(tmp_path / f"{factor}/model.so")
    model = ferrule.load(tmp_path / "1/model.so")
    (tmp_path / "1/constants.bin").write_bytes(
        b"" if how == "truncated" else (tmp_path / "2/constants.bin").read_bytes()
    )
    if width == 4:
        assert factor_in(model) == 1
    else:
        with pytest.raises(ferrule.ArtifactError, match=r"1/constants\.bin was written to"):
            factor_in(model)
    with pytest.raises(ferrule.ArtifactError, match=r"1/constants\.bin was written to"):
        pickle.dumps(model)


def test_a_save_leaves_a_loaded_model_alone(tmp_path):
    ferrule.compile(scaling(1, 2 << 20)).save(tmp_path / "model.so")
    model = ferrule.load(tmp_path / "model.so")
    ferrule.compile(scaling(2, 2 << 20)).save(tmp_path / "model.so")
    assert factor_in(model) == factor_in(pickle.loads(pickle.dumps(model))) == 1


KILLER = """
#define _GNU_SOURCE
#include <dlfcn.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>
int rename(const char* from, const char* to) {
  static int count;
  if (strstr(to, "saved/") && ++count == atoi(getenv("FATAL_RENAME"))) raise(SIGKILL);
  return ((int (*)(const char*, const char*))dlsym(RTLD_NEXT, "rename"))(from, to);
}
"""


@pytest.mark.unsanitized
@pytest.mark.parametrize("name", ["model.so", "model.bc"])
def test_a_save_that_is_killed_before_any_rename(tmp_path, name):
    subprocess.run(
        ["cc", "-shared", "-fPIC", "-xc", "-", "-o", tmp_path / "kill.so"], input=KILLER, text=True, check=True
    )
    path = tmp_path / "saved" / name

    def is_killed(factor, fatal_rename):
        code = "import sys, ferrule; ferrule.compile(sys.argv[1].encode()).save(sys.argv[2])"
        environment = os.environ | {"LD_PRELOAD": str(tmp_path / "kill.so"), "FATAL_RENAME": str(fatal_rename)}
        command = [sys.executable, "-c", code, ferrule._inspect(scaling(factor)), path]
        status = subprocess.run(command, env=environment, check=False).returncode
        assert status in (0, -signal.SIGKILL)
        return status != 0

    ferrule.compile(scaling(1)).save(path)
    current = 1
    # Each save also has to clear up after the one before.
    for factor, fatal_rename in enumerate([2, 3, 1, 3, 4, 9], 2):
        killed = is_killed(factor, fatal_rename)
        assert killed or fatal_rename > 2
        allowed, current = {factor, current} if killed else {factor}, factor_in(ferrule.load(path))
        assert current in allowed
    assert {file.name for file in path.parent.iterdir()} == {name, "constants.bin"}


def test_one_of_the_two_loads_while_others_save(tmp_path):
    path = tmp_path / "model.bc"
    models = [ferrule.compile(scaling(factor)) for factor in (1, 2, 3)]
    models[0].save(path)
    savers = [threading.Thread(target=lambda each=each: [each.save(path) for _ in range(40)]) for each in models]
    for saver in savers:
        saver.start()
    try:
        while any(saver.is_alive() for saver in savers):
            assert factor_in(ferrule.load(path)) in (1, 2, 3)
    finally:
        for saver in savers:
            saver.join()
    assert {file.name for file in tmp_path.iterdir()} == {"cache", "model.bc", "constants.bin"}
