"""Tokens a second under full load: straight through the scheduler, and then streamed over HTTP from the same model.

Other flags are those of `ferrule-llm serve`, such as --device cuda --sequences 256. The model needs no tokenizer.
"""

from __future__ import annotations

import argparse
import dataclasses
import json
import multiprocessing
import os
import signal
import time
from concurrent.futures import ProcessPoolExecutor
from typing import TYPE_CHECKING

from serving_client import Load, through_http

# The client's process imports this file again, and needs none of Ferrule.
if TYPE_CHECKING:
    from ferrule.llm import LanguageModel


def through_scheduler(load: Load, model: LanguageModel) -> dict[str, float]:
    from ferrule import _native

    sampling = _native.Sampling()
    sampling.max_tokens, sampling.temperature, sampling.stop_tokens = load.output_tokens, load.temperature, []
    prompts, times = load.prompts(), []
    running: dict[int, tuple[_native.Generation, float]] = {}
    firsts: dict[int, float] = {}

    def send_next() -> None:
        if prompt := next(prompts, None):
            generation = model._native.generate([prompt], sampling)
            running[generation.number()] = generation, time.perf_counter()

    start = time.perf_counter()
    for _ in range(load.concurrency):
        send_next()
    while running:
        for number in running.keys() & model._native.wait_for_news(1):
            generation, sent = running[number]
            if generation.take() and number not in firsts:
                firsts[number] = time.perf_counter()
            if generation.is_over():
                times.append((sent, firsts.pop(number), time.perf_counter()))
                del running[number]
                send_next()
    return load.figures(time.perf_counter() - start, times)


def served(load: Load, model: LanguageModel) -> dict[str, float]:
    from ferrule.llm import asgi_app
    from ferrule.llm._server.listener import Listener

    listener, app = Listener("127.0.0.1", 0), asgi_app(model, "model", max_requests=2 * load.concurrency)
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as client:
        figures = client.submit(through_http, load, int(listener.url.rpartition(":")[2]))
        figures.add_done_callback(lambda _: os.kill(os.getpid(), signal.SIGTERM))
        listener.serve(app)
    return figures.result()


def main() -> None:
    from ferrule.llm import _cli

    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("model")
    parser.add_argument("--input-tokens", type=int, default=128)
    parser.add_argument("--output-tokens", type=int, default=128)
    parser.add_argument("--concurrency", type=int, default=256)
    parser.add_argument("--requests", type=int, help="default: four for each user")
    parser.add_argument("--temperature", type=float, default=0)
    parser.add_argument("--no-http", action="store_true", help="measure only the scheduler, which needs no extra")
    arguments, others = parser.parse_known_args()
    model = _cli._load(_cli._parser().parse_args(_cli._with_switches_spelt_out(["serve", arguments.model, *others])))
    if arguments.input_tokens + arguments.output_tokens > model.context:
        parser.error(f"--input-tokens and --output-tokens together exceed the context of {model.context}")
    load = Load(
        arguments.requests or 4 * arguments.concurrency,
        arguments.concurrency,
        arguments.input_tokens,
        arguments.output_tokens,
        model.vocabulary,
        arguments.temperature,
        seed=0,
    )
    model._native.run_in_background()
    through_scheduler(dataclasses.replace(load, requests=load.concurrency, output_tokens=4, seed=1), model)
    direct = through_scheduler(load, model)
    print("scheduler", json.dumps({name: round(value, 2) for name, value in direct.items()}), flush=True)
    if not arguments.no_http:
        model.reset()
        http = served(load, model)
        print("http     ", json.dumps({name: round(value, 2) for name, value in http.items()}))
        print(f"HTTP costs {1 - http['output_tokens_per_second'] / direct['output_tokens_per_second']:.1%}")


if __name__ == "__main__":
    main()
