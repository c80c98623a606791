"""Seeded samples of PyTorch's own database of ops, and of the architectures. Each script runs all of its own."""

import random

import pytest

from torch_support import fresh_dynamo  # noqa: F401

for package in ("expecttest", "transformers", "timm", "diffusers"):
    pytest.importorskip(package)

import architectures  # noqa: E402
import opinfo  # noqa: E402

OPS_OF_EACH_VARIANT = 25


@pytest.mark.parametrize("variant", opinfo.VARIANTS)
def test_no_op_is_wrong_and_most_compile(variant):
    ops = random.Random(variant).sample(opinfo.op_db, OPS_OF_EACH_VARIANT)
    outcomes = {op.full_name: opinfo.check(op, variant, 1) for op in ops}
    assert {name: detail for name, (status, detail) in outcomes.items() if status in ("wrong", "failed")} == {}
    statuses = [status for status, _ in outcomes.values()]
    assert statuses.count("passed") > 3 * statuses.count("refused")


@pytest.mark.parametrize(
    ("name", "route"),
    [
        ("mixtral", "compile"),
        ("mamba", "export"),
        ("detector", "compile"),
        ("detector", "export"),
        ("recommender", "export"),
        ("recurrent", "export"),
        ("unet", "export"),
        ("resnet", "train"),
        ("llama", "train"),
    ],
)
def test_architectures(name, route):
    architectures.check(name, route)
