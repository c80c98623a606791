"""Runs a language model: a GGUF file, a Hugging Face folder or name, or an artifact."""

from __future__ import annotations

import argparse
import json
import operator
import os
import random
import statistics
import sys
import time
from pathlib import Path
from typing import Any

from tqdm import tqdm

from ferrule import _native, llm
from ferrule._errors import Error, InputError, OptionError
from ferrule._extras import needing_extra
from ferrule._options import CompileOptions
from ferrule._sentences.models import Embedder, Reranker
from ferrule.llm._conversation import Conversation, chat_in_pipe, chat_in_terminal, show
from ferrule.llm._serving import MAX_REQUESTS, check_settings, sentence_model_kind

_KEY_VARIABLE = "FERRULE_API_KEY"
# The flags that are keywords of `load` too.
_LOADING = ("context", "sequences", "cache_tokens", "kv_cache_type", "quantize", "adapter", "repetition_penalty")


def _parser() -> argparse.ArgumentParser:
    loading = argparse.ArgumentParser(add_help=False)
    loading.add_argument("model")
    loading.add_argument("--context", type=int, help="the most tokens in a sequence (default: up to 4096)")
    loading.add_argument("--sequences", type=int, help="how many are generated at once (default: automatic)")
    loading.add_argument("--cache-tokens", type=int, help="the room in the cache, for all sequences together")
    loading.add_argument("--kv-cache-type", metavar="TYPE", help="f32, f16, bf16 or q8_0")
    loading.add_argument("--quantize", metavar="MIX", help="round float weights while loading, as to Q4_K_M or FP8")
    loading.add_argument("--adapter", metavar="FOLDER", help="a LoRA adapter from PEFT")
    loading.add_argument("--no-speculate", action="store_true", help="leave a multi-token-prediction head unused")
    loading.add_argument("--repetition-penalty", type=float, help="1 is none (default: what the model's files say)")
    loading.add_argument("--options", type=Path, metavar="FILE.json", help="compile options")
    sampling = argparse.ArgumentParser(add_help=False)
    sampling.add_argument("--max-tokens", type=int, default=512)
    sampling.add_argument("--temperature", type=float, default=0, help="0, the default, takes the likeliest token")
    sampling.add_argument("--top-k", type=int, default=0)
    sampling.add_argument("--top-p", type=float, default=1)
    sampling.add_argument("--min-p", type=float, default=0)
    sampling.add_argument("--seed", type=int)

    parser = argparse.ArgumentParser("ferrule-llm", description=__doc__)
    commands = parser.add_subparsers(dest="command", required=True)

    def command(name: str, summary: str, *parents: argparse.ArgumentParser) -> argparse.ArgumentParser:
        epilog = "Every compile option is a flag too, such as --device cuda. `ferrule options` lists them."
        return commands.add_parser(
            name, help=summary, description=summary, parents=parents, epilog=epilog, allow_abbrev=False
        )

    generate = command("generate", "Continues a text.", loading, sampling)
    prompt = generate.add_mutually_exclusive_group()
    prompt.add_argument("text", nargs="?", help="the prompt, right after the model (default: standard input)")
    prompt.add_argument("-p", "--prompt", help="the same, as a flag")
    command(
        "chat", "Holds a conversation in a terminal, or answers each line of a pipe.", loading, sampling
    ).add_argument("--system", help="a system message")
    serve = command("serve", "Serves a language, embedding or reranking model behind OpenAI's API.", loading)
    serve.add_argument("--host", default="127.0.0.1", help="default: %(default)s")
    serve.add_argument("--port", type=int, default=8000, help="0 takes a free one (default: %(default)s)")
    serve.add_argument("--api-key", metavar="KEY", help=f"other users can see a flag, but not ${_KEY_VARIABLE}")
    serve.add_argument("--name", help="what clients call the model (default: as it is given here)")
    serve.add_argument(
        "--max-requests", type=int, default=MAX_REQUESTS, help="how many may run or wait (default: %(default)s)"
    )
    bench = command("bench", "Times prefill and decoding on random tokens.", loading)
    bench.add_argument("--prompt-tokens", type=int, default=512)
    bench.add_argument("--max-tokens", type=int, default=64)
    bench.add_argument("--runs", type=int, default=3)
    bench.add_argument("--json", action="store_true")
    command("save", "Writes an artifact.", loading).add_argument(
        "-o", "--output", required=True, metavar="FILE.so|FILE.bc"
    )
    for each in commands.choices.values():
        for name, _ in _native.option_flags():
            each.add_argument(_flag(name), dest=f"option {name}", default=argparse.SUPPRESS, help=argparse.SUPPRESS)
    return parser


def _flag(option: str) -> str:
    return f"--{option.replace('_', '-')}"


def _with_switches_spelt_out(words: list[str]) -> list[str]:
    """A switch takes a value only after "=", as in --dce=false, which argparse has no way to say."""
    switches = [_flag(name) for name, is_switch in _native.option_flags() if is_switch]
    end = words.index("--") if "--" in words else len(words)
    return [f"{word}=true" if word in switches else word for word in words[:end]] + words[end:]


def _options(arguments: argparse.Namespace) -> CompileOptions:
    """Flags win over the options file, which wins over the environment."""
    options = CompileOptions.from_env()
    if arguments.options:
        try:
            content = arguments.options.read_text("utf-8-sig")
            options._apply(lambda native: native.with_json(content))
        except (OSError, UnicodeError, OptionError) as error:
            raise OptionError(f"{arguments.options}: {error}") from None
    for name, text in vars(arguments).items():
        if name.startswith("option "):
            options._apply(operator.methodcaller("with_text", name.removeprefix("option "), text))
    return options


def _load(arguments: argparse.Namespace) -> llm.LanguageModel:
    options = _options(arguments)
    with tqdm(total=1, desc="Loading", bar_format="{l_bar}{bar}| {elapsed}", leave=False, disable=None) as bar:
        return llm.load(
            arguments.model,
            options,
            speculate=not arguments.no_speculate,
            progress=lambda share: bar.update(share - bar.n),
            **{name: getattr(arguments, name) for name in _LOADING},
        )


def _sampling(arguments: argparse.Namespace) -> dict[str, Any]:
    return {name: getattr(arguments, name) for name in ("max_tokens", "temperature", "top_k", "top_p", "min_p", "seed")}


def _generate(arguments: argparse.Namespace) -> None:
    given = arguments.prompt if arguments.text is None else arguments.text
    show(_load(arguments).generate(sys.stdin.read() if given is None else given, **_sampling(arguments)))


def _chat(arguments: argparse.Namespace) -> None:
    conversation = Conversation(_load(arguments), arguments.system, _sampling(arguments))
    (chat_in_terminal if sys.stdin.isatty() else chat_in_pipe)(conversation)


def _load_any_kind(arguments: argparse.Namespace) -> llm.LanguageModel | Embedder | Reranker:
    if not (kind := sentence_model_kind(arguments.model)):
        return _load(arguments)
    if given := [name for name in (*_LOADING, "no_speculate") if getattr(arguments, name) and name != "context"]:
        raise OptionError(f"{_flag(given[0])} is for language models, and {arguments.model} is not one")
    return kind(arguments.model, _options(arguments), max_length=arguments.context)


def _serve(arguments: argparse.Namespace) -> None:
    with needing_extra("serve"):
        from ferrule.llm._server.listener import Listener
    key = os.environ.get(_KEY_VARIABLE) if arguments.api_key is None else arguments.api_key
    check_settings(key, arguments.max_requests)
    listener, name = Listener(arguments.host, arguments.port), arguments.name or arguments.model
    if key is None and not listener.is_loopback:
        print(f"warning: there is no API key, so anyone who reaches {listener.url} can use it", file=sys.stderr)
    app = llm.asgi_app(_load_any_kind(arguments), name, api_key=key, max_requests=arguments.max_requests)
    print(f"Serving {name} at {listener.url}", flush=True)
    listener.serve(app)


def _bench(arguments: argparse.Namespace) -> None:
    if min(arguments.runs, arguments.prompt_tokens, arguments.max_tokens - 1) < 1:
        raise OptionError("--runs and --prompt-tokens must be at least 1, and --max-tokens at least 2")
    start = time.perf_counter()
    model = _load(arguments)
    loaded = time.perf_counter() - start
    if arguments.prompt_tokens + arguments.max_tokens > model.context:
        raise InputError(f"--prompt-tokens and --max-tokens together exceed the context of {model.context}")
    prompt = random.Random(0).choices(range(model.vocabulary), k=arguments.prompt_tokens)
    runs = []
    for _ in range(arguments.runs + 1):
        model.reset()
        list(model.generate_tokens(prompt, max_tokens=arguments.max_tokens, stop_tokens=()))
        runs.append(model.statistics)
    results = {
        "load_seconds": loaded,
        "weight_megabytes": model.report.weight_bytes / 1e6,
        "prefill_tokens_per_second": statistics.median(run.prompt_tokens / run.prefill_seconds for run in runs[1:]),
        "decode_tokens_per_second": statistics.median(
            (run.generated_tokens - 1) / run.decode_seconds for run in runs[1:]
        ),
    }
    table = "\n".join(f"{name.replace('_', ' '):<26}{value:10.2f}" for name, value in results.items())
    print(json.dumps(results) if arguments.json else table)


def _save(arguments: argparse.Namespace) -> None:
    _load(arguments).save(arguments.output)


def main() -> int:
    arguments = _parser().parse_args(_with_switches_spelt_out(sys.argv[1:]))
    try:
        commands = {"generate": _generate, "chat": _chat, "serve": _serve, "bench": _bench, "save": _save}
        commands[arguments.command](arguments)
    except Error as error:
        print(f"error: {error}", file=sys.stderr)
        return 2 if isinstance(error, OptionError) else 1
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:
        # A reader such as `head` has had enough. Python would flush to it again at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    return 0
