"""Which of its tokenizer classes transformers picks for a folder. A class has defaults, and rules of its own."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

PLAIN = "TokenizersBackend"
"""The class that takes tokenizer.json as it is."""

_END = "<|endoftext|>"
DEFAULT_TOKENS: dict[str, dict[str, str]] = {
    PLAIN: {},
    "LlamaTokenizer": {"unk_token": "<unk>", "bos_token": "<s>", "eos_token": "</s>"},
    "GemmaTokenizer": {
        "unk_token": "<unk>", "bos_token": "<bos>", "eos_token": "<eos>", "pad_token": "<pad>", "mask_token": "<mask>",
    },
    "GPT2Tokenizer": {"unk_token": _END, "bos_token": _END, "eos_token": _END},
    "GPTNeoXTokenizer": {"unk_token": _END, "bos_token": _END, "eos_token": _END, "pad_token": "<|padding|>"},
    "Qwen2Tokenizer": {"unk_token": _END, "eos_token": _END, "pad_token": _END},
    "Qwen3_5Tokenizer": {"unk_token": _END, "eos_token": _END, "pad_token": _END},
}  # fmt: skip


def _by_architecture(architectures: Mapping[str, str]) -> dict[str, str]:
    return {architecture: name for name, several in architectures.items() for architecture in several.split()}


# Published folders of these architectures name the wrong class, so transformers overrules them.
_IMPOSED = _by_architecture(
    {
        PLAIN: "ernie4_5 ernie4_5_moe flex_olmo glm glm4 glm4_moe glm4_moe_lite gpt_bigcode granite granitemoe "
        "granitemoehybrid granitemoeshared minimax_m2 ministral ministral3 mistral mistral3 mixtral olmo2 olmo3 "
        "olmo_hybrid phi3 phimoe stablelm",
        "Qwen2Tokenizer": "qwen2",
        "Qwen3_5Tokenizer": "qwen3_5 qwen3_5_moe qwen3_5_moe_text",
    }
)
# For a folder that names no class.
_USUAL = _IMPOSED | _by_architecture(
    {
        "GemmaTokenizer": "gemma gemma2 gemma3 gemma3_text gemma3n gemma3n_text",
        "GPT2Tokenizer": "gpt2 phi starcoder2",
        "GPTNeoXTokenizer": "gpt_neox olmo olmoe",
        "Qwen2Tokenizer": "qwen2_moe qwen3 qwen3_moe qwen3_next",
        "Qwen3_5Tokenizer": "qwen3_5_text",
    }
)


def tokenizer_class(settings: Mapping[str, Any], architecture: str) -> str:
    """A key of `DEFAULT_TOKENS`. Any other class counts as the plain one, as a folder's own code is never run."""
    named = (settings.get("tokenizer_class") or _USUAL.get(architecture, PLAIN)).removesuffix("Fast")
    code = settings.get("auto_map") or {}
    has_own_code = isinstance(code, list) or code.get("AutoTokenizer")
    name = named if has_own_code else _IMPOSED.get(architecture, named)
    return name if name in DEFAULT_TOKENS else PLAIN
