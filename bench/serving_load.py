"""Loads `ferrule-llm serve` with good requests, bad ones and clients that leave, and checks that it stays sound.

Every good request must be answered, every bad one refused, memory must stay flat, and all pages must come back.
"""

from __future__ import annotations

import argparse
import asyncio
import collections
import json
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np
from safetensors.numpy import save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from serving_client import Connection, events_in

CONTEXT = 512
# From the end of the first fifth, by which the cache and the allocators' pools have been touched.
MOST_GROWTH_MB = 20
CHAT, COMPLETIONS = "/v1/chat/completions", "/v1/completions"
SCHEMA = {
    "type": "object",
    "properties": {"ok": {"type": "boolean"}},
    "required": ["ok"],
    "additionalProperties": False,
}
MALFORMED = [b"", b"{", b"[1]", b"\xff\xfe\xfd", b"[" * 5000, b'{"messages": 3}', b'{"messages": [{"role": "user"}]}']
WEIGHTS = {"chat": 30, "completion": 25, "schema": 10, "leaves": 15, "malformed": 10, "too long": 7, "too large": 3}
TEMPLATE = "{% for each in messages %}{{ each.role }}: {{ each.content }}<end>{% endfor %}assistant: "


def save_tiny_model(folder: Path) -> Path:
    """A random Llama whose tokens are bytes."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({letter: number for number, letter in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    tokenizer.add_special_tokens(["<end>"])
    tokenizer.save(str(folder / "tokenizer.json"))
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "chat_template": TEMPLATE}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    width, vocabulary = 64, len(alphabet) + 1
    config = {"model_type": "llama", "architectures": ["LlamaForCausalLM"], "eos_token_id": vocabulary - 1}
    config |= {"vocab_size": vocabulary, "hidden_size": width, "intermediate_size": width, "num_hidden_layers": 1}
    config |= {"num_attention_heads": 2, "max_position_embeddings": CONTEXT}
    (folder / "config.json").write_text(json.dumps(config))
    projections = [*(f"self_attn.{each}" for each in "qkvo"), "mlp.gate", "mlp.up", "mlp.down"]
    rows = {f"model.layers.0.{each}_proj": width for each in projections}
    rows |= {"model.embed_tokens": vocabulary, "lm_head": vocabulary}
    draw = np.random.default_rng(0).standard_normal
    weights = {name: draw((count, width), np.float32) / width**0.5 for name, count in rows.items()}
    norms = "model.norm", "model.layers.0.input_layernorm", "model.layers.0.post_attention_layernorm"
    weights |= {name: np.ones(width, np.float32) for name in norms}
    save_file({f"{name}.weight": array for name, array in weights.items()}, folder / "model.safetensors")
    return folder


def check(is_true: object, complaint: str) -> None:
    if not is_true:
        raise RuntimeError(complaint)


def good_request(kind: str, draw: random.Random) -> tuple[str, dict[str, Any]]:
    text = f"User {draw.randrange(50)} has this to say: " + "".join(draw.choices("abc de", k=draw.randrange(200)))
    settings = {"max_tokens": draw.randint(1, 48), "stream": draw.random() < 0.5, "n": draw.choice([1, 1, 1, 2])}
    if kind == "completion":
        return COMPLETIONS, settings | {"prompt": text, "stop": ["a", "bc"], "logprobs": draw.choice([None, 2])}
    chat: dict[str, Any] = settings | {"messages": [{"role": "user", "content": text}]}
    if kind == "schema":
        chat["response_format"] = {"type": "json_schema", "json_schema": {"schema": SCHEMA}}
    return CHAT, chat


async def ask_and_check(connection: Connection, kind: str, draw: random.Random) -> None:
    path, request = good_request(kind, draw)
    status, body = await connection.ask(path, json.dumps(request).encode())
    check(status == 200, f"a good request got {status}: {body[:200]!r}")
    parts = [
        choice for each in (events_in(body) if request["stream"] else [json.loads(body)]) for choice in each["choices"]
    ]
    for index in range(request["n"]):
        own = [part for part in parts if part["index"] == index]
        check(own and own[-1]["finish_reason"] in ("stop", "length"), "a choice did not finish")
        if kind == "schema" and own[-1]["finish_reason"] == "stop":
            text = "".join(part.get("delta", part.get("message")).get("content", "") for part in own)
            check(isinstance(json.loads(text)["ok"], bool), f"{text} does not follow the schema")


async def leave_early(port: int, draw: random.Random) -> None:
    """Within the body, while waiting for the answer, or within the stream."""
    connection, moment = await Connection.open(port), draw.choice(["body", "waiting", "stream"])
    body = json.dumps(
        {"prompt": "On", "max_tokens": CONTEXT, "ignore_eos": True, "stream": moment == "stream"}
    ).encode()
    connection.send(COMPLETIONS, body, declared_length=len(body) + (moment == "body"))
    if moment == "stream":
        check(await connection.status() == 200, "a stream did not start")
        await anext(connection.chunks())
    else:
        await asyncio.sleep(draw.random() / 20)
    connection.close()


async def one_request(connection: Connection, port: int, kind: str, draw: random.Random) -> None:
    if kind == "leaves":
        await leave_early(port, draw)
    elif kind == "too large":
        own = await Connection.open(port)
        own.send(CHAT, b"{", declared_length=1 << 30)
        check(await own.status() == 413, "a body of 1 GiB was not refused")
        own.close()
    elif kind in ("malformed", "too long"):
        long_chat = json.dumps({"messages": [{"role": "user", "content": "a b " * 8 * CONTEXT}]}).encode()
        status, body = await connection.ask(CHAT, draw.choice(MALFORMED) if kind == "malformed" else long_chat)
        check(status == 400 and json.loads(body)["error"]["message"], f"a request that is {kind} got {status}")
    else:
        await ask_and_check(connection, kind, draw)


async def metrics_of(connection: Connection) -> dict[str, float]:
    lines = (await connection.ask("/metrics"))[1].decode().splitlines()
    return {line.rpartition(" ")[0]: float(line.rpartition(" ")[2]) for line in lines if not line.startswith("#")}


async def run(port: int, requests: int, clients: int) -> None:
    kinds = random.Random(0).choices(list(WEIGHTS), list(WEIGHTS.values()), k=requests)
    pending, memory = enumerate(kinds), []

    async def client() -> None:
        connection = await Connection.open(port)
        for number, kind in pending:
            await one_request(connection, port, kind, random.Random(number))
            if (number + 1) % (requests // 5) == 0:
                memory.append((await metrics_of(connection))["process_resident_memory_bytes"] / 1e6)
        connection.close()

    start = time.perf_counter()
    await asyncio.gather(*(client() for _ in range(clients)))
    print(f"{requests} requests from {clients} clients in {time.perf_counter() - start:.1f} s")
    print(", ".join(f"{kind}: {count}" for kind, count in collections.Counter(kinds).most_common()))
    print("Resident MB after each fifth:", *(f"{each:.0f}" for each in memory))
    check(memory[-1] - memory[0] < MOST_GROWTH_MB, "memory has grown")

    connection = await Connection.open(port)
    held = "open_requests", "running_sequences", "waiting_sequences", "used_cache_pages"
    async with asyncio.timeout(10):
        while True:
            metrics = await metrics_of(connection)
            if not any(metrics[f"ferrule_{name}"] for name in held):
                break
            await asyncio.sleep(0.01)
    pages, preemptions = metrics["ferrule_cache_pages"], metrics["ferrule_preemptions_total"]
    print(f"All {pages:.0f} pages are back, after {preemptions:.0f} preemptions")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, epilog="Other flags go to the server.", allow_abbrev=False)
    parser.add_argument("--model", help="default: a tiny random one")
    parser.add_argument("--requests", type=int, default=5000)
    parser.add_argument("--clients", type=int, default=200)
    arguments, others = parser.parse_known_args()
    if arguments.requests < 5:
        parser.error("--requests must be at least 5")
    with tempfile.TemporaryDirectory() as folder:
        model = arguments.model or str(save_tiny_model(Path(folder)))
        command = [sys.executable, "-m", "ferrule._llm_cli", "serve", model, "--port", "0", "--context", str(CONTEXT)]
        with subprocess.Popen([*command, *others], stdout=subprocess.PIPE, text=True) as server:
            try:
                check(line := server.stdout and server.stdout.readline(), "the server did not start")
                asyncio.run(run(int(str(line).rpartition(":")[2]), arguments.requests, arguments.clients))
            finally:
                server.terminate()
        check(server.returncode == 0, f"the server ended with status {server.returncode}")


if __name__ == "__main__":
    main()
