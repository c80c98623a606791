"""Constrained decoding: llguidance says which tokens a grammar allows next."""

from __future__ import annotations

import threading
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

from llguidance import LLMatcher, LLParserLimits, LLTokenizer, TokenizerWrapper

from ferrule import _native
from ferrule._errors import InputError, ModelError
from ferrule.llm._text.tokenizer import Tokenizer

# Otherwise an error quotes the whole grammar, and the text so far.
_LIMITS = LLParserLimits(verbose_errors=False)
# llguidance recurses along a chain of $refs, and 60 KB of them overflow a usual stack, which kills the process. So a
# grammar is compiled on a thread whose stack grows with its text. Only the pages that are used take memory.
_STACK_BYTES, _STACK_BYTES_PER_CHARACTER = 8 << 20, 2 << 10
_MOST_CHARACTERS = 1 << 19
_STACK_SIZE_LOCK = threading.Lock()


def _error_of(matcher: LLMatcher) -> str:
    """Its later lines quote our grammar, which the caller has never seen."""
    return matcher.get_error().partition("\n")[0]


class _Vocabulary:
    """What `TokenizerWrapper` asks for. A token without text is special, and no grammar here allows one."""

    bos_token_id = None

    def __init__(self, tokenizer: Tokenizer, size: int, stop_tokens: Sequence[int]) -> None:
        self._tokenizer = tokenizer
        self._bytes = [b"" if token in stop_tokens else tokenizer.bytes_of(token) for token in range(size)]
        self._by_bytes = {data: token for token, data in enumerate(self._bytes) if data}
        self._longest = max(map(len, self._bytes))
        self.tokens = [data or b"<%d>" % token for token, data in enumerate(self._bytes)]
        self.special_token_ids = [token for token, data in enumerate(self._bytes) if not data]
        self.eos_token_id = stop_tokens[0]

    def __call__(self, data: bytes) -> list[int]:
        """Tokens for text that the grammar forces. They must spell exactly that."""
        usual = [token for token in self._tokenizer.encode(data.decode()) if token < len(self._bytes)]
        usual = [token for token in usual if self._bytes[token]]
        if b"".join(self._bytes[token] for token in usual) == data:
            return usual
        # The tokenizer has put a space first, normalized the text, or found a special token in it.
        longest_first = []
        while data:
            sizes = range(min(len(data), self._longest), 0, -1)
            size = next((size for size in sizes if data[:size] in self._by_bytes), None)
            if size is None:
                break
            longest_first.append(self._by_bytes[data[:size]])
            data = data[size:]
        return longest_first


class Constraint:
    """Where one sequence is in its grammar."""

    def __init__(self, matcher: LLMatcher) -> None:
        self._matcher = matcher

    def copy(self) -> Constraint:
        return Constraint(self._matcher.deep_copy())

    def allow_next(self, generation: _native.Generation, prompt: int = 0, *, after: int | None = None) -> None:
        """Lets the sequence take one more token. `after` is the one that it has just taken."""
        if generation.finish_reason(prompt) is not None:
            return
        if after is not None:
            self._matcher.consume_token(after)
        mask = self._matcher.compute_bitmask()
        if self._matcher.is_error():
            generation.cancel()
            raise InputError(f"the JSON schema cannot be followed any further: {_error_of(self._matcher)}")
        generation.allow(mask, prompt)


class Constraints:
    """One model's tokens, indexed for llguidance."""

    def __init__(self, tokenizer: Tokenizer, size: int, stop_tokens: Sequence[int]) -> None:
        if not stop_tokens:
            raise ModelError("the model has no stop token, so nothing could end text under a JSON schema")
        vocabulary = TokenizerWrapper(_Vocabulary(tokenizer, size, stop_tokens))
        self._tokenizer = LLTokenizer(vocabulary, eos_token=list(stop_tokens))

    def following(self, grammar: str) -> Constraint:
        if len(grammar) > _MOST_CHARACTERS:
            raise InputError(f"the JSON schemas together are larger than the limit of {_MOST_CHARACTERS} characters")
        with ThreadPoolExecutor(1) as thread, _STACK_SIZE_LOCK:
            usual = threading.stack_size(_STACK_BYTES + _STACK_BYTES_PER_CHARACTER * len(grammar))
            try:
                compiled = thread.submit(LLMatcher, self._tokenizer, grammar, log_level=0, limits=_LIMITS)
            finally:
                threading.stack_size(usual)
        try:
            matcher = compiled.result()
        except UnicodeError:
            raise InputError("a JSON schema or the name of a tool is not valid Unicode text") from None
        if matcher.is_error():
            raise InputError(f"the JSON schema cannot be used: {_error_of(matcher)}")
        return Constraint(matcher)
