"""`ferrule-llm chat` in a terminal."""

import json
import os
import pty
import select
import signal
import subprocess
import sys

import pytest

from servers import tiny_model

# The real program, except that it logs each chat and that the reply to "Go on" waits for Ctrl-C after three pieces.
PROGRAM = """
import json, signal, sys, time
from ferrule.llm import ChatStream, LanguageModel, _cli

chat, next_piece = LanguageModel.chat, ChatStream.__next__

def logged_chat(self, messages, **sampling):
    reply = chat(self, messages, **sampling, logit_bias={self.encode("z")[0]: 100})
    reply.is_slow = messages[-1]["content"] == "Go on"
    with open("chats", "a") as log:
        print(json.dumps([each["content"] for each in messages]), file=log)
    return reply

def slow_piece(self):
    # Not `signal.pause`, which sleeps for ever if the signal comes just before it.
    while self.is_slow and len(self.logprobs) == 3:
        time.sleep(0.01)
    return next_piece(self)

LanguageModel.chat, ChatStream.__next__ = logged_chat, slow_piece
# A shell starts its background jobs with Ctrl-C ignored.
signal.signal(signal.SIGINT, signal.default_int_handler)
sys.exit(_cli.main())
"""
REPLY = "z" * 8
# The prompt asks the terminal to mark pastes each time that it starts.
PROMPT = "\x1b[?2004h"


class Terminal:
    def __init__(self, descriptor):
        self._descriptor, self._unread = descriptor, ""

    def type(self, text, *awaited):
        data = text.encode()
        for expected in awaited:
            while data or expected not in self._unread:
                readable, writable, _ = select.select([self._descriptor], [self._descriptor] * bool(data), [], 60)
                assert readable or writable, f"no {expected!r} in {self._unread[-500:]!r}"
                if writable:
                    data = data[os.write(self._descriptor, data[:512]) :]
                if readable:
                    self._unread += os.read(self._descriptor, 1 << 16).decode(errors="replace")
            self._unread = self._unread.partition(expected)[2]


@pytest.mark.unsanitized
def test_a_conversation(tmp_path):
    def last_chat():
        return json.loads((tmp_path / "chats").read_text().splitlines()[-1])

    ours, theirs = pty.openpty()
    command = [sys.executable, "-c", PROGRAM, "chat", tiny_model(tmp_path), "--max-tokens", "8", "--system", "Hi"]
    settings = os.environ | {"TERM": "xterm", "PROMPT_TOOLKIT_NO_CPR": "1"}
    with subprocess.Popen(command, cwd=tmp_path, env=settings, stdin=theirs, stdout=theirs, stderr=theirs) as process:
        try:
            terminal = Terminal(ours)
            terminal.type("", PROMPT)
            terminal.type("dropped\x03", PROMPT)
            terminal.type("ac\x1b[Db\r", REPLY, PROMPT)
            terminal.type("\x1b[A", "abc")
            terminal.type("d\r", REPLY, PROMPT)
            assert last_chat() == ["Hi", "abc", REPLY, "abcd"]

            terminal.type("\x1b[200~one\rtwo\rthree\x1b[201~\r", REPLY, PROMPT)
            terminal.type("four\rfive\r", REPLY, PROMPT)
            assert last_chat()[5:] == ["one\ntwo\nthree", REPLY, "four\nfive"]

            terminal.type("Go on\r", "zzz")
            process.send_signal(signal.SIGINT)
            terminal.type("", PROMPT)
            terminal.type("\x1b[200~" + "a" * 5000 + "\x1b[201~\r", "error: ", " has 50", "context holds 512", PROMPT)
            terminal.type("So\r", REPLY, PROMPT)
            assert last_chat()[1] == "abc"
            assert last_chat()[-3:] == ["Go on", "zzz", "So"]

            terminal.type("\x1b[200~" + "b" * 410 + "\x1b[201~\r", "Oldest turns dropped: 4", REPLY, PROMPT)
            assert last_chat() == ["Hi", "Go on", "zzz", "So", REPLY, "b" * 410]
            os.write(ours, b"\x04")
            assert process.wait(60) == 0
        finally:
            process.kill()
            os.close(ours)
            os.close(theirs)
