"""config.json, with the user's overrides, read through accessors that name the key when a value is wrong."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NoReturn

from tonnage.core.errors import InputError
from tonnage.core.model_files import ModelFiles
from tonnage.core.options import Options


@dataclass(frozen=True)
class Config:
    """A null value counts as an absent one."""

    values: Mapping[str, Any]
    origin: str  # where the values come from, for messages

    def has(self, key: str) -> bool:
        return self.values.get(key) is not None

    def count(self, key: str, default: int | None = None, *, least: int = 1, most: int = 2**31 - 1) -> int:
        value = self.number(key, default, positive=False)
        if value != int(value) or not least <= value <= most:
            self.refuse(key, f"should be a whole number from {least} to {most:,}")
        return int(value)

    def number(self, key: str, default: float | None = None, *, positive: bool = True) -> float:
        value = self._get(key, default)
        try:
            number = math.nan if isinstance(value, bool) else float(value)  # people quote numbers, as in "1e6"
        except (TypeError, ValueError, OverflowError):
            number = math.nan
        if not math.isfinite(number) or (positive and number <= 0):
            self.refuse(key, "should be a number above zero" if positive else "should be a number")
        return number

    def flag(self, key: str, default: bool) -> bool:
        value = self._get(key, default)
        if value not in (True, False):
            self.refuse(key, "should be true or false")
        return bool(value)

    def choice(self, key: str, known: Mapping[str, Any], default: str | None = None) -> Any:
        """What `known` maps the value to."""
        value = self._get(key, default)
        if not isinstance(value, str) or value not in known:
            self.refuse(key, f"Tonnage supports {', '.join(known)}")
        return known[value]

    def section(self, key: str) -> "Config":
        """A nested object; an empty one if it is absent."""
        value = self._get(key, {})
        if not isinstance(value, Mapping):
            self.refuse(key, "should be an object")
        return Config(value, f"{self.origin}, {key}")

    def refuse(self, key: str, reason: str) -> NoReturn:
        raise InputError(f"{self.origin}: {key} is {self.values.get(key)!r:.200}; {reason}", key)

    def _get(self, key: str, default: Any) -> Any:
        if self.has(key):
            return self.values[key]
        if default is None:
            raise InputError(f"{self.origin} lacks {key}; add it there, or with --hf-overrides", key)
        return default


def load_config(files: ModelFiles, options: Options) -> Config:
    values = files.json("config.json")
    if values is None:
        raise InputError(f"{files.name} has no config.json, so it is not a model in the Hugging Face format", "model")
    return Config(_merged(values, options.hf_overrides), f"config.json of {files.name}")


def _merged(values: Mapping[str, Any], overrides: Mapping[str, Any]) -> dict[str, Any]:
    """As in vLLM, an override replaces its key's whole value, but reaches into a nested config."""
    merged = dict(values)
    for key, value in overrides.items():
        nested = key.endswith("_config") and isinstance(value, Mapping) and isinstance(merged.get(key), Mapping)
        merged[key] = _merged(merged[key], value) if nested else value
    return merged
