"""The operations that graphs are built from, beside the operators and subscripts of `Value`.

Operands broadcast as in NumPy, but types never convert by themselves. A number takes the type of the value beside it.
"""

from ferrule._native.ops import *  # noqa: F403
