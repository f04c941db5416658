"""A clip's transcript in each response format."""

import html
import math
from collections.abc import Iterator
from typing import Any

from tonnage.speech.clips import Clip, Segment, compression_ratio

MEDIA_TYPES = {"text": b"text/plain", "srt": b"text/plain", "vtt": b"text/vtt"}

_FRAMES_PER_SECOND = 100  # of the spectrogram, in which `seek` counts


def whole_text(clip: Clip) -> str:
    return "".join(segment.text for segment in clip.segments).strip()


def json_transcript(clip: Clip, verbose: bool) -> dict[str, Any]:
    reply = {"text": whole_text(clip), "usage": {"type": "duration", "seconds": math.ceil(clip.seconds)}}
    if not verbose:
        return reply
    return {
        "task": "translate" if clip.translate else "transcribe",
        "language": clip.language or "",
        "duration": round(clip.seconds, 3),
        **reply,
        "segments": (_described(number, segment) for number, segment in enumerate(clip.segments)),
    }


def text_transcript(clip: Clip, response_format: str) -> Iterator[str]:
    """In small pieces. The format is one of MEDIA_TYPES."""
    last = len(clip.segments) - 1
    if response_format == "vtt":
        yield "WEBVTT\n\n"
    for number, segment in enumerate(clip.segments):
        line = " ".join(segment.text.split())  # a blank line would end the cue
        if response_format == "srt":
            yield f"{number + 1}\n{_times(segment, ',')}\n{line.replace('-->', '->')}\n\n"
        elif response_format == "vtt":
            yield f"{_times(segment, '.')}\n{html.escape(line, quote=False)}\n\n"
        else:
            text = segment.text.lstrip() if number == 0 else segment.text
            yield text.rstrip() + "\n" if number == last else text


def _described(number: int, segment: Segment) -> dict[str, Any]:
    return {
        "id": number,
        "seek": round(segment.window_start * _FRAMES_PER_SECOND),
        "start": round(segment.start, 3),
        "end": round(segment.end, 3),
        "text": segment.text,
        "tokens": tuple(segment.tokens),
        "temperature": segment.temperature,
        "avg_logprob": segment.avg_logprob,
        "compression_ratio": compression_ratio(segment.text),
        "no_speech_prob": segment.no_speech_prob,
    }


def _times(segment: Segment, decimal_mark: str) -> str:
    moments = (round(seconds * 1000) for seconds in (segment.start, segment.end))
    return " --> ".join(
        f"{ms // 3_600_000:02}:{ms // 60_000 % 60:02}:{ms // 1000 % 60:02}{decimal_mark}{ms % 1000:03}"
        for ms in moments
    )
