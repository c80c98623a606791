"""What `options={"freeze": True}` compiles in.

Nothing can tell whether a tensor has changed: fused optimizers, inference mode and NumPy all write without a trace. So
a frozen tensor is read once, and that copy serves every graph until `torch.compiler.reset()`. A graph that is compiled
later, for other sizes, then agrees with the earlier ones.
"""

from __future__ import annotations

import threading
import weakref
from collections.abc import Iterable
from typing import Any

from numpy.typing import NDArray

from ferrule._torch.rule import to_numpy


class Snapshots:
    """Both tables are keyed by storage, since a write through one view changes the others, and die with it."""

    def __init__(self) -> None:
        self._copies: weakref.WeakKeyDictionary[Any, dict[Any, NDArray[Any]]] = weakref.WeakKeyDictionary()
        self._variable: weakref.WeakSet[Any] = weakref.WeakSet()
        self._lock = threading.Lock()
        self.generation = 0
        """Counts the times that a copy was dropped. Models from an earlier generation may hold it."""

    def is_variable(self, tensor: Any) -> bool:
        return tensor.untyped_storage() in self._variable

    def mark_variable(self, tensors: Iterable[Any]) -> None:
        """No graph freezes these from now on."""
        with self._lock:
            for storage in (tensor.untyped_storage() for tensor in tensors):
                self._variable.add(storage)
                if self._copies.pop(storage, None) is not None:
                    self.generation += 1

    def copy_of(self, tensor: Any) -> NDArray[Any]:
        view = (tensor.storage_offset(), tensor.shape, tensor.stride(), tensor.dtype, tensor.is_neg())
        with self._lock:
            copies = self._copies.setdefault(tensor.untyped_storage(), {})
            if view not in copies:
                copies[view] = to_numpy(tensor)
            return copies[view]

    def reset(self) -> None:
        with self._lock:
            self._copies.clear()
            self._variable.clear()
            self.generation += 1


SNAPSHOTS = Snapshots()
