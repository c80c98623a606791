"""A model's files, in a folder or in a repository of the Hugging Face hub."""

from __future__ import annotations

import contextlib
import glob
import json
import os
import posixpath
import re
import warnings
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from ferrule._errors import ModelError
from ferrule._extras import needing_extra
from ferrule._onnx_file import OnnxFile

# Where exporters put the whole model in float, beside its quantized forms or its parts.
_MAIN_ONNX_FILES = ("model.onnx", "onnx/model.onnx")
# "folder/model.onnx" is a path even if nothing is there.
_FILE_SUFFIXES = (".onnx", ".ort", ".mlir", ".hir", ".mir", ".txt", ".pt", ".pt2", ".gguf", ".so", ".bc")
_MOST_FILES_SHOWN = 20


class Files:
    """The files under a local folder."""

    def __init__(self, name: str, paths: Iterable[str]) -> None:
        self.name = name
        self.paths = sorted(paths)
        """Relative, with forward slashes."""

    def fetch(self, paths: Iterable[str]) -> Path:
        """The folder in which these files then lie."""
        return Path(self.name)

    def path(self, path: str) -> Path:
        if path not in self.paths:
            alike = [each for each in self.paths if Path(each).suffix == Path(path).suffix]
            raise ModelError(f"{self.name} has no file {path}" + (f". It has:{self._listed(alike)}" if alike else ""))
        return self.fetch([path]) / path

    def onnx_files(self) -> list[str]:
        return [path for path in self.paths if path.endswith(".onnx")]

    def main_onnx_file(self) -> str | None:
        return next((path for path in _MAIN_ONNX_FILES if path in self.paths), None)

    def onnx_path(self, path: str | None = None) -> Path:
        """That ONNX file, or else the main or the only one, with its external data beside it."""
        choices = self.onnx_files()
        path = path or self.main_onnx_file()
        if not path and not choices:
            raise ModelError(
                f"{self.name} is a {'directory' if type(self) is Files else 'repository'} without an ONNX file. "
                "For PyTorch's weights, use ferrule.Embedder, ferrule.Reranker or ferrule.llm.load, "
                "or load the model and compile its torch.export.export"
            )
        if not path and len(choices) > 1:
            raise ModelError(f"{self.name} has {len(choices)} ONNX files. Name one of them:{self._listed(choices)}")
        return self._with_external_data(path or choices[0])

    def _with_external_data(self, path: str) -> Path:
        return self.path(path)

    def _listed(self, paths: list[str]) -> str:
        lines = [posixpath.join(self.name, path) for path in paths[:_MOST_FILES_SHOWN]]
        if len(paths) > _MOST_FILES_SHOWN:
            lines.append(f"and {len(paths) - _MOST_FILES_SHOWN} more")
        return "".join(f"\n  {line}" for line in lines)


class Repository(Files):
    """The files of a repository's latest commit. Each is downloaded once, into Hugging Face's own cache."""

    def __init__(self, name: str) -> None:
        with needing_extra("llm"):
            import huggingface_hub.constants
            import huggingface_hub.errors
        self._hub: Any = huggingface_hub
        self.name = name
        with self._explaining_errors():
            self._commit, paths = self._listing()
        super().__init__(name, paths)

    def fetch(self, paths: Iterable[str]) -> Path:
        folder = self._cache() / "snapshots" / self._commit
        with self._explaining_errors():
            for path in [path for path in paths if not (folder / path).exists()]:
                self._hub.hf_hub_download(self.name, path, revision=self._commit)
        return folder

    def _with_external_data(self, path: str) -> Path:
        model = self.path(path)
        for location in sorted(OnnxFile(model).external_files()):
            self.path(posixpath.normpath(posixpath.join(posixpath.dirname(path), location)))
        return model

    def _cache(self) -> Path:
        return Path(self._hub.constants.HF_HUB_CACHE, "--".join(["models", *self.name.split("/")])).expanduser()

    def _listing(self) -> tuple[str, list[str]]:
        """The list is kept for use without a network, since the files that happen to be cached would mislead: a
        quantized model could pass for the only one."""
        kept = self._cache() / "ferrule-files.json"
        try:
            info = self._hub.HfApi().model_info(self.name, timeout=self._hub.constants.HF_HUB_ETAG_TIMEOUT)
        except self._hub.errors.RepositoryNotFoundError:
            raise
        except Exception:  # Which errors a failed connection raises depends on the release of the hub's client.
            with contextlib.suppress(OSError, ValueError):
                commit, paths = json.loads(kept.read_text())
                return commit, paths
            if not (reference := self._cache() / "refs" / "main").exists():
                raise
            warnings.warn(f"the hub cannot be reached, so only the cached files of {self.name} are seen", stacklevel=2)
            commit = reference.read_text()
            return commit, list(_paths_under(self._cache() / "snapshots" / commit))
        listing = info.sha, [file.rfilename for file in info.siblings]
        with contextlib.suppress(OSError):  # The cache may be read-only.
            kept.parent.mkdir(parents=True, exist_ok=True)
            kept.write_text(json.dumps(listing))
        return listing

    @contextlib.contextmanager
    def _explaining_errors(self) -> Iterator[None]:
        errors, log_in = self._hub.errors, "log in with `hf auth login`, or set HF_TOKEN"
        try:
            yield
        except errors.GatedRepoError as error:
            page = f"{self._hub.constants.ENDPOINT}/{self.name}"
            raise ModelError(f"{self.name} is a gated model. Ask for access at {page}. Then {log_in}") from error
        except errors.RepositoryNotFoundError as error:
            raise ModelError(
                f"{self.name} is no file or folder, and the Hugging Face hub has no such model. "
                f"If it is private, {log_in}"
            ) from error
        except (errors.HfHubHTTPError, errors.HFValidationError) as error:
            raise ModelError(
                f"{self.name} is no file or folder, and the Hugging Face hub refuses it: {error}"
            ) from error
        except Exception as error:
            if isinstance(error, OSError) and error.filename:
                raise ModelError(f"{self.name} cannot be kept in Hugging Face's cache: {error}") from error
            raise ModelError(
                f"{self.name} is no file or folder, and is not in the cache. It cannot be downloaded, because the "
                f"Hugging Face hub cannot be reached over the network: {error}"
            ) from error


def _paths_under(folder: Path) -> Iterator[str]:
    """Leaves out hidden folders, such as git's."""
    return (path for path in glob.iglob("**", root_dir=folder, recursive=True) if (folder / path).is_file())  # noqa: PTH207


def hub_name(source: str | os.PathLike[str], suffix: str) -> tuple[str, str | None] | None:
    """The repository and the file of "owner/name" or "owner/name/path" + suffix, unless it could be a local path."""
    pattern = rf"((\w[\w.-]*)/\w[\w.-]*)(?:/(.+{re.escape(suffix)}))?"
    found = re.fullmatch(pattern, source) if isinstance(source, str) else None
    if not found or os.path.isdir(found[2]) or found[1].endswith(_FILE_SUFFIXES):  # noqa: PTH112
        return None
    return found[1], found[3]


def open_files(source: str | os.PathLike[str]) -> tuple[Files, str | None] | None:
    """The files of a hub name or a folder, and the ONNX file among them that `source` names. None for other paths."""
    if name := hub_name(source, ".onnx"):
        return Repository(name[0]), name[1]
    if os.path.isdir(source):  # noqa: PTH112 (Path.is_dir raises for a name that is too long)
        return Files(os.fsdecode(source), _paths_under(Path(os.fsdecode(source)))), None
    return None


def model_path(source: str | os.PathLike[str]) -> str:
    """The ONNX file that a hub name or a folder stands for. Any other path stays as it is."""
    found = open_files(source)
    return os.fsdecode(found[0].onnx_path(found[1]) if found else source)
