"""Fine-tunes all-MiniLM-L6-v2 from its ONNX file to tell praise from complaint, and runs the export in ONNX Runtime.

The model embeds by topic, so at first "the soup was great" lies closer to "the soup was awful" than to other praise.
"""

import argparse
import itertools
import sys
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime
from huggingface_hub import hf_hub_download

import ferrule
from embed_sentences import REPOSITORY, pool, tokenize
from ferrule import ops, optim

TEMPERATURE = 0.1
TRAINING = (
    ["soup", "hotel", "film", "laptop", "concert", "flight"],
    ["great", "superb", "lovely"],
    ["awful", "poor", "dreadful"],
)
UNSEEN = ["novel", "bicycle", "lecture", "garden"], ["excellent", "wonderful"], ["terrible", "disappointing"]


def reviews(topics: list[str], praise: list[str], complaints: list[str]) -> tuple[dict[str, Any], Any]:
    pairs = list(itertools.product(topics, praise + complaints))
    return tokenize([f"The {topic} was {word}." for topic, word in pairs]), np.array(
        [word in praise for _, word in pairs]
    )


def contrastive(tokens: ferrule.Value, labels: ferrule.Value) -> ferrule.Value:
    """Each sentence should be closest to those with its label."""
    total = ops.sum(tokens * ops.cast(tokens.graph.find("attention_mask"), "f32")[..., None], 1)
    unit = total / ops.sqrt(ops.sum(total * total, -1, keepdims=True))
    chances = ops.log_softmax(unit @ ops.transpose(unit, [1, 0]) / TEMPERATURE)
    agrees = ops.cast(labels[:, None] == labels[None], "f32")
    return -ops.sum(chances * agrees, -1) / ops.sum(agrees, -1)


def separation(path: str | Path) -> float:
    """On unseen words, the mean similarity of sentences that agree, less that of sentences that do not."""
    feeds, labels = reviews(*UNSEEN)
    embeddings = pool(onnxruntime.InferenceSession(path).run(None, feeds)[0], feeds["attention_mask"])
    similarity, agrees = embeddings @ embeddings.T, labels[:, None] == labels
    return float(similarity[agrees & ~np.eye(len(labels), dtype=bool)].mean() - similarity[~agrees].mean())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("output", nargs="?", default="tuned.onnx")
    output = parser.parse_args().output
    path = hf_hub_download(REPOSITORY, "onnx/model.onnx")
    trainer = ferrule.Trainer(path, contrastive, optim.AdamW(5e-5), frozen="embeddings.*", clip_norm=1)
    trainer.fit([reviews(*TRAINING)] * 15)
    trainer.export(output)
    before, after = separation(path), separation(output)
    print(f"Separation of praise and complaint in ONNX Runtime: {before:.2f} before, and {after:.2f} after.")
    if after < before + 0.3:
        sys.exit("error: the model has not learnt")


if __name__ == "__main__":
    main()
