"""Text that came from a user, a config or a log, made safe for a terminal and for a shell."""

import shlex
import textwrap
from collections.abc import Iterable

COLUMNS = 80


def printable(text: str) -> str:
    """Without escape codes, line breaks or marks that reverse the direction of writing."""
    return "".join(character if character.isprintable() else "?" for character in text)


def wrapped(text: str, first: str = "", rest: str | None = None) -> list[str]:
    """Flags and paths are never broken."""
    rest = " " * len(first) if rest is None else rest
    return textwrap.wrap(
        printable(text),
        COLUMNS,
        initial_indent=first,
        subsequent_indent=rest,
        break_long_words=False,
        break_on_hyphens=False,
    )


def shell_word(word: str) -> str:
    return shlex.quote(printable(word))


def model_word(model: str) -> str:
    """A name that begins with a dash would be read as a flag."""
    return shell_word(f"./{model}" if model.startswith("-") else model)


def command_lines(words: Iterable[str], indent: str = "  ") -> list[str]:
    """Quoted words, on as many lines as they need. Lines break only before a flag."""
    groups: list[str] = []
    for word in words:
        if groups and not word.startswith("--"):
            groups[-1] += f" {word}"
        else:
            groups.append(word)
    lines = [indent + groups[0]]
    for group in groups[1:]:
        if len(lines[-1]) + len(group) + 3 <= COLUMNS:
            lines[-1] += f" {group}"
        else:
            lines[-1] += " \\"
            lines.append(f"{indent}  {group}")
    return lines
