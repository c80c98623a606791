"""What a model's files say about the steps around its network. A setting that is not followed is refused."""

from __future__ import annotations

import json
import posixpath
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from ferrule._errors import ModelError
from ferrule._hub import Files

Task = Literal["feature-extraction", "sequence-classification"]
OUTPUT_OF = {"feature-extraction": "last_hidden_state", "sequence-classification": "logits"}

_NETWORK_SETTINGS = [
    f"sentence_{family}_config.json"
    for family in ("bert", "roberta", "distilbert", "camembert", "albert", "xlm-roberta", "xlnet")
]
# The last only changes how sentence-transformers batches.
_KNOWN_SETTINGS = (
    "max_seq_length",
    "do_lower_case",
    "transformer_task",
    "modality_config",
    "module_output_name",
    "unpad_inputs",
)
# transformers writes 1e30 for a tokenizer without a limit.
_NO_LIMIT = 2**31


def read_json(files: Files, path: str, default: Any = None) -> Any:
    """`default` stands for a file that may be missing."""
    if default is not None and path not in files.paths:
        return default
    try:
        content = json.loads(files.path(path).read_text("utf-8"))
    except (OSError, ValueError) as error:
        raise ModelError(f"{files.name}: cannot read {path}: {error}") from None
    if not isinstance(content, dict if default is None else type(default)):
        raise ModelError(f"{files.name}: {path} holds a JSON {type(content).__name__}, which has no meaning there")
    return content


@dataclass(frozen=True)
class Step:
    """An entry of modules.json, after the network."""

    kind: str
    folder: str
    settings: dict[str, Any]


class Recipe:
    def __init__(self, files: Files, default_task: Task) -> None:
        self.files = files
        modules = read_json(files, "modules.json", [])
        kinds = [self._kind_of(module) for module in modules]
        if kinds and kinds[0] != "Transformer":
            raise ModelError(f"{files.name} starts with a {kinds[0]} module, and only a Transformer is supported")
        self.folder: str = modules[0].get("path", "") if modules else ""
        """Of the network and its tokenizer."""
        folders = [module.get("path", "") for module in modules[1:]]
        self.steps = [
            Step(kind, folder, read_json(files, posixpath.join(folder, "config.json"), {}) if folder else {})
            for kind, folder in zip(kinds[1:], folders, strict=True)
        ]
        self.has_modules = bool(modules)
        self.config = read_json(files, self.in_folder("config.json"))
        self.tokenizer_config = read_json(files, self.in_folder("tokenizer_config.json"), {})
        self.model_settings = read_json(files, "config_sentence_transformers.json", {})
        found = [path for path in map(self.in_folder, _NETWORK_SETTINGS) if path in files.paths]
        self.network_settings = read_json(files, found[0]) if found else {}
        self.task: Task = self.network_settings.get(
            "transformer_task", "feature-extraction" if self.steps else default_task
        )
        self._check_network_settings()

    def in_folder(self, name: str) -> str:
        return posixpath.join(self.folder, name)

    def local_folder(self, paths: list[str]) -> Path:
        return self.files.fetch(paths) / self.folder

    def has_architecture(self, ending: str) -> bool:
        return any(name.endswith(ending) for name in self.config.get("architectures") or ())

    def max_length(self) -> int | None:
        if length := self.network_settings.get("max_seq_length"):
            return int(length)
        positions = self.config.get("max_position_embeddings", self.config.get("n_positions"))
        limits = self.tokenizer_config.get("model_max_length", self.tokenizer_config.get("max_len")), positions
        return min((int(limit) for limit in limits if limit and 0 < limit < _NO_LIMIT), default=None)

    def _kind_of(self, module: Any) -> str:
        name = module.get("type") if isinstance(module, dict) else module
        if not isinstance(module, dict) or not str(name).startswith("sentence_transformers."):
            raise ModelError(f"{self.files.name}: modules.json names {name}. Ferrule runs no code of a model's own")
        return str(name).rpartition(".")[2]

    def _check_network_settings(self) -> None:
        name, settings = self.files.name, self.network_settings
        if self.task not in OUTPUT_OF:
            raise ModelError(f"{name} has the transformer_task {self.task}. Supported are {' and '.join(OUTPUT_OF)}")
        if unknown := [key for key, value in settings.items() if value and key not in _KNOWN_SETTINGS]:
            raise ModelError(f"{name} sets {unknown[0]} for its Transformer module, which is not supported")
        plain = {"method": "forward", "method_output_name": OUTPUT_OF[self.task]}
        modalities = settings.get("modality_config", {"text": plain})
        has_template = "chat_template" in self.tokenizer_config or "chat_template.jinja" in self.files.paths
        if "message" in modalities or (has_template and not self.has_modules):
            raise ModelError(f"{name} passes its texts through a chat template, which is not supported")
        if modalities.get("text") != plain:
            raise ModelError(f"{name} has {modalities.get('text')} for text in modality_config. Supported is {plain}")
