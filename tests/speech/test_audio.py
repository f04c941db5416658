import io
import os
import signal
import struct
import wave
from pathlib import Path

import numpy as np
import pytest

from tests.support.audio_files import RATE, encoded, sweep
from tonnage.core.errors import InputError
from tonnage.planner.speech import DECODER_HEAP_BYTES
from tonnage.speech.audio import AudioDecoder, Bookmark

TONE = sweep(4)


@pytest.fixture(scope="module")
def decoder():
    decoder = AudioDecoder()
    yield decoder
    decoder.close()


def read(decoder, file, start=0, count=30 * RATE, bookmark=None):
    return decoder.read(
        lambda offset, size: file[offset : offset + size], len(file), start, count, bookmark or Bookmark()
    )


@pytest.mark.parametrize(
    "kind",
    [
        ("wav", "pcm_s16le", "mono", 16000),
        ("wav", "pcm_mulaw", "mono", 8000),
        ("wav", "pcm_f32le", "5.1", 96000),
        ("flac", "flac", "stereo", 48000),
        ("mp3", "libmp3lame", "stereo", 44100),
        ("ogg", "libopus", "mono", 48000),
        ("ogg", "vorbis", "stereo", 44100),
        ("ipod", "aac", "stereo", 44100),
        ("webm", "libopus", "stereo", 48000),
    ],
    ids=str,
)
def test_each_window_of_each_format_is_that_part_of_the_sound(decoder, kind):
    file, bookmark = encoded(TONE, RATE, *kind), Bookmark()
    for start in (0, 20_001, 33_333, 55_000):
        samples, bookmark = read(decoder, file, start, RATE, bookmark)
        expected = TONE[start : start + RATE]
        assert 0 <= len(samples) - len(expected) + 1 <= 400  # a codec pads its last frame
        assert np.corrcoef(samples[: len(expected) - 1], expected[:-1])[0, 1] > 0.98
    assert bookmark.seconds > 3


def test_files_that_were_joined_or_cut_off_are_read_as_far_as_they_go(decoder):
    joined = b"".join(encoded(TONE, RATE, "mp3", "libmp3lame", *kind) for kind in (("mono", 22050), ("stereo", 44100)))
    assert len(read(decoder, joined)[0]) == pytest.approx(2 * len(TONE), rel=0.03)
    whole = encoded(TONE)
    assert len(read(decoder, whole[: len(whole) // 2])[0]) == pytest.approx(len(TONE) / 2, rel=0.01)


@pytest.mark.slow
@pytest.mark.parametrize(
    "gains", [(0, 0, 1), (0, 0, 0, 1, 0, 0), (0,) * 15 + (1,), (1, -1), (1, 1), (-0.9, 0, 1, 0)], ids=str
)
@pytest.mark.parametrize("rate", [RATE, 44100])
def test_every_channel_is_heard_at_its_loudness_and_none_cancels_another(decoder, gains, rate):
    with wave.open(file := io.BytesIO(), "wb") as writer:
        writer.setparams((len(gains), 2, rate, 0, "NONE", ""))
        writer.writeframes(np.outer(sweep(4, rate), gains).astype(np.int16).tobytes())
    samples = read(decoder, file.getvalue())[0]
    assert np.corrcoef(samples, TONE)[0, 1] > 0.999 and samples.std() == pytest.approx(TONE.std(), rel=0.05)


def test_tags_need_not_be_utf8(decoder):
    file = encoded(TONE).replace(b"Lavf", b"L\xe9vf")
    assert b"\xe9vf" in file[:100] and np.array_equal(read(decoder, file)[0], TONE)


def test_a_file_that_names_another_is_refused_and_the_decoder_can_open_none(decoder, tmp_path):
    (other := tmp_path / "other.wav").write_bytes(encoded(TONE))
    playlist = f"#EXTM3U\n#EXT-X-TARGETDURATION:4\n#EXTINF:4,\nfile://{other}\n#EXT-X-ENDLIST\n"
    for file in (
        playlist.encode(),
        f"ffconcat version 1.0\nfile {other.name}\n".encode(),
        encoded(TONE, container="nut"),
    ):
        with pytest.raises(InputError, match="is not a wav"):
            read(decoder, file)
    limits = Path(f"/proc/{decoder._process.pid}/limits").read_text()
    assert limits.partition("Max open files")[2].split()[:2] == ["0", "0"]


def test_the_decoders_memory_is_bounded_and_a_file_that_ends_it_harms_no_other(decoder):
    good = encoded(TONE)
    at = good.index(b"fmt ") + 12
    one_hertz = good[:at] + struct.pack("<II", 1, 2) + good[at + 8 :]  # each packet is hours of samples
    assert len(read(decoder, one_hertz)[0]) == 30 * RATE
    limits = Path(f"/proc/{decoder._process.pid}/limits").read_text()
    assert int(limits.partition("Max data size")[2].split()[0]) < 3 * DECODER_HEAP_BYTES
    assert np.array_equal(read(decoder, good)[0], TONE)

    def kill(offset, size):
        os.kill(decoder._process.pid, signal.SIGKILL)
        return b""

    with pytest.raises(InputError, match="decoding it fails"):
        decoder.read(kill, len(good), 0, RATE, Bookmark())
    assert np.array_equal(read(decoder, good)[0], TONE)
