"""Random ops have the right distributions, and their numbers are Philox's."""

import math

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import ferrule
from small_models import floats, parse, run, single

COUNT = 40_000
# About four standard deviations of a share of the samples.
SLACK = 0.01


def test_first_number_is_the_published_one_for_a_zero_key_and_counter(device):
    assert run("RandomUniform", shape=[1], seed=0.0, device=device) == (0x6627E8D5 >> 8) / 2**24
    y = run("RandomUniform", shape=[1], seed=0.0, dtype=11, device=device)
    assert y == ((0x6627E8D5 << 21) + (0xE169C58D >> 11)) / 2**53


def assert_distribution(samples, cumulative):
    shares = np.linspace(0.05, 0.95, 19)
    assert_allclose([cumulative(x) for x in np.quantile(samples.astype(float), shares)], shares, atol=SLACK)
    assert abs(np.corrcoef(samples[1:], samples[:-1])[0, 1]) < 2 * SLACK


@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64])
def test_uniform_and_normal(device, dtype):
    like = np.zeros(COUNT, dtype)
    uniform = run("RandomUniformLike", like, low=-1.0, high=3.0, device=device)
    normal = run("RandomNormalLike", like, mean=2.0, scale=3.0, device=device)
    assert uniform.dtype == normal.dtype == dtype
    assert -1 <= uniform.min() < uniform.max() < 3
    assert_distribution(uniform, lambda x: (x + 1) / 4)
    assert_distribution(normal, lambda x: (1 + math.erf((x - 2) / 3 / math.sqrt(2))) / 2)


def test_bernoulli(device):
    chances = floats([0, 0.1, 0.7, 1])
    y = run("Bernoulli", np.tile(chances, (COUNT, 1)), device=device)
    assert_array_equal(np.unique(y), [0, 1])
    assert_allclose(y.mean(axis=0), chances, atol=SLACK)
    assert_array_equal(y.mean(axis=0)[[0, 3]], [0, 1])


def test_multinomial(device):
    chances = floats([[0.2, 0.5, 0.3]])
    y = run("Multinomial", np.log(chances) + 5, sample_size=COUNT, device=device)
    assert_allclose(np.bincount(y[0]) / COUNT, chances[0], atol=SLACK)


def test_dropout_in_training(device):
    model, feeds = single("Dropout", np.full(COUNT, 3, np.float32), floats(0.25), True, outputs=2)
    y, mask = ferrule.compile(model, device=device).run(feeds).values()
    assert_array_equal(y, 4 * mask)
    assert mask.mean() == pytest.approx(0.75, abs=SLACK)


DRAWS = """
g (int64 trips) => (first, second, looped) {
    first = RandomNormal<shape = [8]>()
    second = RandomNormal<shape = [8]>()
    looped = Loop(trips, "") <body = each (int64 i, bool go) => (go, drawn) { drawn = RandomNormal<shape = [8]>() }>
}"""


def test_nodes_iterations_and_runs_differ_and_a_new_session_repeats_them(device):
    model = ferrule.compile(parse(DRAWS), device=device)

    def two_runs(session):
        return np.concatenate([y.ravel() for _ in range(2) for y in session.run({"trips": np.array(3)}).values()])

    numbers = two_runs(model)
    assert len(np.unique(numbers)) == 2 * 5 * 8
    assert_array_equal(two_runs(model.session()), numbers)
