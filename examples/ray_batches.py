"""Embeds sentences on a Ray cluster. The model is compiled once, and reaches each worker as a pickle."""

import argparse
import sys
from typing import Any

import numpy as np
import ray
from huggingface_hub import hf_hub_download

import ferrule
from embed_sentences import REPOSITORY, SENTENCES, pool, tokenize


class Worker:
    def __init__(self, model: ferrule.Model) -> None:
        self.model = model

    def run(self, feeds: dict[str, Any]) -> Any:
        return self.model.run(feeds)["last_hidden_state"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--address", default="local", help="a cluster's, or by default one on this machine")
    parser.add_argument("--workers", type=int, default=2)
    arguments = parser.parse_args()
    # With both targets, each machine picks the best code that it can run.
    model = ferrule.compile(hf_hub_download(REPOSITORY, "onnx/model.onnx"), threads=1, target="x86-64-v4,x86-64-v3")
    batches = [tokenize(SENTENCES[: 1 + number % len(SENTENCES)]) for number in range(20)]

    local = {"num_cpus": arguments.workers, "include_dashboard": False, "object_store_memory": 1 << 28}
    ray.init(arguments.address, **(local if arguments.address == "local" else {}))
    shared = ray.put(model)
    workers = ray.util.ActorPool([ray.remote(num_cpus=1)(Worker).remote(shared) for _ in range(arguments.workers)])
    results = list(workers.map(lambda worker, feeds: worker.run.remote(feeds), batches))
    embeddings = np.concatenate(
        [pool(tokens, feeds["attention_mask"]) for tokens, feeds in zip(results, batches, strict=True)]
    )
    print(f"Embedded {len(embeddings)} sentences on {arguments.workers} workers.")
    if not np.allclose(results[-1], Worker(model).run(batches[-1]), atol=1e-4):
        sys.exit("error: a worker's result differs from this machine's")


if __name__ == "__main__":
    main()
