"""Messages to tokens, such that what a user or a tool says stays text.

A template gives one string, in which a user's "<|im_end|>" looks like its own. So it is also rendered with untrusted
text masked: those messages, the definitions of tools, and the caller's variables. The control tokens in that string are
the template's own. If the plain string has just those, it is tokenized as usual. Otherwise they get secret spellings,
and a tokenizer that knows only these reads the rest as text.
"""

from __future__ import annotations

import functools
import json
import re
import secrets
from collections.abc import Mapping

from tokenizers import Tokenizer

from ferrule._errors import ModelError
from ferrule.llm._text.chat import Chat
from ferrule.llm._text.chat_mask import Hazards, Mask, any_of
from ferrule.llm._text.chat_template import ChatTemplate
from ferrule.llm._text.vocabulary import DEFAULT_TEMPLATE, TOOL_TEMPLATE, Vocabulary, encode


def _respelt(tokenizer: Tokenizer, spellings: Mapping[str, str]) -> Tokenizer:
    """A copy in which these tokens keep their numbers and flags, and nothing but their new spellings gives them."""
    whole = json.loads(tokenizer.to_str())
    model = whole["model"]
    for token in whole["added_tokens"]:
        token["content"] = spellings.get(token["content"], token["content"])
    if model["type"] == "Unigram":
        model["vocab"] = [[spellings.get(piece, piece), score] for piece, score in model["vocab"]]
    else:
        model["vocab"] = {spellings.get(piece, piece): number for piece, number in model["vocab"].items()}
        model["unk_token"] = spellings.get(model["unk_token"], model["unk_token"])
    if model["type"] == "BPE":
        model["merges"] = [pair for pair in model["merges"] if spellings.keys().isdisjoint([*pair, "".join(pair)])]
    return Tokenizer.from_str(json.dumps(whole))


class ChatEncoder:
    def __init__(self, vocabulary: Vocabulary) -> None:
        sources = vocabulary.chat_templates
        # Each is compiled at its first use, so that a damaged one does not spoil the other.
        self._template_named = functools.cache(lambda name: ChatTemplate(sources[name], vocabulary.named_tokens))
        self._template_names = sources.keys()
        self._tokenizer = vocabulary.tokenizer
        # Markers such as <tool_response> are not special, since they show in replies, but the template relies on them.
        spelled = "\n".join(sources.values())
        self._control = {
            token.content: number
            for number, token in self._tokenizer.get_added_tokens_decoder().items()
            if (token.special or token.content in spelled) and not token.content.isspace()
        }
        self._control_numbers = set(self._control.values())
        self._control_pattern = re.compile(f"({any_of(self._control)})")
        self._hazards = Hazards(self._control)

    @functools.cached_property
    def _secret_spellings(self) -> dict[str, str]:
        secret = secrets.token_hex(16)
        return {token: f"<{secret}:{number}>" for token, number in self._control.items()}

    @functools.cached_property
    def _secret_tokenizer(self) -> Tokenizer:
        return _respelt(self._tokenizer, self._secret_spellings)

    def warm_up(self) -> None:
        """Builds the second tokenizer, which takes seconds for a large vocabulary."""
        encode(self._secret_tokenizer, "")

    def _template_for(self, chat: Chat) -> ChatTemplate:
        if chat.tools is not None and TOOL_TEMPLATE in self._template_names:
            return self._template_named(TOOL_TEMPLATE)
        if DEFAULT_TEMPLATE not in self._template_names:
            raise ModelError("the model has no chat template. Use generate")
        return self._template_named(DEFAULT_TEMPLATE)

    def encode(self, chat: Chat) -> list[int]:
        template = self._template_for(chat)
        text = template.render(chat)
        tokens = encode(self._tokenizer, text)

        mask = Mask(self._hazards, text + json.dumps(vars(chat), ensure_ascii=False))
        # Text and control tokens take turns.
        pieces = self._control_pattern.split(template.render(mask.apply(chat)))
        found = [token for token in tokens if token in self._control_numbers]
        if found == [self._control[each] for each in pieces[1::2]]:
            return tokens
        pieces[0::2] = map(mask.remove, pieces[0::2])
        pieces[1::2] = [self._secret_spellings[each] for each in pieces[1::2]]
        return encode(self._secret_tokenizer, "".join(pieces))
