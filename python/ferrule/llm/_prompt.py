"""Reads a user's turns from a terminal, with line editing. History stays in memory, so no turn reaches the disk."""

from __future__ import annotations

import select
import sys
from collections.abc import Iterator

from prompt_toolkit import PromptSession
from prompt_toolkit.key_binding import KeyBindings, KeyPressEvent
from prompt_toolkit.keys import Keys
from prompt_toolkit.output import create_output


def _send(event: KeyPressEvent) -> None:
    # Most terminals mark a paste. In the others, a line break within one is known by the input right behind it.
    is_queued = any(press.key != Keys.CPRResponse for press in event.key_processor.input_queue)
    if is_queued or select.select([sys.stdin], [], [], 0)[0]:
        _break_line(event)
    else:
        event.current_buffer.validate_and_handle()


def _break_line(event: KeyPressEvent) -> None:
    event.current_buffer.insert_text("\n")


def turns() -> Iterator[str]:
    """Until Ctrl-D. Ctrl-C drops what has been typed."""
    keys = KeyBindings()
    keys.add("enter")(_send)
    keys.add("escape", "enter")(_break_line)
    # The prompt stays on the terminal when replies go to a file.
    output = create_output(always_prefer_tty=True)
    session = PromptSession[str]("> ", multiline=True, key_bindings=keys, output=output)
    while True:
        try:
            text = session.prompt().strip()
        except KeyboardInterrupt:
            continue
        except EOFError:
            return
        if text:
            yield text
