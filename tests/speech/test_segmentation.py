import numpy as np
import pytest

from tests.support.audio_files import RATE, sweep
from tonnage.speech.segmentation import is_steady, settle, window_length

FIRST = 1000
WORD = 7


def at(seconds):
    return FIRST + round(seconds * 50)


def speech(seconds, *pauses):
    samples = sweep(seconds)
    for start, end in pauses:
        samples[round(start * RATE) : round(end * RATE)] = 0
    return samples


def settled(samples, tokens, ended=True):
    phrases, covered = settle(samples, tokens, FIRST, ended)
    return [(phrase.start / RATE, phrase.end / RATE) for phrase in phrases], covered / RATE


def test_a_window_ends_in_a_pause_and_not_in_the_gap_inside_a_word():
    assert 26 < window_length(speech(31, (26, 26.3), (28, 28.06), (29.96, 30.01))) / RATE < 26.3
    assert window_length(speech(30, (26, 26.3))) == 30 * RATE


@pytest.mark.parametrize(
    ("tokens", "ended"),
    [
        ([at(0), WORD, at(10)], True),
        ([at(0), WORD, at(10), at(10)], True),
        ([at(0), WORD, at(10), at(10), WORD, WORD], False),
    ],
)
def test_sound_that_the_model_did_not_write_down_goes_to_the_next_window(tokens, ended):
    times, covered = settled(speech(31, (10, 10.2), (27, 27.3)), tokens, ended)
    assert times == [(0, 10)] and covered == pytest.approx(10.1)


def test_a_last_word_that_the_model_left_out_is_not_lost():
    assert settled(speech(31, (26.4, 26.5), (27, 27.3)), [at(0), WORD, at(26.4)])[1] < 26.5


def test_a_window_is_done_when_only_silence_follows_its_text():
    samples = speech(31, (10, 31))
    assert settled(samples, [at(0), WORD, at(10)]) == ([(0, 10)], window_length(samples) / RATE)


def test_text_is_kept_and_the_clip_moves_on_whatever_the_timestamps():
    assert settled(speech(5), [at(1), WORD, WORD], ended=False) == ([(1, 5)], 5)
    assert settled(speech(5), [at(0), WORD, at(0.1), at(0.1), WORD, at(0.2)]) == ([(0, 0.1), (0.1, 0.2)], 5)
    assert settled(speech(5), [at(0), WORD, at(29)]) == ([(0, 5)], 5)
    assert settled(np.ones(3, np.int16), [at(0)]) == ([], 3 / RATE)


@pytest.mark.parametrize("level", [4, 3000])
def test_hum_and_hiss_are_steady_but_not_with_a_syllable_in_them(level):
    times = np.arange(30 * RATE) / RATE
    hiss, hum = np.random.default_rng(0).normal(0, level, len(times)), level * np.sin(2 * np.pi * 60 * times)
    syllable = level * np.sin(2 * np.pi * 700 * times) * (np.abs(times - 11) < 0.1)
    for noise in (hiss, hum, hiss + 3 * hum):
        assert is_steady(noise.astype(np.int16)) and not is_steady((noise + syllable).astype(np.int16))
