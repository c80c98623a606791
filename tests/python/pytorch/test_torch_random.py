"""A few of the fuzzer's programs. `fuzz.py` runs any number."""

import pytest

from torch_support import fresh_dynamo, torch  # noqa: F401

# isort: split
from torch_oracle import ACCEPTED, check


def test_random_programs(device):
    results = {seed: check(seed, device) for seed in range(20)}
    assert {seed: result for seed, result in results.items() if result[0] not in ACCEPTED} == {}
    assert [status for status, _ in results.values()].count("passed") >= 14


@pytest.mark.parametrize("fault", [lambda x: x * 1.001, lambda x: x * torch.nan], ids=["inexact", "nan"])
def test_the_fuzzer_sees_a_fault(fault, monkeypatch):
    from ferrule._torch.layout import Layout

    right = Layout.tensor_of
    monkeypatch.setattr(Layout, "tensor_of", lambda *arguments: fault(right(*arguments)))
    assert check(2)[0] == "wrong"
