"""Checks a request's LoRA adapter against the model, and identifies it by its files' content."""

import os
from collections.abc import Callable, Iterable
from typing import NamedTuple

from tonnage.core.api.lora_request import LoRARequest
from tonnage.core.errors import InputError
from tonnage.core.files.file_versions import FileVersion
from tonnage.core.files.model_files import ModelFiles
from tonnage.core.sequences import Adapter
from tonnage.models.peft import read_adapter
from tonnage.spec.model import ModelSpec

MAX_ADAPTERS = 4096  # that are remembered, or that a server knows by name


class _Checked(NamedTuple):
    adapter: Adapter
    version: FileVersion


class AdapterChecker:
    """The cache of adapters that have been checked. Safe to use from several threads."""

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
        if checked is None or checked.version.is_replaced():
            if len(self._checked) >= MAX_ADAPTERS:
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
        folder = os.path.abspath(stored.version.paths[0].parent)
        return _Checked(Adapter(folder, stored.digest()), stored.version)
