"""The files of one model, in a folder or on the Hugging Face Hub."""

import os
import re
from collections.abc import Callable
from functools import partial
from pathlib import Path, PurePosixPath
from typing import Any, Literal, NamedTuple, Self

from tonnage.core.errors import InputError
from tonnage.core.hub import HubRepo
from tonnage.core.text_files import read_json_object, read_text

_REPO_ID = re.compile(r"(\w[\w.-]{0,95}/)?\w[\w.-]{0,95}", re.ASCII)
_OTHER_FORMATS = {".gguf": "GGUF", ".bin": "PyTorch pickle", ".pt": "PyTorch pickle", ".pth": "PyTorch pickle"}

# How the weight files' names begin, in the Hugging Face format and in Mistral's. A model may come in both.
WeightStem = Literal["model", "consolidated"]


class RemoteFile(NamedTuple):
    name: str
    read_start: Callable[[int], bytes | None]


class _Folder:
    is_reachable = True

    def __init__(self, path: Path) -> None:
        self._path = path

    def fetch(self, filename: str) -> Path | None:
        path = self._path / filename
        return path if os.path.isfile(path) else None

    cached = fetch

    def filenames(self) -> list[str]:
        return sorted(path.name for path in self._path.glob("[!.]*"))


class ModelFiles:
    def __init__(self, name: str, source: _Folder | HubRepo) -> None:
        self.name = name
        self._source = source

    @classmethod
    def open(
        cls,
        model: str,
        *,
        revision: str | None = None,
        download_dir: str | None = None,
        token: str | bool | None = None,
    ) -> Self:
        """`model` is a folder, a file in that folder, or a Hub id. Nothing is downloaded until it is asked for."""
        if not model.strip():
            raise InputError("the model's name is empty: give a Hugging Face id or a folder", "model")
        local = os.path.expanduser(model)
        if os.path.isdir(local):
            return cls(model, _Folder(Path(local)))
        if os.path.isfile(local):
            if not local.endswith((".json", ".safetensors")):
                raise InputError(f"{model} is a file: give a folder with config.json and .safetensors files", "model")
            return cls(model, _Folder(Path(local).parent))
        repo_id = model.strip().removeprefix("https://huggingface.co/").rstrip("/")
        if not _REPO_ID.fullmatch(repo_id) or "--" in repo_id or ".." in repo_id:
            raise InputError(f"there is no folder {model}, and it is not a Hugging Face id like org/name", "model")
        return cls(model, HubRepo(repo_id, revision, download_dir, token))

    def path(self, filename: str) -> Path | None:
        """Where the file is, downloaded if need be; None if the model has no such file."""
        found = self._source.fetch(filename)
        if found is None and filename in ("config.json", "params.json"):
            self._require_hub(filename)
        return found

    def text(self, filename: str) -> str | None:
        path = self.path(filename)
        return None if path is None else read_text(path)

    def json(self, filename: str) -> dict[str, Any] | None:
        path = self.path(filename)
        return None if path is None else read_json_object(path)

    def has_weights(self, stem: WeightStem) -> bool:
        """Downloads none of them."""
        if self.path(f"{stem}.safetensors.index.json") is not None:
            return True
        return any(_stem_of(name) == stem for name in self._source.filenames())

    def weight_sources(self, stem: WeightStem) -> list[Path | RemoteFile]:
        """The weight files where they are now, downloading none; an empty list unless all of them are there."""
        source = self._source
        names = self._indexed_filenames(stem) or [name for name in source.filenames() if _stem_of(name) == stem]
        if isinstance(source, HubRepo) and source.is_reachable:
            names = names or [f"{stem}.safetensors"]  # a mirror may not list its files
            return [source.cached(name) or RemoteFile(name, partial(source.read_start, name)) for name in names]
        paths: list[Path | RemoteFile] = [path for name in names if (path := source.cached(name))]
        return paths if len(paths) == len(names) else []

    def weight_paths(self, stem: WeightStem = "model") -> list[Path]:
        paths = []
        for filename in self._weight_filenames(stem):
            path = self.path(filename)
            if path is None:
                self._require_hub(filename)
                raise InputError(f"{self.name} lacks {filename}, a part of its weights: download the model again")
            paths.append(path)
        return paths

    def _indexed_filenames(self, stem: WeightStem) -> list[str]:
        index_name = f"{stem}.safetensors.index.json"
        if (index := self.json(index_name)) is None:
            return []
        shards = index.get("weight_map")
        if not isinstance(shards, dict) or not shards or not all(map(_is_inside, shards.values())):
            raise InputError(f"{self.path(index_name)}: weight_map should map each tensor to a file of this model")
        return sorted(set(shards.values()))

    def _weight_filenames(self, stem: WeightStem) -> list[str]:
        whole = f"{stem}.safetensors"
        if shards := self._indexed_filenames(stem):
            return shards
        if self.path(whole) is not None:
            return [whole]
        self._require_hub(whole)
        present = [name for name in self._source.filenames() if "/" not in name]
        if found := [name for name in present if _stem_of(name) == stem]:
            return found
        if stem == "consolidated" and self.has_weights("model"):
            raise InputError(f"{self.name} has no {whole}: leave out --load-format mistral", "load_format")
        if self.has_weights("consolidated"):
            raise InputError(f"{self.name} has only consolidated*.safetensors, which Tonnage reads for Mistral models")
        for suffix, kind in _OTHER_FORMATS.items():
            if any(name.endswith(suffix) for name in present):
                raise InputError(
                    f"{self.name} has its weights only as {kind} ({suffix}) files: use a safetensors copy of the model"
                )
        raise InputError(f"{self.name} has no .safetensors files; `--load-format dummy` runs it with random weights")

    def _require_hub(self, filename: str) -> None:
        if not self._source.is_reachable:
            raise InputError(
                f"{self.name} is not a folder, its {filename} is not cached, and the Hugging Face Hub cannot be "
                "reached: check the name, the connection and HF_HUB_OFFLINE"
            )


def _stem_of(filename: str) -> WeightStem | None:
    if "/" in filename or not filename.endswith(".safetensors"):
        return None
    return "consolidated" if filename.startswith("consolidated") else "model"


def _is_inside(filename: object) -> bool:
    return isinstance(filename, str) and not filename.startswith("/") and ".." not in PurePosixPath(filename).parts
