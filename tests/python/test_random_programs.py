"""Random programs with states, donated inputs and several results, against the interpreter.

Every value has one shape, so any of them can be shared, returned, or written over.
"""

import random

import numpy as np
import pytest

import ferrule
from ferrule import ops
from support import normal

OPTIONS = [
    {},
    {"donated_args": ["a"]},
    {"donated_args": ["a", "b"]},
    {"optimize": False},
    {"transpose_propagate": "down", "reshape_propagate": "down"},
    {"fusion_opts": {"max_steps": 2}},
    {"scan_unroll_max_length": 0},
    {"constant_folding": False},
]


def steps_for(graph, dice, values, extras):
    _, _, width, channels = (int(str(size)) for size in values[0].shape)

    def weights(*shape):
        return graph.constant(normal(*shape, seed=dice.randrange(1000)) / np.float32(shape[0] ** 0.5))

    def maybe_returned(value):
        extras.extend([value] * (dice.random() < 0.3))
        return value

    def on_images(function):
        return lambda x, _: ops.transpose(function(ops.transpose(x, [0, 3, 1, 2])), [0, 2, 3, 1])

    def scan(x, y):
        _, [rows] = ops.scan(lambda old, new: ([old[0] / 2 + new[0]], old), [y[:, 0]], [ops.transpose(x, [1, 0, 2, 3])])
        return ops.transpose(rows, [1, 0, 2, 3])

    return [
        lambda x, y: x + y,
        lambda x, y: x * ops.tanh(y),
        lambda x, y: x @ weights(channels, channels) + y,
        lambda x, y: (maybe_returned(values[0] @ weights(channels, channels)) + weights(channels))[:, ::-1],
        lambda x, y: ops.attention(x, y, dice.choice(values), causal=dice.random() < 0.5),
        lambda x, y: maybe_returned(ops.softmax(maybe_returned(x @ ops.transpose(y, [0, 1, 3, 2]) / 5))) @ y,
        lambda x, y: x + y[..., ::-1],
        lambda x, y: ops.concat([x[:, :, 2:], y[:, :, :2]], 2),
        lambda x, y: ops.softmax(x, dice.randrange(4)),
        lambda x, y: ops.layer_norm(x, epsilon=0.1) + y,
        lambda x, y: ops.cumsum(x, dice.randrange(4)) / 3,
        lambda x, y: x - ops.mean(y, dice.choice([1, 2, 3, [1, 2]]), True),
        lambda x, y: ops.pad(x, 2, 1, -1, 0.5),
        lambda x, y: ops.update_slice(x, y[:, 1:3], graph.constant(np.array(dice.randint(0, 1))), 1),
        lambda x, y: ops.gather(x, graph.constant(np.array(dice.choices(range(width), k=width))), 2),
        lambda x, y: ops.where(values[0] > 0, x, y),
        lambda x, y: ops.reshape(ops.transpose(x, [0, 2, 1, 3]), x.shape) + y,
        on_images(lambda x: ops.max_pool(x, [3, 3], strides=[1, 1], padding=[1, 1])),
        on_images(lambda x: ops.conv(x, weights(channels, channels, 3, 3) / 3, padding=[1, 1])),
        on_images(lambda x: ops.conv(x, weights(channels, 1, 3, 3), padding=[1, 1], groups=channels)),
        scan,
    ]


@pytest.mark.parametrize("seed", range(40))
def test_a_random_program(seed, device):
    dice = random.Random(seed)
    shape = [dice.choice(sizes) for sizes in ([1, 2], [3, 4], [5, 9, 11], [3, 16, 20, 32])]
    graph = ferrule.Graph()
    states = {name: graph.state(name, shape) for name in "st"[: dice.randint(0, 2)]}
    values, extras = [graph.input("a", shape), graph.input("b", shape), *states.values()], []
    steps = steps_for(graph, dice, values, extras)
    for _ in range(dice.randint(1, 6)):
        values.append(dice.choice(steps)(dice.choice(values), dice.choice(values)))
    for number, value in enumerate([values[-1], *dice.sample(values, dice.randint(0, 2)), *extras]):
        graph.output(f"y{number}", value)
    for state in states.values():
        graph.update(state, dice.choice(values) + state if dice.random() < 0.5 else dice.choice(values))

    model = ferrule.compile(graph, device=device, **dice.choice(OPTIONS))
    expected = {name: np.zeros(shape, np.float32) for name in states}
    for run in range(3):
        feeds = {"a": normal(*shape, seed=run), "b": normal(*shape, seed=run + 3)}
        expected = ferrule._interpret(graph, feeds | {name: expected[name] for name in states})
        for name, array in model.run(feeds).items():
            np.testing.assert_allclose(array, expected[name], atol=1e-3 * (1 + np.abs(expected[name]).max()))
