"""Log patterns: how a fragment of an engine's message is written down, and found in a log.

Fragments and logs are compared once squeezed: in lower case, and without spaces, line breaks, quotes or the marks that
Markdown eats. So a message still matches after it was wrapped, even within a word.
"""

import re
import string
from dataclasses import dataclass
from enum import IntEnum
from functools import cached_property

Version = tuple[int, ...]
EARLIEST: Version = (0,)
LATEST: Version = (99,)

# Marks where a line break or a space stood between two numbers, which squeezing would run together.
_BREAK, _GAP = "|", "~"
_KEPT = (string.ascii_letters + string.digits + "()/=,.:;-\n" + _BREAK + _GAP).encode()
_DROPPED = bytes(set(range(256)) - set(_KEPT))
_LOWER = bytes.maketrans(string.ascii_uppercase.encode(), string.ascii_lowercase.encode())
# A number, in squeezed text. At a fragment's end no word bounds it, so it must not run on into the next line's time.
_WITHIN = r"-?\d[\d,.|~]{0,24}?"
_AT_END = r"-?(?:\d{1,3}(?:[,~]\d{3}){1,4}(?![\d:-])|\d{1,18}(?:\.\d{1,18})?)"
_GIB_IN_UNIT = {"bytes": 2**-30, "kib": 2**-20, "mib": 2**-10, "gib": 1.0, "gb": 1.0, "tib": 2.0**10}


def squeeze(text: str, *, keep_lines: bool = False) -> str:
    if keep_lines:
        text = re.sub(r" (?<=\d )[ \t]{0,200}(?=\d)", _GAP, text.replace(_BREAK, "").replace(_GAP, ""))
    kept = text.encode("ascii", "ignore").translate(_LOWER, _DROPPED + (b"" if keep_lines else b"\n")).decode()
    # A line of nothing but digits is the end of a number that was wrapped.
    return re.sub(r"\n(?<=\d\n)(?=\n{0,20}[\d-])(?!\d{1,9}\n)", _BREAK + "\n", kept) if keep_lines else kept


class Phase(IntEnum):
    """How far an engine's start-up has come."""

    LOADING = 1
    PROFILING = 2
    ALLOCATING = 3
    CAPTURING = 4
    SERVING = 5


@dataclass(frozen=True)
class LogPattern:
    """A fragment of an engine's log message, and what a match of it tells.

    In `text`, `{name}` is a number, `{name:size}` one with a unit, `{*}` a few words, and `[a|b]` a choice.
    """

    text: str
    failure: str | None = None  # a kind of finding, or a failure whose kind depends on the phase
    sign: str | None = None  # something worth remembering
    phase: Phase | None = None  # the engine has come this far
    engine: str | None = "vllm"
    since: Version = EARLIEST  # of vLLM, as far as sightings show
    before: Version = LATEST
    not_after: str = ""  # it does not count after these words
    not_before: str = ""
    opens: bool = False  # it begins a start, and settings follow it

    @cached_property
    def anchor(self) -> str:
        """Its longest plain part, which is far quicker to search for than the pattern."""
        return max(map(squeeze, re.split(r"\{.*?\}|\[.*?\]", self.text)), key=len)

    @cached_property
    def regex(self) -> re.Pattern[str]:
        parts = [part for part in re.split(r"(\{.*?\}|\[.*?\])", self.text) if part]
        source = "".join(_source(part, last=index == len(parts) - 1) for index, part in enumerate(parts))
        source += f"(?!{re.escape(squeeze(self.not_before))})" if self.not_before else ""
        return re.compile(f"(?<!{re.escape(squeeze(self.not_after))}){source}" if self.not_after else source)


def _source(part: str, *, last: bool) -> str:
    if part == "{*}":
        return ".{0,60}?"
    if part.startswith("["):
        return f"(?:{'|'.join(re.escape(squeeze(choice)) for choice in part[1:-1].split('|'))})"
    if part.endswith(":size}"):
        return f"(?P<{part[1:-6]}>{_WITHIN}(?:{'|'.join(_GIB_IN_UNIT)}))"
    if part.startswith("{"):
        return f"(?P<{part[1:-1]}>{_AT_END if last else _WITHIN})"
    return re.escape(squeeze(part))


def read_figure(name: str, text: str) -> float | None:
    """A name that ends in `gib`, and a utilization, may have a fraction. The others are counts."""
    unit = next((unit for unit in _GIB_IN_UNIT if text.endswith(unit)), "")
    digits = re.sub("[|~]", "", text.removesuffix(unit)).rstrip(".,")
    if not name.endswith(("gib", "utilization", "usage")):
        return int(re.sub(r"\.\d\d?$|[.,]", "", digits))  # a scaled context prints as 32768.0
    try:
        return float(digits.replace(",", "" if "." in digits else ".")) * _GIB_IN_UNIT.get(unit, 1)
    except ValueError:
        return None
