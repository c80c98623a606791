"""Serves a language model from several replicas under Ray Serve, behind one address. It needs `ray[serve]`.

Each replica loads the model and batches its own requests. Ray sends a request to the less busy of two replicas.
"""

import argparse
import json
import os
import signal
import sys
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import ray
from ray import serve

import ferrule

# Ray's default of 5 would keep a replica's batches nearly empty.
REQUESTS_PER_REPLICA = 256


def replica(model: str, device: str, threads: int) -> Any:
    def build() -> Any:
        llm = ferrule.llm.load(model, device=device, threads=threads)
        return ferrule.llm.asgi_app(llm, model, api_key=os.environ.get("FERRULE_API_KEY"))

    return serve.ingress(build)()


def ask(url: str, question: str) -> str:
    body = {"messages": [{"role": "user", "content": question}], "max_tokens": 16, "temperature": 0}
    headers = {"Authorization": f"Bearer {os.environ.get('FERRULE_API_KEY')}"}
    request = urllib.request.Request(f"{url}/chat/completions", json.dumps(body).encode(), headers)
    with urllib.request.urlopen(request) as response:
        return str(json.load(response)["choices"][0]["message"]["content"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--address", default="local", help="a cluster's, or by default one on this machine")
    parser.add_argument("--replicas", type=int, default=2)
    parser.add_argument("--device", default="cpu", choices=["cpu", "cuda"])
    parser.add_argument("--threads", type=int, default=1, help="of each replica")
    parser.add_argument("--port", type=int, default=8000)
    parser.add_argument("--stay", action="store_true", help="go on serving after the test questions")
    arguments = parser.parse_args()

    cores = arguments.replicas * arguments.threads
    local = {"num_cpus": cores, "include_dashboard": False, "object_store_memory": 1 << 28}
    ray.init(arguments.address, **(local if arguments.address == "local" else {}))
    serve.start(http_options={"host": "127.0.0.1", "port": arguments.port})
    deployment = serve.deployment(
        replica(arguments.model, arguments.device, arguments.threads),
        name="ferrule",
        num_replicas=arguments.replicas,
        max_ongoing_requests=REQUESTS_PER_REPLICA,
        ray_actor_options={"num_cpus": arguments.threads, "num_gpus": int(arguments.device == "cuda")},
    )
    serve.run(deployment.bind())

    url, questions = f"http://127.0.0.1:{arguments.port}/v1", ["What is the capital of France?"] * 8
    with ThreadPoolExecutor(len(questions)) as users:
        answers = list(users.map(lambda question: ask(url, question), questions))
    print(f"{arguments.replicas} replicas at {url} answered {len(answers)} questions: {answers[0]}")
    if not all("Paris" in answer for answer in answers):
        sys.exit("error: an answer is wrong")
    if arguments.stay:
        signal.pause()
    serve.shutdown()


if __name__ == "__main__":
    main()
