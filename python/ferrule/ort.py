"""Ferrule as an execution provider of ONNX Runtime."""

from __future__ import annotations

from pathlib import Path

from ferrule._errors import Error

PROVIDER_NAME = "FerruleExecutionProvider"


def library_path() -> str:
    """The plugin, for `onnxruntime.register_execution_provider_library`."""
    path = Path(__file__).parent / "lib" / "libferrule_ort.so"
    if not path.exists():
        raise Error(
            "this build of Ferrule has no ONNX Runtime plugin. Build it again with ONNX Runtime's headers installed"
        )
    return str(path.resolve())
