"""Groups a log's events into runs, one for each start of the engine. A paste may hold several, or a whole thread."""

from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from tonnage.doctor.log.events import COMMAND_PATTERN, COMMENT_PATTERN, SAME_HERE_PATTERN, Event, read_events
from tonnage.doctor.log.patterns import LogPattern, Phase

WRAPPERS = ("swift", "xinference", "functionary")  # signs of the programs that `tonnage as-vllm` runs

_RUNS_KEPT, _MENTIONS_KEPT = 8, 512
_SMALLEST_COUNTS = ("kv_tokens", "kv_available_gib", "gpu_blocks", "estimated_len")  # ranks differ
_WORKER_MENTIONS = ("rank", "worker_pid")


@dataclass
class Run:
    """One start of the engine."""

    patterns: set[LogPattern] = field(default_factory=set)
    settings: dict[str, str] = field(default_factory=dict)
    flags: dict[str, Any] = field(default_factory=dict)  # those that the Tonnage command repeats
    figures: dict[str, float] = field(default_factory=dict)
    failures: dict[str, dict[str, float]] = field(default_factory=dict)  # each with the figures of its message
    signs: set[str] = field(default_factory=set)
    phase: Phase | None = None
    # Figures in prose and in the lines' prefixes, by name: those before the failure, and those after it.
    mentioned: set[tuple[str, float]] = field(default_factory=set)
    mentioned_after: set[tuple[str, float]] = field(default_factory=set)
    progress: set[LogPattern] = field(default_factory=set)  # the lines of progress that led to the failure
    phase_after_title: Phase | None = None  # how far it came after an error that stood before all progress

    @property
    def has_header(self) -> bool:
        return any(pattern.opens for pattern in self.patterns - {COMMAND_PATTERN})

    @property
    def is_bare(self) -> bool:
        """It is an error and no more, as an issue's title is."""
        return not (self.has_header or self.phase or "traceback" in self.signs)

    @property
    def started(self) -> bool:
        return self.phase == Phase.SERVING and "started" in self.signs

    def mentions(self, name: str, *, after_too: bool = True) -> list[float]:
        pairs = self.mentioned | self.mentioned_after if after_too else self.mentioned
        return [value for each, value in pairs if each == name]

    def is_over_at(self, pattern: LogPattern) -> bool:
        """A header begins the next start. In a log with no headers, so does a line of progress that comes again."""
        if pattern.opens:
            return bool(self.failures or self.phase)
        return (
            bool(self.failures) and pattern in self.progress and pattern.phase != Phase.SERVING and not self.has_header
        )

    def next_run(self) -> "Run":
        """What was said after this one's failure may introduce the next."""
        said = {pair for pair in self.mentioned_after if pair[0] not in _WORKER_MENTIONS}
        return Run(settings={name: value for name, value in self.settings.items() if name == "gpu"}, mentioned=said)

    def add(self, event: Event) -> None:
        pattern = event.pattern
        self.patterns.add(pattern)
        self.settings = {**event.settings, **self.settings} if self.failures else {**self.settings, **event.settings}
        self.flags |= {name: value for name, value in event.flags.items() if name not in self.flags}
        mentioned = self.mentioned_after if self.failures else self.mentioned
        if len(mentioned) < _MENTIONS_KEPT:
            mentioned.update(event.mentioned)
        if pattern.failure and self.phase_after_title:
            self.phase, self.phase_after_title = self.phase_after_title, None
            self.progress = {each for each in self.patterns if each.phase}
        self._add_figures(
            self.failures.setdefault(pattern.failure, {}) if pattern.failure else self.figures, event.figures
        )
        if pattern.phase:
            self._advance(pattern, pattern.phase)
        if pattern.sign:
            self.signs.add(pattern.sign)

    def _add_figures(self, figures: dict[str, float], new: Mapping[str, float]) -> None:
        if "cache_usage" in new and new["cache_usage"] < figures.get("cache_usage", 0):
            return  # of the periodic lines, the one with the fullest cache counts
        earlier, later = figures.get("max_model_len"), new.get("max_model_len")
        if earlier is not None and later is not None and earlier != later:
            for name in _SMALLEST_COUNTS:  # they belong to another try
                figures.pop(name, None)
        for name, value in new.items():
            figures[name] = min(value, figures.get(name, value)) if name in _SMALLEST_COUNTS else value

    def _advance(self, pattern: LogPattern, phase: Phase) -> None:
        if self.failures:  # the log runs backwards, or other ranks went on, or the error was its title
            self.phase = self.phase or phase
            if not self.progress:
                self.phase_after_title = max(phase, self.phase_after_title or phase)
            return
        self.progress.add(pattern)
        was_a_wrapper = self.phase == Phase.SERVING and phase <= Phase.PROFILING  # its own web server starts first
        if self.phase is None or phase > self.phase or was_a_wrapper:
            self.phase = phase
            self.signs = {sign for sign in self.signs if not sign.startswith(("in_", "started"))}

    def could_have_led_to(self, failed: "Run") -> bool:
        """Whether this start, which shows no end, may be the beginning of one whose error was pasted above it."""
        if self.failures or self.started or failed.has_header:
            return False
        contexts = {str(int(each["max_model_len"])) for each in failed.failures.values() if "max_model_len" in each}
        context = self.settings.get("max_model_len", "")
        if context.isdecimal() and contexts and context not in contexts:
            return False
        if not self.has_header and failed.signs.intersection(WRAPPERS) and "wrapper_command" not in self.settings:
            return False  # it is a line for vLLM's own server, which is not what failed
        return len({run.settings["model"] for run in (self, failed) if "model" in run.settings}) < 2

    def repeats(self, title: "Run") -> bool:
        """Whether this failure is the one that a title quotes."""
        return all(
            name in self.failures.get(kind, {}) and self.failures[kind][name] == value
            for kind, figures in title.failures.items()
            for name, value in figures.items()
        )

    def absorb(self, other: "Run") -> None:
        self.patterns |= other.patterns
        self.signs |= other.signs
        self.mentioned |= other.mentioned - self.mentioned_after
        self.settings, self.figures = other.settings | self.settings, other.figures | self.figures
        self.flags = other.flags | self.flags
        self.phase = self.phase or other.phase


class Paste(NamedTuple):
    """A parsed log: its runs, and whether it was part of a discussion thread."""

    runs: list[Run]  # the latest starts that failed, and the very last start
    is_thread: bool  # others' replies were left out


def read_paste(pieces: Iterable[str]) -> Paste:
    """Of a thread, only the first post counts: the replies are about other models and machines."""
    events = read_events(pieces)
    post = _read_post(events)
    if post.is_thread and len(post.runs) == 1 and post.runs[0].is_bare:  # it may be the title, above the post's heading
        following = _read_post(events)
        if following.runs[0].failures and following.runs[0].repeats(post.runs[0]):
            return following
    return post


def _read_post(events: Iterator[Event]) -> Paste:
    """As far as the first comment that follows a failure."""
    failed, run, is_thread = deque[Run](maxlen=_RUNS_KEPT), Run(), False
    poster: Run | None = None  # the failure that a "same here" followed

    def is_the_posters(run: Run) -> bool:
        if poster is None or run is poster or (poster.is_bare and bool(run.failures) and run.repeats(poster)):
            return True
        return "model" in run.settings and run.settings["model"] == poster.settings.get("model")

    for event in events:
        if event.pattern is COMMENT_PATTERN and (failed or run.failures):
            is_thread = True
            break
        if event.pattern is SAME_HERE_PATTERN and run.failures:
            poster = poster or run
        if run.is_over_at(event.pattern) or (run is poster and (event.pattern.failure or event.pattern.phase)):
            if run.failures and is_the_posters(run):
                failed.append(run)
            run = run.next_run()
        run.add(event)
    if failed and not is_the_posters(run):
        is_thread, run = is_thread or bool(run.failures or run.settings), failed.pop()
    elif failed and run.could_have_led_to(failed[-1]):  # the error was pasted first, or the log runs backwards
        failed[-1].absorb(run)
        run = failed.pop()
    # Words before the first start, such as a title, are no start of their own.
    if failed and failed[0].is_bare and (run.failures or len(failed) > 1):
        failed.popleft()
    return Paste([*failed, run], is_thread)
