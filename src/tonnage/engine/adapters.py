"""From a request's adapter to one that is checked and known by its content."""

import os
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import NamedTuple

from tonnage.core.errors import InputError
from tonnage.core.jobs import Adapter
from tonnage.core.lora_request import LoRARequest
from tonnage.core.model_files import ModelFiles
from tonnage.models.peft import read_adapter
from tonnage.models.spec import ModelSpec

MOST_ADAPTERS = 4096  # that are remembered, or that a server knows by name


class _Checked(NamedTuple):
    adapter: Adapter
    paths: tuple[Path, ...]
    stamps: list[tuple[int, ...]] | None


class AdapterChecker:
    """Any thread may use it."""

    def __init__(self, spec: ModelSpec, open_files: Callable[[str], ModelFiles], listed: Iterable[LoRARequest]) -> None:
        """The `listed` ones are checked at once."""
        self._spec, self._open_files = spec, open_files
        self._checked: dict[str, _Checked] = {}
        for request in listed:
            self.check(request)

    def check(self, request: LoRARequest) -> Adapter:
        """Files are read only when they have changed. An adapter whose files are gone runs while it keeps its slot."""
        if not isinstance(request, LoRARequest) or not isinstance(request.path, str | os.PathLike) or not request.path:
            raise InputError("lora_request must be a LoRARequest with a lora_path", "lora_request")
        path = os.fspath(request.path)
        checked = self._checked.get(path)
        if checked is None or _stamps(checked.paths) not in (None, checked.stamps):
            if len(self._checked) >= MOST_ADAPTERS:
                self._checked = {}
            checked = self._checked[path] = self._read(path)
        return checked.adapter

    def _read(self, path: str) -> _Checked:
        stored, slots = read_adapter(self._open_files(path), self._spec), self._spec.adapter_slots
        if slots and stored.rank > slots.rank:
            raise InputError(
                f"{path} has rank {stored.rank}, and the plan has room for {slots.rank}: "
                f"start with --max-lora-rank {stored.rank}",
                "lora_request",
            )
        stamps = _stamps(stored.paths)  # first, so that a change during the digest is seen next time
        return _Checked(Adapter(os.path.abspath(stored.paths[0].parent), stored.digest()), stored.paths, stamps)


def _stamps(paths: Iterable[Path]) -> list[tuple[int, ...]] | None:
    try:
        return [(stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns) for stat in map(os.stat, paths)]
    except OSError:
        return None
