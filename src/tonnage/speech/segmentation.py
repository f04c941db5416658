"""Segmentation of long audio: where one window ends and the next begins, and whether a window holds speech.

Positions are in samples from the window's start.

A window is cut at a pause, so that it ends in no half word. If the model then stops before that, and there is sound
that it has not written down, the next window starts at the pause where it stopped.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from tonnage.models.whisper import POSITION_SAMPLES, SAMPLE_RATE, WINDOW_SAMPLES
from tonnage.speech.audio import Samples

_PAUSE_SAMPLES = SAMPLE_RATE // 5  # longer than the silence inside a word, before a p or a t
_CUT_SEARCH_SAMPLES = 6 * SAMPLE_RATE
_TIMESTAMP_ERROR_SAMPLES = SAMPLE_RATE // 5
_MIN_STEP_SAMPLES = SAMPLE_RATE
_SOUND_SHARE = 0.2  # of the way from the window's quietest moment to its loudest

_FRAME_SAMPLES, _STRETCH_FRAMES = 512, 12  # frames overlap by half, so a stretch is 0.2 s
_SPEECH_BINS, _BANDS = slice(4, 132), 16  # from 125 Hz to 4 kHz, in bands of 250 Hz
_STEADY_DECIBELS = 6  # in a window of white noise, the largest jump is about 4
_FAINTEST_SHARE = 1e-6  # of the loudest band's energy; below it lies only what leaks from a pure tone


class Phrase(NamedTuple):
    """The tokens between two timestamps."""

    start: int
    end: int
    tokens: Sequence[int]  # with its timestamps


def window_length(samples: Samples) -> int:
    """How many of them the model should hear. More than a window means that the clip goes on."""
    if len(samples) <= WINDOW_SAMPLES:
        return len(samples)
    return _pause(samples, WINDOW_SAMPLES - _CUT_SEARCH_SAMPLES, WINDOW_SAMPLES - _PAUSE_SAMPLES)


def is_silent(samples: Samples) -> bool:
    """Nothing but dither. Whisper would make words up."""
    return bool(samples.min(initial=0) >= -2 and samples.max(initial=0) <= 2)


def is_steady(samples: Samples) -> bool:
    """Like hum or hiss, of any loudness. In speech, some band's energy jumps from one fifth of a second to the next."""
    if len(samples) < 2 * _STRETCH_FRAMES * _FRAME_SAMPLES:
        return False
    frames = np.lib.stride_tricks.sliding_window_view(samples, _FRAME_SAMPLES)[:: _FRAME_SAMPLES // 2]
    spectra = np.abs(np.fft.rfft(frames * np.hanning(_FRAME_SAMPLES).astype(np.float32))[:, _SPEECH_BINS])
    bands = np.square(spectra).reshape(len(frames), _BANDS, -1).sum(axis=2)
    energy = np.lib.stride_tricks.sliding_window_view(bands, _STRETCH_FRAMES, axis=0).mean(axis=2)
    decibels = 10 * np.log10(energy + _FAINTEST_SHARE * energy.max() + 1)
    return bool(np.abs(decibels[_STRETCH_FRAMES:] - decibels[:-_STRETCH_FRAMES]).max() < _STEADY_DECIBELS)


def settle(samples: Samples, tokens: Sequence[int], first_timestamp: int, ended: bool) -> tuple[list[Phrase], int]:
    """The phrases to keep, and where the next window starts. `ended` is false if the tokens ran out of room."""
    heard, phrases, opened = samples[: window_length(samples)], [], 0
    for index in range(1, len(tokens)):
        if tokens[index] >= first_timestamp > tokens[index - 1]:
            start, end = (_time(tokens[at], first_timestamp, heard) for at in (opened, index))
            phrases.append(Phrase(start, end, tokens[opened : index + 1]))
            opened = index + 1
    rest = tokens[opened:]
    has_open_phrase = len(rest) > 1
    if phrases and phrases[-1].end >= _MIN_STEP_SAMPLES and not (ended and has_open_phrase):
        end = phrases[-1].end
        least_samples = _MIN_STEP_SAMPLES if len(heard) == len(samples) else 0  # given a scrap, it makes words up
        if len(heard) - end >= least_samples and _has_sound(heard, end + _TIMESTAMP_ERROR_SAMPLES):
            resumed = _pause(heard, end - _TIMESTAMP_ERROR_SAMPLES, end + _TIMESTAMP_ERROR_SAMPLES)
            return [*phrases[:-1], phrases[-1]._replace(end=max(phrases[-1].start, min(end, resumed)))], resumed
    if has_open_phrase:
        phrases.append(Phrase(_time(rest[0], first_timestamp, heard), len(heard), rest))
    return phrases, len(heard)


def _time(token: int, first_timestamp: int, heard: Samples) -> int:
    return min((token - first_timestamp) * POSITION_SAMPLES, len(heard))


def _loudness(samples: Samples) -> NDArray[np.float32]:
    """Of the stretch of a pause's length around each position. The ends are taken to go on as they are."""
    positions = samples[: len(samples) // POSITION_SAMPLES * POSITION_SAMPLES].reshape(-1, POSITION_SAMPLES)
    width = _PAUSE_SAMPLES // POSITION_SAMPLES
    levels = np.pad(positions.astype(np.float32).std(axis=1), width // 2, mode="edge")
    loudness: NDArray[np.float32] = np.lib.stride_tricks.sliding_window_view(levels, width).mean(axis=1)
    return loudness


def _pause(samples: Samples, first: int, last: int) -> int:
    """The quietest moment between the two; the latest, of several."""
    quiet = _loudness(samples)[first // POSITION_SAMPLES : last // POSITION_SAMPLES + 1]
    return (first // POSITION_SAMPLES + len(quiet) - 1 - int(quiet[::-1].argmin())) * POSITION_SAMPLES


def _has_sound(samples: Samples, start: int) -> bool:
    loudness = _loudness(samples)
    floor = loudness.min()
    return bool(loudness[start // POSITION_SAMPLES :].max(initial=0) > floor + _SOUND_SHARE * (loudness.max() - floor))
