"""Times Ferrule inside ONNX Runtime, with no fallback, beside Ferrule on its own."""

from __future__ import annotations

import functools
from typing import Any

import onnxruntime

import ferrule
from measure import Table, relative_l2, take_turns
from models import MODELS, Feeds, onnx_file

THREADS = 2


def directly(model: ferrule.Model, output: str, feeds: Feeds) -> Any:
    return model.run(feeds)[output]


def inside(session: Any, output: str, feeds: Feeds) -> Any:
    return session.run([output], feeds)[0]


def main() -> None:
    onnxruntime.register_execution_provider_library("ferrule", ferrule.ort.library_path())
    devices = [device for device in onnxruntime.get_ep_devices() if device.ep_name == ferrule.ort.PROVIDER_NAME]
    settings = onnxruntime.SessionOptions()
    settings.add_provider_for_devices(devices, {"threads": str(THREADS)})
    settings.add_session_config_entry("session.disable_cpu_ep_fallback", "1")
    table = Table("model", "direct ms", "provider ms", "cost")
    for model in MODELS["minilm"], MODELS["resnet50"]:
        path, feeds = onnx_file(model, "dynamo"), model.feeds()
        direct = functools.partial(directly, ferrule.compile(path, threads=THREADS), model.output)
        provided = functools.partial(inside, onnxruntime.InferenceSession(path, settings), model.output)
        if relative_l2(provided(feeds), direct(feeds)) > 1e-5:
            raise ValueError("the results differ")
        calls = {"direct": functools.partial(direct, feeds), "provider": functools.partial(provided, feeds)}
        alone, through = take_turns(calls, rounds=30, seconds=4).values()
        table.row(model.name, f"{alone:.2f}", f"{through:.2f}", f"{through / alone - 1:+.1%}")


if __name__ == "__main__":
    main()
