"""Gradients at zeros, ties and kinks are PyTorch's, through both of its exporters and through the builder."""

import io

import numpy as np
import pytest
from numpy.testing import assert_allclose

import ferrule
from ferrule import ops
from networks import graph_of

torch = pytest.importorskip("torch")
functional = torch.nn.functional

X = np.float32([[0, 0, 0, 0], [2, 2, 2, 2], [-100, 100, 0, 100], [1, -1, 1, 3], [3, -3, 6, -3], [0.5, 3, 3, -1]])
FUNCTIONS = {
    "norm": lambda x: x.norm(dim=1),
    "third norm": lambda x: x.norm(3, dim=1),
    "normalize": lambda x: functional.normalize(x, eps=1e-3),
    "std": lambda x: x.std(1),
    "logsigmoid": functional.logsigmoid,
    "cross entropy of logits": lambda x: functional.binary_cross_entropy_with_logits(
        x, torch.full_like(x, 0.25), reduction="none"
    ),
    "softplus": functional.softplus,
    "max pool": lambda x: functional.max_pool2d(x[None, None], 2),
    "overlapping max pool": lambda x: functional.max_pool2d(x[None, None], 3, 1, 1),
    "adaptive max pool": lambda x: functional.adaptive_max_pool2d(x[None, None], 1),
    "max along an axis": lambda x: x.max(1).values,
    "min along an axis": lambda x: x.min(0).values,
    "max of all": lambda x: x.max(),
    "amax of both axes": lambda x: x.amax((0, 1)),
    "maximum with a number": lambda x: torch.maximum(x, torch.tensor(0.0)),
    "relu": functional.relu,
    "relu6": functional.relu6,
    "leaky relu": lambda x: functional.leaky_relu(x, 0.2),
    "prelu": lambda x: functional.prelu(x, torch.tensor([0.25])),
    "elu": lambda x: functional.elu(x, 0.5),
    "selu": functional.selu,
    "hardsigmoid": functional.hardsigmoid,
    "abs": torch.abs,
}


def assert_same_gradient(source, function, device):
    x = torch.tensor(X, requires_grad=True)
    y = function(x)
    cotangent = np.arange(1, y.numel() + 1, dtype=np.float32).reshape(y.shape)
    gradient = ferrule.compile(ferrule.grad(source, "x", cotangents=True), device=device)(X, cotangent)["grad_x"]
    assert_allclose(gradient, torch.autograd.grad(y, x, torch.tensor(cotangent))[0], rtol=1e-5, atol=1e-5)


def module_of(function):
    return type("Module", (torch.nn.Module,), {"forward": lambda _, x: function(x)})().eval()


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", FUNCTIONS)
def test_through_the_older_exporter(device, name):
    file = io.BytesIO()
    torch.onnx.export(module_of(FUNCTIONS[name]), (torch.tensor(X),), file, input_names=["x"], dynamo=False)
    assert_same_gradient(file.getvalue(), FUNCTIONS[name], device)


@pytest.mark.filterwarnings("ignore")
def test_through_the_default_exporter(device):
    """Its notes tell `amax` from `max`. An export takes seconds, so all the functions share one."""
    pytest.importorskip("onnxscript")
    pool = torch.nn.AdaptiveMaxPool2d(1)  # The function, unlike the module, is written as `amax` with no trace.
    functions = FUNCTIONS | {"amax": lambda x: x.amax(0), "adaptive max pool": lambda x: pool(x[None, None])}
    if torch.__version__ < "2.16":  # The exporter of 2.11 fails on it.
        del functions["adaptive max pool"]

    def all_of_them(x):
        return torch.cat([function(x).flatten() for function in functions.values()])

    module = module_of(all_of_them)
    module.pool = pool
    program = torch.onnx.export(module, (torch.tensor(X),), verbose=False)
    assert_same_gradient(program.model_proto, all_of_them, device)


@pytest.mark.parametrize(
    ("name", "function"),
    [
        ("norm", lambda x: ops.sqrt(ops.sum(x * x, 1))),
        ("logsigmoid", lambda x: ops.log(ops.sigmoid(x))),
        ("max pool", lambda x: ops.max_pool(ops.reshape(x, [1, 1, 6, 4]), [2, 2])),
        ("max along an axis", lambda x: ops.max(x, 1)),
        ("max of all", ops.max),
        ("maximum with a number", lambda x: ops.maximum(x, 0)),
        ("relu", ops.relu),
    ],
)
def test_through_the_builder(device, name, function):
    assert_same_gradient(graph_of(function, x=X.shape), FUNCTIONS[name], device)


def test_a_square_keeps_its_second_derivative_at_zero():
    graph = ferrule.jvp(ferrule.grad(graph_of(lambda x: ops.sum(x * x), x=[2])))
    assert ferrule.compile(graph)(np.float32([0, 1]), np.float32([1, 1]))["tangent_grad_x"].tolist() == [2, 2]
