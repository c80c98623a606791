"""The `onnx.backend` interface."""

import unittest
import warnings

import numpy as np
import pytest
from onnx.backend.test import BackendTest

import ferrule
from ferrule import backend
from support import assert_close, has_gpu, mlp, node, normal, reference


def test_prepared_model_takes_a_list_a_mapping_or_one_array(device):
    x = normal(3, 8)
    expected = reference(mlp(), {"x": x})
    prepared = backend.prepare(mlp(), device.upper())
    for outputs in (prepared.run([x]), prepared.run({"x": x}), prepared.run(x), backend.run_model(mlp(), [x])):
        assert_close({name: outputs[name] for name in expected}, expected)
        assert outputs[1] is outputs["hidden"]


def test_run_node(device):
    x = normal(2, 3, 4)
    (y,) = backend.run_node(node("ReduceSum", ["x", "axes"], "y", keepdims=0), [x, np.array([1])], device.upper())
    assert_close({"y": y}, {"y": x.sum(axis=1)})


def test_onnx_runner_drives_it():
    with warnings.catch_warnings(action="ignore"):
        runner = BackendTest(backend).include(r"^test_(reduce_sum_keepdims_random|loop11|top_k|sequence_model1)_cpu$")
    result = unittest.TestResult()
    runner.test_suite.run(result)
    assert result.wasSuccessful(), result.errors + result.failures
    assert result.testsRun - len(result.skipped) == 4


def test_supports_device():
    assert backend.supports_device("CPU")
    assert backend.supports_device("CUDA") == has_gpu()
    assert not backend.supports_device("TPU")


def test_keywords_are_compile_options():
    assert backend.prepare(mlp(), dim_binding={"batch": 2}).model.manifest.inputs[0].shape == (2, 8)
    with pytest.raises(ferrule.OptionError, match="threads"):
        backend.prepare(mlp()).run([normal(2, 8)], threads=1)
