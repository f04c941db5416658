"""Audio files, made when a test needs them."""

import io
import shutil
import subprocess
import wave
from collections.abc import Mapping

import av
import numpy as np
import pytest

RATE = 16_000
FORM = {"Content-Type": "multipart/form-data; boundary=edge"}

needs_espeak = pytest.mark.skipif(not shutil.which("espeak-ng"), reason="espeak-ng is not installed")


def sweep(seconds: float, rate: int = RATE, lowest: float = 200) -> np.ndarray:
    """A rising tone, so that no stretch of it matches another."""
    times = np.arange(round(seconds * rate)) / rate
    return (8000 * np.sin(2 * np.pi * (lowest + 5 * times) * times)).astype(np.int16)


def spoken(text: str, voice: str = "en-us") -> tuple[np.ndarray, int]:
    """The samples and their rate."""
    said = subprocess.run(["espeak-ng", "-v", voice, "-s", "150", "--stdout", text], capture_output=True, check=True)
    with wave.open(io.BytesIO(said.stdout)) as file:
        return np.frombuffer(file.readframes(2**30), np.int16), file.getframerate()


def encoded(
    samples: np.ndarray,
    rate: int = RATE,
    container: str = "wav",
    codec: str = "pcm_s16le",
    layout: str = "mono",
    stored_rate: int | None = None,
) -> bytes:
    file = io.BytesIO()
    with av.open(file, "w", container) as output:
        stream = output.add_stream(codec, stored_rate or rate, layout=layout, options={"strict": "experimental"})
        for start in range(0, len(samples), 4096):
            frame = av.AudioFrame.from_ndarray(samples[None, start : start + 4096], "s16", "mono")
            frame.rate, frame.pts = rate, start
            output.mux(stream.encode(frame))
        output.mux(stream.encode(None))
    return file.getvalue()


def form(file: bytes | None, fields: Mapping[str, object] | None = None) -> bytes:
    """A body for the headers in FORM."""
    parts = [
        (b'name="%b"' % name.encode(), value if isinstance(value, bytes) else str(value).encode())
        for name, value in (fields or {}).items()
    ]
    parts += [] if file is None else [(b'name="file"; filename="clip"', file)]
    return (
        b"".join(b"--edge\r\nContent-Disposition: form-data; %b\r\n\r\n%b\r\n" % part for part in parts)
        + b"--edge--\r\n"
    )
