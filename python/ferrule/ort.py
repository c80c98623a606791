"""Ferrule as an execution provider of ONNX Runtime."""

from __future__ import annotations

from pathlib import Path

from ferrule._errors import Error

__all__ = ["PROVIDER_NAME", "library_path"]

PROVIDER_NAME = "FerruleExecutionProvider"


def library_path() -> str:
    """The plugin, for `onnxruntime.register_execution_provider_library`."""
    path = Path(__file__).parent / "lib" / "libferrule_ort.so"
    if not path.exists():
        raise Error(
            "this Ferrule was built without ONNX Runtime's C headers, so it has no plugin. They are in conda-forge's "
            "onnxruntime-cpp and in ONNX Runtime's release archives, from 1.24 on. Build it again with their folder:\n"
            "  pip install . --force-reinstall --no-deps -C cmake.define.ONNXRUNTIME_INCLUDE_DIR=FOLDER\n"
            "FOLDER holds onnxruntime_ep_c_api.h"
        )
    return str(path.resolve())
