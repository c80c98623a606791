"""Trains a small convolutional network on scikit-learn's digits, to at least 97% on images that it has not seen."""

import sys
from collections.abc import Iterator
from typing import Any

import numpy as np
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

import ferrule
from ferrule import nn, ops, optim

EPOCHS = 15
BATCH = 32
LEAST_ACCURACY = 0.97


def network() -> ferrule.Graph:
    graph = ferrule.Graph("digits")
    x = graph.input("images", ["batch", 1, 8, 8])
    for layer, channels in enumerate((16, 32)):
        x = nn.conv(x, f"conv{layer}", channels, [3, 3], padding=[1, 1], bias=False)
        x = ops.relu(nn.batch_norm(x, f"norm{layer}"))
    x = ops.dropout(ops.reshape(ops.max_pool(x, [2, 2]), ["batch", 32 * 4 * 4]), 0.2)
    graph.output("logits", nn.linear(x, "head", 10))
    return graph


def main() -> None:
    digits = load_digits()
    pixels = np.float32(digits.images[:, None] / 16)
    images, test_images, labels, test_labels = train_test_split(pixels, digits.target, random_state=0)

    def shuffled(epoch: int) -> Iterator[Any]:
        for rows in np.array_split(np.random.default_rng(epoch).permutation(len(images)), len(images) // BATCH):
            yield images[rows], labels[rows]

    rate = optim.cosine_schedule(5e-3, total=EPOCHS * (len(images) // BATCH), warmup=20)
    trainer = ferrule.Trainer(network(), "cross_entropy", optim.AdamW(rate))
    accuracy = trainer.fit(shuffled, [(test_images, test_labels)], EPOCHS)[-1]["validation_accuracy"]
    print(f"Accuracy on {len(test_images)} unseen digits: {accuracy:.1%}")
    if accuracy < LEAST_ACCURACY:
        sys.exit(f"error: that is less than {LEAST_ACCURACY:.0%}")


if __name__ == "__main__":
    main()
