"""An audio file on its way through a speech model."""

import mmap
import sys
import zlib
from array import array
from dataclasses import dataclass, field

from tonnage.core.sequences import SequenceInput
from tonnage.core.sizes import KIB

_SEGMENT_BYTES = 400  # the object, with its numbers and its empty array
_TOKEN_BYTES = 12  # here and in the request, in arrays that grow ahead of need
_MIN_TRANSCRIPT_BYTES = 64 * KIB


@dataclass(frozen=True, slots=True)
class Segment:
    """A phrase. Times are in seconds from the start of the clip; the last three figures are those of its window."""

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
    """The loop's thread fills in the results. A segment is here before its tokens are reported."""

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


@dataclass(frozen=True, slots=True, eq=False)
class ClipInput(SequenceInput):
    """Its prompt starts each of the clip's windows. `max_tokens` is for all of them, so it may exceed the context."""

    clip: Clip = field(kw_only=True)


def compression_ratio(text: str) -> float:
    """High for text that repeats itself."""
    return len(raw := text.encode()) / len(zlib.compress(raw))
