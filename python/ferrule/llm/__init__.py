"""Language models from GGUF files and Hugging Face folders. Text needs the `llm` extra, and token ids need nothing."""

from ferrule.llm._language_model import LanguageModel, Sampling, Statistics, load

__all__ = ["LanguageModel", "Sampling", "Statistics", "load"]
