"""Translates the flags of the start that failed into Tonnage's."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import Any

from tonnage.config.engine_args import REFUSED_FLAGS, EngineArgs
from tonnage.config.plan_flags import without_refused
from tonnage.config.server_args import ServerArgs
from tonnage.core.errors import InputError
from tonnage.doctor.log.given_flags import UNREADABLE

_ENGINE_FLAGS = {each.name for each in fields(EngineArgs)}
_SERVER_FLAGS = {each.name for each in fields(ServerArgs)}
_KV_TYPES = ("fp8", "fp8_e4m3", "fp8_e5m2")  # without any other, the cache only gets more exact
_SNAPSHOT = re.compile(r"models--.*[/\\]snapshots[/\\]([0-9a-f]{40})\b")


@dataclass(frozen=True)
class Launch:
    """The model and flags of the start that failed, sorted by whether `tonnage serve` takes them."""

    model: str
    flags: dict[str, Any]  # those that `tonnage serve` takes
    refused: list[str]  # the names of those that it does not
    unreadable: list[str]  # and of those whose values the log does not show in full

    def engine_args(self) -> EngineArgs:
        """For planning. The adapters' files may be on another machine, so only their slots count."""
        flags = {name: value for name, value in self.flags.items() if name in _ENGINE_FLAGS}
        if adapters := flags.pop("lora_modules", None):
            flags = {"enable_lora": True, "max_loras": len(adapters)} | flags
        return EngineArgs(model=self.model, **flags)


def read_launch(model: str, logged_model: str | None, given: Mapping[str, Any]) -> Launch | None:
    """None if Tonnage refuses a flag that makes the model what it is. `logged_model` is as the log spells it."""
    unreadable = [name for name, value in given.items() if _is_unreadable(value)]
    flags = {name: value for name, value in given.items() if name not in unreadable}
    for name in ("tokenizer", "served_model_name"):  # the header fills these in
        if flags.get(name) in (logged_model, [logged_model]):
            flags.pop(name, None)
    if flags.get("kv_cache_dtype") not in _KV_TYPES:
        flags.pop("kv_cache_dtype", None)
    if not flags.keys() & {"enable_lora", "lora_modules"}:
        flags = {name: value for name, value in flags.items() if name not in ("max_loras", "max_lora_rank")}
    if (snapshot := _SNAPSHOT.search(logged_model or "")) and model != logged_model:
        flags["revision"] = snapshot[1]

    def check(kept: dict[str, Any]) -> dict[str, Any]:
        EngineArgs(model=model, **{name: value for name, value in kept.items() if name in _ENGINE_FLAGS})
        ServerArgs(**{name: value for name, value in kept.items() if name in _SERVER_FLAGS})
        return kept

    refusals: dict[str, str] = {}
    try:
        kept = without_refused(check, flags, refusals)
    except (InputError, TypeError):  # the second, for a list where a word belongs
        return None
    # A refused flag that was kept has a value that asks for nothing.
    taken = {name: value for name, value in kept.items() if name not in REFUSED_FLAGS}
    return Launch(model, taken, list(refusals), unreadable)


def _is_unreadable(value: Any) -> bool:
    if isinstance(value, list | dict):
        return any(map(_is_unreadable, value.values() if isinstance(value, dict) else value))
    return value is UNREADABLE
