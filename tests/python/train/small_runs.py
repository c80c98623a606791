"""A small model with every kind of layer state, and data for it. As a script, it trains in a process of its own."""

import argparse
import json
import os
import signal
import time
from pathlib import Path

import numpy as np

import ferrule
from ferrule import nn, ops, optim


def classifier(width=16, dropout=0.0, normalises=False, activation=ops.relu):
    graph = ferrule.Graph()
    x = nn.linear(graph.input("x", ["batch", 6]), "hidden", width)
    x = ops.dropout(activation(nn.batch_norm(x, "norm") if normalises else x), dropout)
    graph.output("logits", nn.linear(x, "head", 3))
    return graph


def samples(count, seed=0):
    x = np.random.default_rng(seed).standard_normal((count, 6), np.float32)
    return x, x[:, :3].argmax(-1)


def batches(count=50, size=8, seed=0):
    x, y = samples(count, seed)
    return [(x[start : start + size], y[start : start + size]) for start in range(0, count, size)]


class Shuffled:
    """Draws from NumPy's global generator, as careless loaders do."""

    def __init__(self, on_batch=lambda: None):
        self.on_batch = on_batch

    def __iter__(self):
        x, y = samples(70)
        for rows in np.array_split(np.random.permutation(70), 7):
            self.on_batch()
            yield x[rows] + np.float32(np.random.normal(0, 0.01)), y[rows]


def stateful_trainer(**options):
    optimizer = optim.AdamW(optim.cosine_schedule(1e-2, 100, warmup=5))
    return ferrule.Trainer(
        classifier(dropout=0.2, normalises=True), optimizer=optimizer, accumulate=2, clip_norm=1, **options
    )


def fit_shuffled(folder, epochs, on_batch=lambda: None):
    np.random.seed(0)
    trainer = stateful_trainer()
    history = trainer.fit(Shuffled(on_batch), batches(), epochs, checkpoints=folder, save_every=1, validate_every=3)
    return trainer, history


def parallel_trainer(job=None, device="cpu"):
    return ferrule.Trainer(
        classifier(),
        optimizer=optim.SGD(0.1, 0.9),
        accumulate=2,
        clip_norm=1,
        job=job,
        compile_options={"threads": 1, "device": device},
    )


def run_rank(folder, fault, device):
    job = ferrule.Job.join(timeout_seconds=2 if fault == "stall" else 60)

    def share(data):
        for number, (x, y) in enumerate(data):
            if job.rank == 1 and number == 3 and fault:
                {
                    "kill": lambda: os.kill(os.getpid(), signal.SIGKILL),
                    "raise": lambda: 1 / 0,
                    "stall": lambda: time.sleep(60),
                }[fault]()
            rows = slice(3 * job.rank, None if job.rank == job.size - 1 else 3)
            yield x[rows], y[rows]

    trainer = parallel_trainer(job, device)
    history = trainer.fit(lambda _: share(batches(48)), lambda _: share(batches(48, seed=1)), 2, checkpoints=folder)
    np.savez(folder / f"rank{job.rank}.npz", **trainer.params())
    (folder / f"rank{job.rank}.json").write_text(json.dumps(history))
    normalised = stateful_trainer(job=job, compile_options={"device": device})
    normalised.fit(share(batches(48)))
    np.savez(folder / f"normalised{job.rank}.npz", **normalised.params())


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("folder", type=Path)
    parser.add_argument("--epochs", type=int)
    parser.add_argument("--fault", default="")
    parser.add_argument("--device", default="cpu")
    arguments = parser.parse_args()
    if arguments.epochs:
        fit_shuffled(arguments.folder, arguments.epochs, lambda: print(flush=True))
    else:
        run_rank(arguments.folder, arguments.fault, arguments.device)
