"""What the tests of the PyTorch front end share. Importing it skips a test file where PyTorch is missing."""

import warnings

import pytest

import ferrule

torch = pytest.importorskip("torch")
F = torch.nn.functional


@pytest.fixture(autouse=True)
def fresh_dynamo():
    torch._dynamo.reset()
    torch.manual_seed(0)
    with warnings.catch_warnings(), torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        for category in (DeprecationWarning, FutureWarning):
            warnings.simplefilter("ignore", category)
        yield


def assert_close(actual, expected, atol=2e-5, rtol=2e-4):
    torch.testing.assert_close(actual, expected, atol=atol, rtol=rtol, equal_nan=True)


def compiled(function, **options):
    return torch.compile(function, backend="ferrule", fullgraph=True, options={"fallback": False} | options)


def assert_as_eager(function, *inputs, **tolerances):
    assert_close(compiled(function)(*inputs), function(*inputs), **tolerances)


class Function(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *inputs):
        return self.function(*inputs)


def exported(function, *examples, **options):
    """A model that takes tensors, and gives its first output as one on the CPU."""
    module = function if isinstance(function, torch.nn.Module) else Function(function)
    model = ferrule.compile(torch.export.export(module, examples), **options)
    return lambda *inputs: torch.from_dlpack(next(iter(model(*inputs).values()))).cpu()
