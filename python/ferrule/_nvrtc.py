"""Finds NVRTC in NVIDIA's wheels, where the dynamic loader does not look."""

import ctypes
import functools
import importlib.util
from pathlib import Path


def wheel_library() -> Path | None:
    """The newest libnvrtc that a wheel installed."""
    package = importlib.util.find_spec("nvidia")
    folders = (package and package.submodule_search_locations) or []
    libraries = [library for folder in folders for library in Path(folder).glob("*/lib/libnvrtc.so.*")]
    return max(libraries, key=lambda library: library.name, default=None)


@functools.cache
def preload() -> None:
    """Once it is in the process, the library's own `dlopen` finds it by name."""
    if library := wheel_library():
        ctypes.CDLL(str(library))
