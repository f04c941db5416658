"""The log scanner: matches every pattern against a log's text, and yields the events in order."""

import re
from bisect import bisect_right
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import accumulate
from typing import Any, NamedTuple

from tonnage.doctor.log import mentions
from tonnage.doctor.log.given_flags import flags_in_command, flags_in_header
from tonnage.doctor.log.lines import plain_text, without_prefixes
from tonnage.doctor.log.messages import KILLED, KILLED_LINE, PATTERNS, TRIGGERS
from tonnage.doctor.log.patterns import LogPattern, read_figure, squeeze
from tonnage.doctor.log.settings import COMMAND, LOADING, command_text, header_text, read_command, read_settings
from tonnage.planner.hardware.gpus import recognize_gpu

_HEADER_CHARACTERS = 12_000  # the longest list of settings; as much is carried from one piece to the next
_ALWAYS_READ_CHARACTERS = 1 << 20  # past these, a piece with none of the TRIGGERS is passed over
_GPU = re.compile(r"(?:NVIDIA|Tesla|AMD Instinct)(?: [A-Z0-9][\w-]{0,20}){1,6}")

# These hold names, which squeezing would spoil, or depend on where a line begins.
COMMAND_PATTERN = LogPattern("a command line", opens=True, engine=None)
COMMENT_PATTERN, SAME_HERE_PATTERN = (
    LogPattern("a comment's heading", engine=None),
    LogPattern("a reply's first words", engine=None),
)
_GPU_PATTERN, _MODEL_PATTERN = LogPattern("a GPU's name", engine=None), LogPattern("a model's name")
_UTILIZATION_PATTERN, _SETTING_PATTERN = (
    LogPattern("a utilization in prose", engine=None),
    LogPattern("a setting in prose", engine=None),
)
_UNSQUEEZED = {
    KILLED: KILLED_LINE,
    COMMAND_PATTERN: COMMAND,
    COMMENT_PATTERN: mentions.COMMENT,
    SAME_HERE_PATTERN: mentions.SAME_HERE,
    _GPU_PATTERN: _GPU,
    _MODEL_PATTERN: LOADING,
    _UTILIZATION_PATTERN: mentions.UTILIZATION,
    _SETTING_PATTERN: mentions.SETTING,
}
# These stand in the lines' prefixes.
_WORKER_PATTERN = LogPattern("a worker's name", engine=None)
_IN_PREFIXES = {
    _WORKER_PATTERN: mentions.WORKER,
    LogPattern("Xinference's logger", sign="xinference", engine=None): re.compile(r" xinference\.(?=core|model|api)"),
}


class Event(NamedTuple):
    """One match of a log pattern, with the figures, settings or flags that it carries."""

    pattern: LogPattern
    figures: Mapping[str, float] = {}
    settings: Mapping[str, str] = {}
    flags: Mapping[str, Any] = {}  # those that the Tonnage command repeats
    mentioned: Sequence[tuple[str, float]] = ()


class _Match(NamedTuple):
    line: int
    column: int
    pattern: LogPattern
    match: re.Match[str]


def read_events(pieces: Iterable[str]) -> Iterator[Event]:
    """The end of each piece is left for the next, so that no message is cut in two."""
    carried, read, skipped = "", 0, ""
    for piece in pieces:
        read += len(piece)
        if read > _ALWAYS_READ_CHARACTERS and not _is_promising(skipped[-200:] + piece):
            if carried:
                yield from _events_in(carried + plain_text(piece[:_HEADER_CHARACTERS]), len(carried))
            carried, skipped = "", piece[-_HEADER_CHARACTERS:]
            continue
        text, skipped = carried + plain_text(skipped + piece), ""
        cut = max(0, len(text) - _HEADER_CHARACTERS)
        cut = text.rfind("\n", max(0, cut - _HEADER_CHARACTERS), cut) + 1 or cut
        if cut:
            yield from _events_in(text, cut)
        carried = text[cut:]
    text = carried + plain_text(skipped)
    yield from _events_in(text, len(text))


def _is_promising(piece: str) -> bool:
    squeezed = squeeze(piece)
    return any(trigger in squeezed for trigger in TRIGGERS)


def _events_in(prefixed: str, stop: int) -> Iterator[Event]:
    """In order, those that begin on a line that begins before `stop`."""
    text, last_line = without_prefixes(prefixed), prefixed.count("\n", 0, max(0, stop - 1))
    starts, squeezed_lines = _line_starts(text), squeeze(text, keep_lines=True).split("\n")
    squeezed = "".join(squeezed_lines)
    regexes = {pattern: pattern.regex for pattern in PATTERNS if pattern.anchor in squeezed}
    in_prefixes = _matches(_IN_PREFIXES, prefixed, _line_starts(prefixed))
    found = [
        *_matches(regexes, squeezed, [0, *accumulate(map(len, squeezed_lines))]),
        *_matches(_UNSQUEEZED, text, starts),
        *{each.match[0]: each for each in in_prefixes if each.line <= last_line}.values(),  # the last of each will do
    ]
    found.sort(key=lambda each: (each.line, each.column))
    boundaries = [each.line for each in found if each.pattern.opens or each.pattern.phase or each.pattern.failure]

    last_header = -1
    for line, _, pattern, match in found:
        if line > last_line:
            break
        if pattern.opens and pattern is not COMMAND_PATTERN and line != last_header:
            later = bisect_right(boundaries, line)
            end = starts[boundaries[later]] if later < len(boundaries) else len(text)
            header, last_header = header_text(text[starts[line] : min(end, starts[line] + _HEADER_CHARACTERS)]), line
            flags = flags_in_header(header, resolved=pattern.text.startswith("Initializing"))
            yield Event(pattern, settings=read_settings(header), flags=flags)
        else:
            yield _event(pattern, match)


def _line_starts(text: str) -> list[int]:
    return [0, *accumulate(len(line) + 1 for line in text.split("\n"))]


def _matches(regexes: Mapping[LogPattern, re.Pattern[str]], text: str, starts: list[int]) -> Iterator[_Match]:
    for pattern, regex in regexes.items():
        for match in regex.finditer(text):
            line = bisect_right(starts, match.start()) - 1
            yield _Match(line, match.start() - starts[line], pattern, match)


def _event(pattern: LogPattern, match: re.Match[str]) -> Event:
    named = {name: value for name, value in match.groupdict().items() if value is not None}
    if pattern is COMMAND_PATTERN:
        words = command_text(match.string[match.end() : match.end() + _HEADER_CHARACTERS])
        wrapper = {"wrapper_command": f"{named['wrapper']} {words}"} if named else {}
        return Event(pattern, settings=read_command(words) | wrapper, flags=flags_in_command(words))
    if pattern is _GPU_PATTERN:
        return Event(pattern, settings=_named_gpu(match[0]))
    if pattern is _MODEL_PATTERN:
        return Event(pattern, settings={"model": match[1]})
    if pattern is _UTILIZATION_PATTERN:
        return Event(pattern, mentioned=[("utilization", fraction) for fraction in mentions.read_utilizations(match)])
    if pattern is _SETTING_PATTERN:
        return Event(pattern, mentioned=[(name, int(match.groups()[-1])) for name in named])
    if pattern is _WORKER_PATTERN:
        return Event(pattern, mentioned=[(name, int(value)) for name, value in named.items()])
    figures = {name: read_figure(name, value) for name, value in named.items()}
    return Event(pattern, {name: value for name, value in figures.items() if value is not None})


def _named_gpu(text: str) -> dict[str, str]:
    """In a table, other words follow the name."""
    words = text.split()
    gpus = (recognize_gpu(" ".join(words[:count])) for count in range(len(words), 1, -1))
    return next(({"gpu": gpu.name} for gpu in gpus if gpu), {})
