"""A model's config, read through accessors that name the key when a value is wrong."""

import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from typing import Any, NoReturn

from tonnage.core.errors import InputError

_UNIMPLEMENTED = "Tonnage does not implement it, and results would be wrong without it"


class UnknownArchitectureError(InputError):
    """No family implements this architecture or model type. `plan` may still estimate the model."""


@dataclass(frozen=True)
class Config:
    """A JSON config with typed accessors, whose errors name the file and the key. A null counts as absent."""

    values: Mapping[str, Any]
    origin: str  # where the values come from, for messages
    overridable: bool = False  # whether --hf-overrides reaches them
    error_type: type[InputError] = InputError

    def has(self, key: str) -> bool:
        return self.values.get(key) is not None

    def get_int(self, key: str, default: int | None = None, *, minimum: int = 1, maximum: int = 2**31 - 1) -> int:
        value = self.get_float(key, default, positive=False)
        if value != int(value) or not minimum <= value <= maximum:
            self.refuse(key, f"should be a whole number from {minimum} to {maximum:,}")
        return int(value)

    def get_float(self, key: str, default: float | None = None, *, positive: bool = True) -> float:
        value = self._get(key, default)
        try:
            number = math.nan if isinstance(value, bool) else float(value)  # people quote numbers, as in "1e6"
        except (TypeError, ValueError, OverflowError):
            number = math.nan
        if not math.isfinite(number) or (positive and number <= 0):
            self.refuse(key, "should be a number above zero" if positive else "should be a number")
        if number and not 1e-30 < abs(number) < 1e30:
            self.refuse(key, "is out of range for 32-bit arithmetic")
        return number

    def get_bool(self, key: str, default: bool) -> bool:
        value = self._get(key, default)
        if value not in (True, False):
            self.refuse(key, "should be true or false")
        return bool(value)

    def get_choice(self, key: str, known: Mapping[str, Any], default: str | None = None) -> Any:
        """What `known` maps the value to."""
        value = self._get(key, default)
        if not isinstance(value, str) or value not in known:
            self.refuse(key, f"Tonnage supports {', '.join(known)}")
        return known[value]

    def get_section(self, key: str) -> "Config":
        """A nested object; an empty one if it is absent."""
        value = self._get(key, {})
        if not isinstance(value, Mapping):
            self.refuse(key, "should be an object")
        return replace(self, values=value, origin=f"{self.origin}, {key}")

    def get_list(self, key: str, length: int | None = None) -> "Config":
        """A list, as an object whose keys are `key[0]`, `key[1]` and so on. An absent list is empty."""
        value = self._get(key, None if length else [])
        if not isinstance(value, list | tuple) or length not in (None, len(value)):
            self.refuse(key, "should be a list" + (f" of {length} entries" if length else ""))
        return replace(self, values={f"{key}[{index}]": entry for index, entry in enumerate(value)})

    def first_key(self, *keys: str) -> str:
        """The first of a setting's names that is present; the last if none is."""
        return next((key for key in keys if self.has(key)), keys[-1])

    def with_defaults(self, /, **defaults: Any) -> "Config":
        """With values for the keys that are left out. A stated null stays, since it turns a feature off."""
        return replace(self, values={**defaults, **self.values})

    def overriding(self, /, **values: Any) -> "Config":
        return replace(self, values={**self.values, **values})

    def raising(self, error_type: type[InputError]) -> "Config":
        """The same config, whose refusals are of a type that a caller can catch."""
        return replace(self, error_type=error_type)

    def require_unset(self, *keys: str) -> None:
        """For features that would change the results, and that Tonnage lacks."""
        for key in keys:
            if self.values.get(key):
                self.refuse(key, _UNIMPLEMENTED)

    def require_only(self, known: Collection[str], reason: str = _UNIMPLEMENTED) -> None:
        """Refuses any other key that is switched on."""
        for key, value in self.values.items():
            if value and key not in known:
                self.refuse(key, reason)

    def require_usual(self, usual: Mapping[str, object], reason: str = _UNIMPLEMENTED) -> None:
        """Each of these keys is absent, empty, or has the value at which it does nothing."""
        for key, value in usual.items():
            if self.values.get(key) not in (value, None, [], {}):
                self.refuse(key, reason)

    def require_on(self, *keys: str) -> None:
        for key in keys:
            if not self.get_bool(key, True):
                self.refuse(key, "Tonnage implements only models that have it on")

    def refuse(self, key: str, reason: str) -> NoReturn:
        raise self.error_type(f"{self.origin}: {key} is {self.values.get(key)!r:.200}; {reason}", key)

    def _get(self, key: str, default: Any) -> Any:
        if self.has(key):
            return self.values[key]
        if default is None:
            otherwise = ", or with --hf-overrides" if self.overridable else ""
            raise self.error_type(f"{self.origin} lacks {key}; add it there{otherwise}", key)
        return default
