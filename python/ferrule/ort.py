"""Ferrule as an execution provider of ONNX Runtime."""

from __future__ import annotations

from pathlib import Path

__all__ = ["PROVIDER_NAME", "library_path", "register"]

PROVIDER_NAME = "FerruleExecutionProvider"


def library_path() -> str:
    """The plugin, for `onnxruntime.register_execution_provider_library`."""
    return str((Path(__file__).parent / "lib" / "libferrule_ort.so").resolve())


def register() -> str:
    """Makes the plugin known to ONNX Runtime, unless it is already, and gives its name for a session's `providers`."""
    import onnxruntime

    if all(device.ep_name != PROVIDER_NAME for device in onnxruntime.get_ep_devices()):
        onnxruntime.register_execution_provider_library(PROVIDER_NAME, library_path())
    return PROVIDER_NAME
