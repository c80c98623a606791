"""Ops that users define with `register_op`."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from onnx import numpy_helper

import ferrule
from ferrule import ops
from small_models import parse, run, single
from support import normal


@pytest.fixture
def register():
    names = []

    def until_the_test_ends(name, definition):
        ferrule.register_op(name)(definition)
        names.append(name)

    yield until_the_test_ends
    for name in names:
        ferrule.unregister_op(name)


def test_unknown_op_says_how_to_define_it():
    with pytest.raises(ferrule.ModelError, match=r"the_node \(local::Snake, opset 1\): unknown op.*register_op"):
        run("local::Snake", normal(2))


def test_definition_fuses_with_its_neighbours_at_every_size(register, device):
    register("local::Snake", lambda graph, x, alpha=1.0: x + ops.sin(alpha * x) * ops.sin(alpha * x) / alpha)
    text = "g (float[n] x) => (y) { a = Neg(x) b = local.Snake<alpha = 2.0>(a) y = Relu(b) }"
    model = ferrule.compile(parse(text), device=device)
    assert len(model.report.kernels) == 1
    for x in (normal(3), normal(50)):
        assert_allclose(model(x)["y"], np.maximum(np.sin(2 * x) ** 2 / 2 - x, 0), atol=1e-6)


def test_sizes_that_depend_on_data_stay_apart(register):
    register("local::Positions", lambda graph, x: ops.flat_nonzero(x > 0))
    text = """g (float[n] x) => (a, b, c, d) {
        a = NonZero(x)  b = local.Positions(x)  negated = Neg(x)  c = local.Positions(negated)
        r = Relu(x)  d = NonZero(r)
    }"""
    results = ferrule.compile(parse(text))(np.array([1, -1, 0, 2, 3, -4], np.float32))
    assert [each.tolist() for each in results.values()] == [[[0, 1, 3, 4, 5]], [0, 3, 4], [1, 5], [[0, 3, 4]]]


def test_attributes_absent_inputs_and_several_outputs(register):
    seen = {}

    def definition(graph, x, absent, y, table, **attributes):
        seen.update(attributes, absent=absent)
        return x + graph.constant(table), x * y

    register("local::Pair", definition)
    attributes = {"count": 3, "rate": 0.5, "mode": "fast", "axes": [1, 2], "rates": [0.25], "modes": ["a", "b"]}
    x, table = normal(4), normal(4, seed=1)
    model, feeds = single("local::Pair", x, None, x, table=numpy_helper.from_array(table), outputs=2, **attributes)
    assert_array_equal(list(ferrule.compile(model).run(feeds).values()), [x + table, x * x])
    assert seen == attributes | {"absent": None}


def test_definition_replaces_a_built_in_op_until_it_is_unregistered():
    x = normal(4)
    ferrule.register_op("Abs")(lambda graph, x: -x)
    replaced = run("Abs", x)
    ferrule.unregister_op("Abs")
    assert_array_equal(replaced, -x)
    assert_array_equal(run("Abs", x), np.abs(x))


@pytest.mark.parametrize(
    ("definition", "reason"),
    [
        (lambda graph, x: x, "unexpected keyword argument 'alpha'"),
        (lambda graph, x, alpha: 3, "must return a Value"),
        (lambda graph, x, alpha: x, "output 1 is not supported"),
        (lambda graph, x, alpha: ops.reshape(x, [3]), "cannot reshape"),
        (lambda graph, x, alpha: graph.input("extra", [2]), "declares an input"),
        (lambda graph, x, alpha: ferrule.Graph().input("other", [2]), "another graph"),
    ],
)
def test_faulty_definition_names_the_node(register, definition, reason):
    register("local::Faulty", definition)
    with pytest.raises(ferrule.ModelError, match=f"the_node .*{reason}"):
        run("local::Faulty", normal(2), alpha=1.0, outputs=2)


def test_exception_in_a_definition_reaches_the_caller(register):
    register("local::Faulty", lambda graph, x: 1 // 0)
    with pytest.raises(ZeroDivisionError):
        run("local::Faulty", normal(2))


def test_bad_names():
    with pytest.raises(ferrule.ModelError, match="domain::Name"):
        ferrule.register_op("local::")(lambda graph: None)
    with pytest.raises(ferrule.ModelError, match="takes the name"):
        ferrule.register_op(lambda graph: None)
    with pytest.raises(ferrule.ModelError, match="no op 'Missing' is registered"):
        ferrule.unregister_op("Missing")
