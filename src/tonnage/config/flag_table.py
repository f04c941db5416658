"""The three kinds of flag, as dataclass fields: those that work, those that mean nothing here, and those refused."""

import argparse
import reprlib
from dataclasses import dataclass, field
from typing import Any, Literal

from tonnage.config import flag_values as values
from tonnage.core.errors import InputError

Takes = Literal["one", "nothing", "several", "optional"]


@dataclass(frozen=True)
class Flag:
    read: values.Reader | None = None  # None where the value is never looked at
    meaning: str = argparse.SUPPRESS
    aliases: tuple[str, ...] = ()
    takes: Takes = "one"  # how many words follow it on a command line
    refusal: str | None = None
    harmless: tuple[str, ...] = ()  # values that ask for nothing, and so pass in silence

    def check(self, name: str, value: Any) -> Any:
        """The value in its one spelling, or an error that names the flag."""
        shown = f"{flag_name(name)} {reprlib.repr(value)}"
        if self.refusal is not None and self.asks_for_something(value):
            raise InputError(f"{flag_name(name) if value is True else shown} is not supported: {self.refusal}", name)
        try:
            return value if self.read is None else self.read(value)
        except ValueError as error:
            raise InputError(f"{shown}: {error}", name) from None

    def asks_for_something(self, value: Any) -> bool:
        words = value if isinstance(value, list) else [value]
        return any(str(word).lower() not in ("none", "false", "", "{}", *self.harmless) for word in words)

    def add_to(self, group: "argparse._ArgumentGroup", name: str) -> None:
        """Values stay as they were typed, since the dataclass reads them; a flag that is left out stays None."""
        if flag_name(name) in group._option_string_actions:  # a wrapper's parser may have one of vLLM's server flags
            return
        shape: dict[str, Any] = {"metavar": _METAVARS.get(self.read, "VALUE")}
        if self.takes == "nothing":
            shape = {"action": argparse.BooleanOptionalAction}
        elif self.takes == "several":
            shape["nargs"] = "+"
        elif self.takes == "optional":
            shape |= {"nargs": "?", "const": True}
        group.add_argument(flag_name(name), *self.aliases, dest=name, help=self.meaning, **shape)


_METAVARS: dict[values.Reader | None, str] = {
    values.size: "SIZE",
    values.positive_size: "N",
    values.context_length: "N",
    values.count_or_all: "N",
    values.integer: "N",
    values.json_object: "JSON",
    values.media_limits: "JSON",
    values.speculation: "JSON",
    values.structured_outputs: "JSON",
    values.names: "NAME",
    values.adapters: "NAME=PATH",
}
_TAKES: dict[values.Reader, Takes] = {
    values.switch: "nothing",
    values.names: "several",
    values.adapters: "several",
    values.token: "optional",
}


def flag_name(name: str) -> str:
    return "--" + name.replace("_", "-")


def flag(read: values.Reader, default: Any, meaning: str, *aliases: str) -> Any:
    shown = meaning if default is None or default is False else f"{meaning} ({default})"
    return field(default=default, metadata={"flag": Flag(read, shown, aliases, _TAKES.get(read, "one"))})


def ignored(*aliases: str, takes: Takes = "one", read: values.Reader | None = None) -> Any:
    """`read` refuses the values that cannot be ignored."""
    entry = Flag(read, aliases=aliases, takes=takes, harmless=("auto",))
    return field(default=None, repr=False, metadata={"flag": entry})


def refused(why: str, *aliases: str, takes: Takes = "one", harmless: tuple[str, ...] = ()) -> Any:
    entry = Flag(aliases=aliases, takes=takes, refusal=why, harmless=harmless)
    return field(default=None, repr=False, metadata={"flag": entry})
