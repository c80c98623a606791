"""Language models from GGUF files and Hugging Face folders. Text needs the `llm` extra, and token ids need nothing."""

from ferrule.llm._language_model import LanguageModel, Usage, load
from ferrule.llm._replies.reply import ToolCall
from ferrule.llm._sampling import Sampling, TextSampling
from ferrule.llm._serving import asgi_app
from ferrule.llm._streams import ChatStream, Logprob, Statistics, Stream

__all__ = [
    "ChatStream",
    "LanguageModel",
    "Logprob",
    "Sampling",
    "Statistics",
    "Stream",
    "TextSampling",
    "ToolCall",
    "Usage",
    "asgi_app",
    "load",
]
