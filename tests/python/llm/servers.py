"""Starts `ferrule-llm` for tests, and makes the models that it serves."""

import contextlib
import json
import os
import subprocess
import sys
import time
import urllib.error
import urllib.request
from pathlib import Path

import openai
import pytest
from huggingface_hub.constants import HF_HOME

import ferrule
from ferrule.llm._language_model import _local_path

COMMAND = [sys.executable, "-m", "ferrule._llm_cli"]
BENCH = Path(__file__).parents[3] / "bench"
KEY = "secret-key"
QUESTION = [{"role": "user", "content": "What is the capital of France?"}]
PARAMETERS = {
    "type": "object",
    "properties": {"city": {"enum": ["Paris", "Rome"]}, "is_capital": {"type": "boolean"}},
    "required": ["city", "is_capital"],
    "additionalProperties": False,
}
TOOLS = [{"type": "function", "function": {"name": "weather", "parameters": PARAMETERS}}]
# SmolLM2's own template has no tools. This one, for chats with tools, has Qwen's markup.
TOOL_TEMPLATE = """<|im_start|>system
Call {{ tools | tojson }} as <tool_call>{"name": name, "arguments": arguments}</tool_call><|im_end|>
{% for message in messages %}<|im_start|>{{ message.role }}
{{ message.content }}{% for call in message.tool_calls %}<tool_call>
{"name": "{{ call.function.name }}", "arguments": {"city": "{{ call.function.arguments.city.strip() }}"}}
</tool_call>{% endfor %}<|im_end|>
{% endfor %}<|im_start|>assistant
{% if enable_thinking %}<think>
{% endif %}"""


def loaded_or_skip(kind, name):
    try:
        return kind(name)
    except ferrule.ModelError as error:
        pytest.skip(str(error))


def smol_lm():
    try:
        return _local_path("HuggingFaceTB/SmolLM2-135M-Instruct")
    except ferrule.ModelError as error:
        pytest.skip(str(error))


def smol_lm_with_tools(folder):
    for file in smol_lm().iterdir():
        if file.name != "tokenizer_config.json":
            (folder / file.name).symlink_to(file.resolve())
    settings = json.loads((smol_lm() / "tokenizer_config.json").read_text())
    templates = {"default": settings["chat_template"], "tool_use": TOOL_TEMPLATE}
    settings["chat_template"] = [{"name": name, "template": text} for name, text in templates.items()]
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    return folder


def tiny_model(folder):
    """Random, with bytes for tokens and a context of 512."""
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(BENCH)
        from serving_load import save_tiny_model
    return save_tiny_model(folder)


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


class Server:
    def __init__(self, process, log):
        self.process, self.log = process, log
        line = process.stdout.readline()
        assert line.startswith("Serving m at http://127.0.0.1:"), log.read_text()
        self.url = line.split()[-1]
        self.address = "127.0.0.1", int(self.url.rpartition(":")[2])
        self.client = openai.OpenAI(base_url=f"{self.url}/v1", api_key=KEY, max_retries=0)

    def ask(self, path, body=None, key=KEY):
        """The status and the text. It is a POST if there is a body, which is sent as JSON unless it is bytes."""
        data = body if body is None or isinstance(body, bytes) else json.dumps(body).encode()
        request = urllib.request.Request(self.url + path, data, {"Authorization": f"Bearer {key}"} if key else {})
        try:
            with urllib.request.urlopen(request) as response:
                return response.status, response.read().decode()
        except urllib.error.HTTPError as error:
            return error.status, error.read().decode()

    def metric(self, name):
        lines = self.ask("/metrics")[1].splitlines()
        return sum(float(line.split()[-1]) for line in lines if line.startswith(f"ferrule_{name} "))


@contextlib.contextmanager
def serving(model, folder, *flags):
    """The model's name is "m". `folder` takes the log and the compiler's cache."""
    command = [*COMMAND, "serve", model, "--port", 0, "--name", "m", *flags]
    settings = {"FERRULE_API_KEY": KEY, "HF_HOME": HF_HOME, "XDG_CACHE_HOME": str(folder / "cache")}
    with (
        (folder / "log").open("w") as log,
        subprocess.Popen(
            list(map(str, command)), env=os.environ | settings, stdout=subprocess.PIPE, stderr=log, text=True
        ) as process,
    ):
        try:
            yield Server(process, folder / "log")
        finally:
            process.kill()
