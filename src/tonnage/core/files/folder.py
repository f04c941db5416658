"""A local folder as a source of a model's files, with the methods of a `HubRepo`."""

import os
from collections.abc import Sequence
from pathlib import Path

from tonnage.core.errors import InputError


class Folder:
    """The files of one folder."""

    def __init__(self, path: Path) -> None:
        self._path = path

    def cached(self, filename: str) -> Path | None:
        path = self._path / filename
        if os.path.islink(path) and not os.path.exists(path):  # as in a snapshot that was copied without its blobs
            raise InputError(f"{path} is a link to a file that is gone: download the model again")
        return path if os.path.isfile(path) else None

    def has(self, filename: str) -> bool:
        return self.cached(filename) is not None

    def filenames(self) -> list[str]:
        """With the GGUF files of its subfolders, in which repositories keep each quantization of a large model."""
        paths = [*self._path.glob("[!.]*"), *self._path.glob("[!.]*/[!.]*.gguf")]
        return sorted(path.relative_to(self._path).as_posix() for path in paths)

    def fetch(self, filenames: Sequence[str]) -> list[Path | None]:
        return [self.cached(filename) for filename in filenames]


class LoneConfig(Folder):
    """A config under another name, such as `config (1).json`. The files beside it may be another model's."""

    def cached(self, filename: str) -> Path | None:
        return self._path if [filename] == self.filenames() else None

    def filenames(self) -> list[str]:
        return ["params.json" if self._path.name.startswith("params") else "config.json"]


class NoFiles(Folder):
    """What a model has besides a GGUF file that the user named. The files beside that may be another model's."""

    def __init__(self) -> None:
        super().__init__(Path())

    def cached(self, filename: str) -> Path | None:
        return None

    def filenames(self) -> list[str]:
        return []
