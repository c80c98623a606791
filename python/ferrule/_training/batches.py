"""Training data: the forms that a batch may take, reading ahead, and starting a pass again in the same order."""

from __future__ import annotations

import contextlib
import queue
import random
import sys
import threading
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from ferrule._errors import InputError

Data = Iterable[Any] | Callable[[int], Iterable[Any]]
Batch = tuple[dict[str, Any], Any]

TARGET_KEYS = ("labels", "label", "target")


def named(feeds: Any, inputs: Sequence[str]) -> dict[str, Any]:
    """From a mapping, from arrays in the order of the inputs, or from the only input's array."""
    if isinstance(feeds, Mapping):
        return dict(feeds)
    arrays = feeds if isinstance(feeds, tuple | list) else [feeds]
    if len(arrays) != len(inputs):
        raise InputError(f"a batch has {len(arrays)} inputs, but the model takes {len(inputs)}: {', '.join(inputs)}")
    return dict(zip(inputs, arrays, strict=True))


def split(batch: Any, inputs: Sequence[str]) -> Batch:
    if isinstance(batch, Mapping):
        feeds = dict(batch)
        key = next((key for key in TARGET_KEYS if key in feeds and key not in inputs), None)
        return feeds, feeds.pop(key) if key else None
    if isinstance(batch, tuple | list) and len(batch) == 2 and isinstance(batch[0], Mapping | tuple | list):
        return named(batch[0], inputs), batch[1]
    if isinstance(batch, tuple | list) and len(batch) == len(inputs) + 1:
        return named(batch[:-1], inputs), batch[-1]
    return named(batch, inputs), None


def digest(batch: Batch) -> int:
    """Of those arrays that are on the host."""
    checksum = 0
    for array in (*batch[0].values(), batch[1]):
        with contextlib.suppress(TypeError, BufferError, RuntimeError, AttributeError):
            checksum = zlib.crc32(
                (array if isinstance(array, np.ndarray) else np.from_dlpack(array)).tobytes(), checksum
            )
    return checksum


def _torch_generators(data: Data) -> list[Any]:
    torch = sys.modules.get("torch")
    if torch is None:
        return []
    own = (getattr(holder, "generator", None) for holder in (data, getattr(data, "sampler", None)))
    return [torch.default_generator, *(each for each in own if isinstance(each, torch.Generator))]


def random_state(data: Data) -> dict[str, Any]:
    """As JSON, the generators that shuffle and augment: Python's, NumPy's, PyTorch's and a loader's own."""
    kind, keys, *rest = np.random.get_state()
    return {
        "python": random.getstate(),
        "numpy": [kind, np.asarray(keys).tolist(), *rest],
        "torch": [each.get_state().numpy().tobytes().hex() for each in _torch_generators(data)],
    }


def set_random_state(data: Data, state: Mapping[str, Any]) -> None:
    version, words, gauss = state["python"]
    random.setstate((version, tuple(words), gauss))
    np.random.set_state(tuple(state["numpy"]))
    for generator, text in zip(_torch_generators(data), state["torch"], strict=False):
        generator.set_state(sys.modules["torch"].tensor(list(bytes.fromhex(text))).byte())


def batches_of(data: Data, epoch: int) -> Iterable[Any]:
    if not isinstance(data, Iterable):
        return data(epoch)
    for holder in (data, getattr(data, "sampler", None)):
        if (set_epoch := getattr(holder, "set_epoch", None)) is not None:
            set_epoch(epoch)
    return data


class Prefetcher:
    """Reads `depth` batches ahead in a thread, so that loading overlaps with the step, which holds no GIL."""

    def __init__(self, batches: Iterable[Any], depth: int) -> None:
        self._batches = iter(batches)
        self._requests: queue.Queue[bool] = queue.Queue()
        self._results: queue.SimpleQueue[tuple[Any, BaseException | None]] = queue.SimpleQueue()
        self._depth = depth
        for _ in range(depth):
            self._requests.put(True)
        if depth > 0:
            threading.Thread(target=self._serve, name="ferrule-prefetch", daemon=True).start()

    def __iter__(self) -> Iterator[Any]:
        return self

    def __next__(self) -> Any:
        if self._depth == 0:
            return next(self._batches)
        batch, error = self._results.get()
        if error is not None:
            raise error
        self._requests.put(True)
        return batch

    def settle(self) -> None:
        """Waits until the thread is idle, and so draws no random numbers."""
        self._requests.join()

    def close(self) -> None:
        self._requests.put(False)

    def _serve(self) -> None:
        while self._requests.get():
            try:
                self._results.put((next(self._batches), None))
            except BaseException as error:
                self._results.put((None, error))
            self._requests.task_done()
        self._requests.task_done()
