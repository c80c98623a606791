"""Finds NVRTC in NVIDIA's wheels, where the dynamic loader does not look."""

import ctypes
import functools
import importlib.util
from pathlib import Path


def wheel_libraries() -> list[Path]:
    """Each libnvrtc that a wheel installed. The library takes the one that suits the driver."""
    package = importlib.util.find_spec("nvidia")
    folders = (package and package.submodule_search_locations) or []
    return [library for folder in folders for library in Path(folder).glob("*/lib/libnvrtc.so.*")]


@functools.cache
def preload() -> None:
    """Once they are in the process, the library's own `dlopen` finds them by name."""
    for library in wheel_libraries():
        ctypes.CDLL(str(library))
