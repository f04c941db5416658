"""From a log's lines to what each start of the engine did. A paste may hold several starts, in any order."""

import re
from bisect import bisect_right
from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from itertools import accumulate
from typing import NamedTuple

from tonnage.doctor.forms import Form, Phase, read_figure, squeeze
from tonnage.doctor.lines import bare_text
from tonnage.doctor.messages import FORMS, KILLED, KILLED_LINE, TRIGGERS
from tonnage.doctor.settings import COMMAND, LOADING, read_command, read_settings
from tonnage.planner.catalogue import recognize_gpu

_RUNS_KEPT = 8
_HEADER_CHARACTERS = 12_000  # the longest list of settings; as much is carried from one piece to the next
_ALWAYS_READ_CHARACTERS = 1 << 20  # past these, a piece with none of the TRIGGERS is passed over
_SMALLEST_COUNTS = ("kv_tokens", "kv_available_gib", "gpu_blocks", "estimated_len")  # ranks differ
_GPU = re.compile(r"(?:NVIDIA|Tesla|AMD Instinct)(?: [A-Z0-9][\w-]{0,20}){1,6}")

# These hold names, which squeezing would spoil.
_COMMAND_FORM = Form("a command line", opens=True, engine=None)
_GPU_FORM, _MODEL_FORM = Form("a GPU's name", engine=None), Form("a model's name")
_UNSQUEEZED = {KILLED: KILLED_LINE, _COMMAND_FORM: COMMAND, _GPU_FORM: _GPU, _MODEL_FORM: LOADING}


class Event(NamedTuple):
    form: Form
    figures: dict[str, float]
    settings: dict[str, str]


class _Sighting(NamedTuple):
    line: int
    column: int
    form: Form
    match: re.Match[str]


@dataclass
class Run:
    """One start of the engine."""

    forms: set[Form] = field(default_factory=set)
    settings: dict[str, str] = field(default_factory=dict)
    figures: dict[str, float] = field(default_factory=dict)
    failures: dict[str, dict[str, float]] = field(default_factory=dict)  # each with the figures of its message
    signs: set[str] = field(default_factory=set)
    phase: Phase | None = None

    @property
    def has_header(self) -> bool:
        return any(form.opens for form in self.forms - {_COMMAND_FORM})

    @property
    def started(self) -> bool:
        return self.phase == Phase.SERVING and "started" in self.signs

    def is_over_at(self, form: Form) -> bool:
        """A header begins the next start. In a log with no headers, so does a line of progress that comes again."""
        if form.opens:
            return bool(self.failures or self.phase)
        return (
            bool(self.failures)
            and form.phase not in (None, Phase.SERVING)
            and form in self.forms
            and not self.has_header
        )

    def add(self, event: Event) -> None:
        form = event.form
        self.forms.add(form)
        self.settings |= event.settings
        figures = self.failures.setdefault(form.failure, {}) if form.failure else self.figures
        earlier, later = figures.get("max_model_len"), event.figures.get("max_model_len")
        if earlier is not None and later is not None and earlier != later:
            for name in _SMALLEST_COUNTS:  # they belong to another try
                figures.pop(name, None)
        for name, value in event.figures.items():
            figures[name] = min(value, figures.get(name, value)) if name in _SMALLEST_COUNTS else value
        if form.phase:
            self._advance(form.phase)
        if form.sign:
            self.signs.add(form.sign)

    def _advance(self, phase: Phase) -> None:
        was_a_wrapper = self.phase == Phase.SERVING and phase <= Phase.PROFILING  # its own web server starts first
        if self.failures:  # the log runs backwards, or other ranks went on
            self.phase = self.phase or phase
        elif self.phase is None or phase > self.phase or was_a_wrapper:
            self.phase = phase
            self.signs = {sign for sign in self.signs if not sign.startswith(("in_", "started"))}

    def absorb(self, other: "Run") -> None:
        self.forms |= other.forms
        self.signs |= other.signs
        self.settings, self.figures = other.settings | self.settings, other.figures | self.figures
        self.phase = self.phase or other.phase


def read_runs(pieces: Iterable[str]) -> list[Run]:
    """The latest starts that failed, and the very last start."""
    failed, run = deque[Run](maxlen=_RUNS_KEPT), Run()
    for event in _events(pieces):
        if run.is_over_at(event.form):
            if run.failures:
                failed.append(run)
            run = Run(settings={name: value for name, value in run.settings.items() if name == "gpu"})
        run.add(event)
    if failed and not run.failures and not run.started and not failed[-1].has_header:
        failed[-1].absorb(run)  # the error was pasted first, or the log runs backwards
        return list(failed)
    # Words before the first start, such as a title, are no start of their own.
    if failed and not (failed[0].has_header or failed[0].phase) and (run.failures or len(failed) > 1):
        failed.popleft()
    return [*failed, run]


def _events(pieces: Iterable[str]) -> Iterator[Event]:
    """The end of each piece is left for the next, so that no message is cut in two."""
    carried, read, skipped = "", 0, ""
    for piece in pieces:
        read += len(piece)
        if read > _ALWAYS_READ_CHARACTERS and not _is_promising(skipped[-200:] + piece):
            if carried:
                yield from _events_in(carried + bare_text(piece[:_HEADER_CHARACTERS]), len(carried))
            carried, skipped = "", piece[-_HEADER_CHARACTERS:]
            continue
        text, skipped = carried + bare_text(skipped + piece), ""
        cut = max(0, len(text) - _HEADER_CHARACTERS)
        cut = text.rfind("\n", max(0, cut - _HEADER_CHARACTERS), cut) + 1 or cut
        if cut:
            yield from _events_in(text, cut)
        carried = text[cut:]
    text = carried + bare_text(skipped)
    yield from _events_in(text, len(text))


def _is_promising(piece: str) -> bool:
    squeezed = squeeze(piece)
    return any(trigger in squeezed for trigger in TRIGGERS)


def _events_in(text: str, stop: int) -> Iterator[Event]:
    """In order, those that begin on a line that begins before `stop`."""
    lines, squeezed_lines = text.split("\n"), squeeze(text, keep_lines=True).split("\n")
    starts = [0, *accumulate(len(line) + 1 for line in lines)]
    squeezed, squeezed_starts = "".join(squeezed_lines), [0, *accumulate(map(len, squeezed_lines))]
    found: list[_Sighting] = []
    for form in (form for form in FORMS if form.anchor in squeezed):
        for match in form.pattern.finditer(squeezed):
            line = bisect_right(squeezed_starts, match.start()) - 1
            found.append(_Sighting(line, match.start() - squeezed_starts[line], form, match))
    for form, pattern in _UNSQUEEZED.items():
        for match in pattern.finditer(text):
            line = bisect_right(starts, match.start()) - 1
            found.append(_Sighting(line, match.start() - starts[line], form, match))
    found.sort(key=lambda each: (each.line, each.column))

    last_header = -1
    for index, (line, _, form, match) in enumerate(found):
        if starts[line] >= stop:
            break
        settings = {}
        if form is _COMMAND_FORM:
            settings = read_command(text[match.end() : match.end() + 2000].split("\n"))
        elif form is _GPU_FORM:
            settings = _named_gpu(match[0])
        elif form is _MODEL_FORM:
            settings = {"model": match[1]}
        elif form.opens and line != last_header:
            following = found[index + 1 : index + 20]
            later = (each.line for each in following if each.line > line and _ends_header(each.form))
            end = min(starts[next(later, len(lines))], starts[line] + _HEADER_CHARACTERS)
            settings, last_header = read_settings(text[starts[line] : end].split("\n")), line
        figures = {name: read_figure(name, value) for name, value in match.groupdict().items()}
        yield Event(form, {name: value for name, value in figures.items() if value is not None}, settings)


def _ends_header(form: Form) -> bool:
    return bool(form.opens or form.phase or form.failure)


def _named_gpu(text: str) -> dict[str, str]:
    """In a table, other words follow the name."""
    words = text.split()
    gpus = (recognize_gpu(" ".join(words[:count])) for count in range(len(words), 1, -1))
    return next(({"gpu": gpu.name} for gpu in gpus if gpu), {})
