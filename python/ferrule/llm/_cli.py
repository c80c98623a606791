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
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from tqdm import tqdm

from ferrule import _native, llm
from ferrule._errors import Error, InputError, OptionError
from ferrule._options import CompileOptions


def _parser() -> argparse.ArgumentParser:
    loading = argparse.ArgumentParser(add_help=False)
    loading.add_argument("model")
    loading.add_argument("--context", type=int, help="the most tokens in a sequence (default: up to 4096)")
    loading.add_argument("--no-speculate", action="store_true", help="leave a multi-token-prediction head unused")
    loading.add_argument("--repetition-penalty", type=float, help="1 is none (default: what the model's files say)")
    loading.add_argument("--options", type=Path, metavar="FILE.json", help="compile options")
    sampling = argparse.ArgumentParser(add_help=False)
    sampling.add_argument("--max-tokens", type=int, default=512)
    sampling.add_argument("--temperature", type=float, default=0, help="0, the default, takes the likeliest token")
    sampling.add_argument("--top-k", type=int, default=0)
    sampling.add_argument("--top-p", type=float, default=1)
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
    command("chat", "Answers each line of standard input.", loading, sampling).add_argument(
        "--system", help="a system message"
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
            context=arguments.context,
            speculate=not arguments.no_speculate,
            repetition_penalty=arguments.repetition_penalty,
            progress=lambda share: bar.update(share - bar.n),
        )


def _sampling(arguments: argparse.Namespace) -> dict[str, Any]:
    return {name: getattr(arguments, name) for name in ("max_tokens", "temperature", "top_k", "top_p", "seed")}


def _show(pieces: Iterable[str]) -> str:
    text = ""
    for piece in pieces:
        print(piece, end="", flush=True)
        text += piece
    print(flush=True)
    return text


def _generate(arguments: argparse.Namespace) -> None:
    given = arguments.prompt if arguments.text is None else arguments.text
    _show(_load(arguments).generate(sys.stdin.read() if given is None else given, **_sampling(arguments)))


def _chat(arguments: argparse.Namespace) -> None:
    model = _load(arguments)
    messages = [{"role": "system", "content": arguments.system}] if arguments.system else []
    while True:
        try:
            line = input("> " if sys.stdin.isatty() else "")
        except EOFError:
            return
        if line.strip():
            messages.append({"role": "user", "content": line.strip()})
            messages.append({"role": "assistant", "content": _show(model.chat(messages, **_sampling(arguments)))})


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
        {"generate": _generate, "chat": _chat, "bench": _bench, "save": _save}[arguments.command](arguments)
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
