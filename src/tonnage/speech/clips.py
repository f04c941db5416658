"""The inputs and outputs of a speech model: an audio clip, and the segments of its transcript."""

import mmap
import sys
import zlib
from array import array
from collections.abc import Sequence
from dataclasses import dataclass, field

from tonnage.core.sequences import SequenceInput, SequenceOutput
from tonnage.core.sizes import KIB

_SEGMENT_BYTES = 400  # the object, with its numbers and its empty array
_TOKEN_BYTES = 12  # here and in the request, in arrays that grow ahead of need
_MIN_TRANSCRIPT_BYTES = 64 * KIB


@dataclass(frozen=True, slots=True)
class Segment:
    """A phrase of a transcript. Times are in seconds from the clip's start; the last three figures are its window's."""

    window_start: float
    start: float
    end: float
    text: str
    tokens: "array[int]"
    temperature: float
    avg_logprob: float
    no_speech_prob: float

    @property
    def held_bytes(self) -> int:
        """Its text counts twice, since a reply joins all of it."""
        return _SEGMENT_BYTES + _TOKEN_BYTES * len(self.tokens) + sys.getsizeof(self.text) + 4 * len(self.text)


@dataclass(slots=True, eq=False)
class Clip:
    """An audio file, and its transcript so far. The loop has a copy of its own, which takes the file."""

    data: bytes | mmap.mmap = field(repr=False)  # as its file holds it; dropped when the sequence ends
    size: int
    language: str | None  # None until it is detected
    translate: bool = False
    seconds: float = 0.0  # of the audio that is done
    segments: list[Segment] = field(default_factory=list)

    @property
    def transcript_limit_bytes(self) -> int:
        """A clip's length is known only at its end, so its transcript's room goes by the file's size.

        Speech at 6 kbit/s, the least that Opus allows, takes about half of this.
        """
        return _MIN_TRANSCRIPT_BYTES + self.size

    def piece(self, offset: int, size: int) -> bytes:
        return self.data[offset : min(offset + size, self.size)]

    def record(self, output: SequenceOutput) -> None:
        if isinstance(output, WindowOutput):
            self.language, self.seconds = output.language, output.seconds
            self.segments += output.segments


@dataclass(frozen=True, slots=True, eq=False)
class ClipInput(SequenceInput):
    """A clip as a sequence.

    Its prompt starts each of the clip's windows. `max_tokens` is for all of them, so it may exceed the context.
    """

    clip: Clip = field(kw_only=True)


@dataclass(slots=True, kw_only=True)
class WindowOutput(SequenceOutput):
    """The transcript of one more window. It comes before the outputs that carry its tokens."""

    language: str | None
    seconds: float
    segments: Sequence[Segment]


def compression_ratio(text: str) -> float:
    """High for text that repeats itself."""
    raw = text.encode()
    return len(raw) / len(zlib.compress(raw))
