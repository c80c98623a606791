"""Optional dependencies are imported where they are used, and a missing one names its remedy."""

import contextlib
from collections.abc import Iterator

from ferrule._errors import Error


@contextlib.contextmanager
def needing_extra(extra: str) -> Iterator[None]:
    try:
        yield
    except ImportError as error:
        raise Error(f"this needs the package {error.name}: pip install 'ferrule[{extra}]'") from error
