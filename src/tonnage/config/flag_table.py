"""The flag table: a dataclass in which each field declares one flag, with its default, help, reader and check.

`flag` and `plan_flag` declare flags that work. `ignored` declares those that tune vLLM's own machinery, `lacking` those
of a missing feature that changes no reply, and `refused` the rest. The field's name gives the command-line flag, the
YAML key and the Python keyword.
"""

import argparse
import reprlib
from collections.abc import Callable, Mapping
from dataclasses import MISSING, dataclass, field, fields
from typing import Any, Literal, NamedTuple

from tonnage.config import flag_values as values
from tonnage.core.errors import InputError

Takes = Literal["one", "nothing", "several", "optional"]
Status = Literal["works", "ignored", "lacking", "refused"]


class Constraint(NamedTuple):
    """A condition on a flag's value, once it has been read."""

    wanted: str  # completes "--flag must be ..."
    holds: Callable[[Any], bool]


@dataclass(frozen=True)
class Flag:
    """One entry of a flag table: how the flag is parsed, shown and checked."""

    read: values.Reader | None = None  # None where the value is never looked at
    help: str = argparse.SUPPRESS
    aliases: tuple[str, ...] = ()
    takes: Takes = "one"  # how many words follow it on a command line
    metavar: str = "VALUE"
    must_be: Constraint | None = None
    affects_plan: bool = False
    status: Status = "works"
    reason: str = ""  # the feature that is lacking, or what to do in place of a refused flag
    harmless: tuple[str, ...] = ()  # values that ask for nothing, and so pass in silence
    rare: bool = False

    @property
    def prefix_rank(self) -> int:
        """A prefix that fits several flags names the one of lowest rank: common before rare, then working first."""
        return 2 * self.rare + (self.status != "works")

    def check(self, name: str, value: Any) -> Any:
        """Returns the value in its canonical form, or raises an error that names the flag."""
        shown = f"{flag_name(name)} {reprlib.repr(value)}"
        if self.status == "refused" and self.asks_for_something(value):
            raise InputError(f"{flag_name(name) if value is True else shown} is not supported: {self.reason}", name)
        try:
            value = value if self.read is None else self.read(value)
        except ValueError as error:
            raise InputError(f"{shown}: {error}", name) from None
        if self.must_be and not self.must_be.holds(value):
            raise InputError(f"{flag_name(name)} must be {self.must_be.wanted}, not {value!r}", name)
        return value

    def asks_for_something(self, value: Any) -> bool:
        words = value if isinstance(value, list) else [value]
        return any(str(word).lower() not in ("none", "false", "", "{}", "[]", *self.harmless) for word in words)

    def add_to(self, group: "argparse._ArgumentGroup", name: str, *, hidden: bool = False) -> None:
        """Values stay as they were typed, since the dataclass reads them; a flag that is left out stays None."""
        if flag_name(name) in group._option_string_actions:  # a wrapper's parser may have one of vLLM's server flags
            return
        shape: dict[str, Any] = {"metavar": self.metavar}
        if self.takes == "nothing":
            shape = {"action": argparse.BooleanOptionalAction}
        elif self.takes == "several":
            shape["nargs"] = "+"
        elif self.takes == "optional":
            shape |= {"nargs": "?", "const": True}
        shown = argparse.SUPPRESS if hidden else self.help
        aliases = [alias for alias in self.aliases if alias not in group._option_string_actions]
        group.add_argument(flag_name(name), *aliases, dest=name, help=shown, **shape)


_METAVARS: dict[values.Reader, str] = {
    values.text: "NAME",
    values.optional_word: "NAME",
    values.token: "TOKEN",
    values.number: "NUMBER",
    values.fraction: "FRACTION",
    values.size: "SIZE",
    values.positive_size: "N",
    values.context_length: "N",
    values.count_or_all: "N",
    values.integer: "N",
    values.seconds: "SECONDS",
    values.json_object: "JSON",
    values.reasoning: "JSON",
    values.json_strings: "JSON",
    values.logging_config: "JSON",
    values.media_limits: "JSON",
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
    """`--max-model-len` for `max_model_len`."""
    return "--" + name.replace("_", "-")


def _metavar(read: values.Reader) -> str:
    if not isinstance(read, values.OneOf):
        return _METAVARS.get(read, "NAME")
    choices = ",".join(read.words)
    return f"{{{choices}}}" if len(choices) <= 40 else "NAME"


# Declaring a flag.


def flag(
    read: values.Reader,
    default: Any,
    help: str,
    *aliases: str,
    metavar: str | None = None,
    must_be: Constraint | None = None,
    secret: bool = False,
    affects_plan: bool = False,
    rare: bool = False,
) -> Any:
    """A flag that works. The help gains its default, if that is a number or a word. A secret is left out of `repr`."""
    if isinstance(default, int | float | str) and default is not False and default != "":
        help = f"{help} ({default})"
    metavar = metavar or _metavar(read)
    metadata = {"flag": Flag(read, help, aliases, _TAKES.get(read, "one"), metavar, must_be, affects_plan, rare=rare)}
    if isinstance(default, dict):
        return field(default_factory=default.copy, repr=not secret, metadata=metadata)
    return field(default=default, repr=not secret, metadata=metadata)


def plan_flag(read: values.Reader, default: Any, help: str, *aliases: str, **options: Any) -> Any:
    """A flag that the plan depends on. A wrong value of any other stops `serve`, but not `plan` or `doctor`."""
    return flag(read, default, help, *aliases, affects_plan=True, **options)


def ignored(*aliases: str, **options: Any) -> Any:
    """A flag that tunes vLLM's own machinery. It is accepted with a warning. Keywords are fields of `Flag`."""
    return _inactive(Flag(aliases=aliases, status="ignored", harmless=("auto",), **options))


def lacking(feature: str, *aliases: str, harmless: tuple[str, ...] = ("auto",), **options: Any) -> Any:
    """A flag of a feature that Tonnage lacks, and whose absence changes no reply. The warning names the feature."""
    return _inactive(Flag(aliases=aliases, status="lacking", reason=feature, harmless=harmless, **options))


def refused(instead: str, *aliases: str, **options: Any) -> Any:
    """A flag that is an error, unless its value asks for nothing."""
    return _inactive(Flag(aliases=aliases, status="refused", reason=instead, **options))


def _inactive(entry: Flag) -> Any:
    return field(default=None, repr=False, metadata={"flag": entry})


# Using a table.


def flags_of(table: Any) -> dict[str, Flag]:
    """The flags of a table's class or instance, by their fields' names."""
    return {each.name: each.metadata["flag"] for each in fields(table) if "flag" in each.metadata}


def add_flags(
    table: type, parser: argparse.ArgumentParser, sections: Mapping[str, str], *, hidden: bool = False
) -> None:
    """Adds a table's flags to a parser. `sections` has the titles in --help, by the first flag under each."""
    group = parser.add_argument_group()
    for name, entry in flags_of(table).items():
        if name in sections:
            group = parser.add_argument_group(sections[name])
        entry.add_to(group, name, hidden=hidden)


def parsed_values(table: type, args: argparse.Namespace) -> dict[str, Any]:
    """The keywords for a table's class, from what a parser returned."""
    return {name: getattr(args, name) for name in flags_of(table) if hasattr(args, name)}


def check_flags(args: Any) -> None:
    """Replaces each value of a table's instance with its canonical form, and None with the default."""
    for each in fields(args):
        if "flag" not in each.metadata:
            continue
        value = getattr(args, each.name)
        if value is None:
            value = each.default if each.default_factory is MISSING else each.default_factory()
        else:
            value = each.metadata["flag"].check(each.name, value)
        object.__setattr__(args, each.name, value)  # the instance may be frozen
