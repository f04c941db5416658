"""An argument parser with vLLM's conventions, so that a line written for `vllm serve` works unchanged."""

import argparse
import difflib
import json
import logging
import re
from collections import Counter
from collections.abc import Sequence
from typing import Any, NoReturn

from tonnage.config.flag_values import SWITCH_WORDS, json_object
from tonnage.core.errors import InputError

logger = logging.getLogger("tonnage")

_FLAG = re.compile(r"(--?[A-Za-z][\w-]*)(?:\.([^=\s]+))?(?:=(.*))?", re.DOTALL)


class FlagParser(argparse.ArgumentParser):
    """An `ArgumentParser` with vLLM's conventions.

    Underscores equal dashes, a prefix names a flag, a switch may take a value, and JSON takes dotted keys.
    """

    def __init__(self, command: str, description: str) -> None:
        super().__init__(f"tonnage {command}", "%(prog)s MODEL [flags]", description, allow_abbrev=False)
        self.prefix_ranks: dict[str, int] = {}  # by a flag's dest: `Flag.prefix_rank`

    def error(self, message: str) -> NoReturn:
        raise InputError(f"{message.removeprefix('argument ')} (see `{self.prog} --help`)")

    def parse_flags(self, words: Sequence[str]) -> argparse.Namespace:
        """Only what the words set; a flag that they leave out is not in the result."""
        parsed = self.parse_args(self.canonical(words))
        return argparse.Namespace(**{name: value for name, value in vars(parsed).items() if value is not None})

    def resolve(self, name: str) -> tuple[str, argparse.Action]:
        """The flag that `name` means, in full."""
        known, meanings = self._option_string_actions, self._meanings(name)
        if len(meanings) == 1:
            return meanings[0], known[meanings[0]]
        name = name.replace("_", "-")
        if meanings:
            self.error(f"{name} could mean {', '.join(meanings[:5])}{' or others' if meanings[5:] else ''}")
        close = difflib.get_close_matches(name, known, 1, cutoff=0.75)
        self.error(f"there is no flag {name}" + (f": did you mean {close[0]}?" if close else ""))

    def _meanings(self, typed: str) -> list[str]:
        known, name = self._option_string_actions, typed.replace("_", "-")
        twins = (re.sub("^--disable-", "--no-enable-", name), re.sub("^--enable-", "--no-disable-", name))
        for option in (typed, name, *twins):
            if option in known:
                return [option]
        longer = [option for option in known if name.startswith("--") and option.startswith(name)]
        ranks = {option: self.prefix_ranks.get(known[option].dest, 0) for option in longer}
        return [option for option in longer if ranks[option] == min(ranks.values())]

    def canonical(self, words: Sequence[str], *, keep_unknown: bool = False) -> list[str]:
        """The same command line, in the forms that argparse reads."""
        result: list[str] = []
        seen: Counter[str] = Counter()
        keys: dict[str, list[tuple[str, str]]] = {}  # each JSON flag's dotted keys, with their values
        last_value: dict[str, str] = {}
        queue = [re.sub(r"^-O(\d)$", r"-O=\1", word) for word in reversed(words)]
        while queue and queue[-1] != "--":
            word = queue.pop()
            match = _FLAG.fullmatch(word)
            if match is None or (keep_unknown and not self._meanings(match[1])):
                result.append(word)
                continue
            (name, action), path, value = self.resolve(match[1]), match[2], match[3]
            if path is not None:
                if value is None and not queue:
                    self.error(f"{word} needs a value")
                keys.setdefault(name, []).append((path, queue.pop() if value is None else value))
                continue
            if not isinstance(action, argparse._AppendAction | argparse._CountAction):
                seen[action.option_strings[0]] += 1
            if isinstance(action, argparse.BooleanOptionalAction):
                if value is None and queue and queue[-1].lower() in ("true", "false"):
                    value = queue.pop()
                result.append(self._switch(name, action, value))
            else:
                last_value[name] = value or (queue[-1] if queue else "")
                result.append(name if value is None else f"{name}={value}")
        if repeated := [name for name, count in seen.items() if count > 1]:
            logger.warning("Given more than once, so the last value is used: %s", ", ".join(repeated))
        merged = [f"{name}={self._merged(name, last_value.get(name, '{}'), keys[name])}" for name in keys]
        return [*result, *merged, *reversed(queue)]

    def _switch(self, name: str, action: argparse.Action, value: str | None) -> str:
        if value is not None and value.lower() not in SWITCH_WORDS:
            self.error(f"{name} takes true or false, not {value!r}")
        if value is None or SWITCH_WORDS[value.lower()]:
            return name
        on, off = action.option_strings[:2]
        return on if name == off else off

    def _merged(self, name: str, whole: str, keys: list[tuple[str, str]]) -> str:
        try:
            target = json_object(whole)
        except ValueError as error:
            self.error(f"{name}: {error}")
        for path, text in keys:
            _set_path(target, path, text)
        return json.dumps(target)


def _set_path(target: dict[str, Any], path: str, text: str) -> None:
    """`a.b` sets a nested key; `a.b+` appends comma-separated items to a list."""
    *parents, key = path.split(".")
    for parent in parents:
        if not isinstance(target.get(parent), dict):
            target[parent] = {}
        target = target[parent]
    if key.endswith("+"):
        earlier = target.get(key[:-1])
        target[key[:-1]] = [*(earlier if isinstance(earlier, list) else ()), *map(_json_or_text, text.split(","))]
    else:
        target[key] = _json_or_text(text)


def _json_or_text(text: str) -> Any:
    try:
        return json.loads(text.lower() if text in ("True", "False") else text)
    except ValueError:
        return text
