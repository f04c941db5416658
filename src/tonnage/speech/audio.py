"""Audio decoding: reads a window of samples from an audio file, through the process in `audio_child.py`."""

import json
import subprocess
import sys
import time
from collections.abc import Callable
from multiprocessing import Pipe
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tonnage.core.errors import InputError, TonnageError
from tonnage.core.process import ResidentBytes, resident_bytes
from tonnage.core.sizes import KIB, format_bytes
from tonnage.models.whisper import SAMPLE_RATE
from tonnage.planner.speech import DECODER_HEAP_BYTES
from tonnage.speech.downmix import Downmix

Samples = NDArray[np.int16]  # mono, at SAMPLE_RATE

_WINDOW_SECONDS = 30  # to decode one window; a sound file takes well under one
_START_SECONDS = 120
_MAX_READ_BYTES = 256 * KIB
_BLOCK_BYTES = 64 * KIB  # of samples: a second of stereo


class Bookmark(NamedTuple):
    """A place to resume decoding: a packet of the file, and the time at which it begins."""

    packet: int = 0
    seconds: float = 0.0


class AudioDecoder:
    """The client of the audio decoding process. For one thread at a time, but `resident` and `kill` are for any."""

    def __init__(self) -> None:
        self._peak_bytes = 0
        self._start()

    def read(
        self, piece: Callable[[int, int], bytes], size: int, start: int, count: int, bookmark: Bookmark
    ) -> tuple[Samples, Bookmark]:
        """`count` samples from `start` on, or fewer at the end; and a bookmark that serves for any later start.

        `piece(offset, size)` gives the file's bytes. Raises InputError if they are not audio.
        """
        if self._process.poll() is not None:
            self.close()
            self._start()
        task = {"size": size, "rate": SAMPLE_RATE, "start": start, "count": count, "bookmark": bookmark}
        deadline, mix = time.monotonic() + _WINDOW_SECONDS, Downmix(count)
        try:
            self._child.send_bytes(json.dumps(task | {"block_bytes": _BLOCK_BYTES}).encode())
            while (answer := self._receive(deadline)).keys() & {"read", "channels"}:
                if "read" in answer:
                    offset, wanted = answer["read"]
                    self._child.send_bytes(piece(offset, min(wanted, _MAX_READ_BYTES)))
                else:
                    mix.add(
                        np.frombuffer(self._child.recv_bytes(_BLOCK_BYTES), np.int16).reshape(-1, answer["channels"])
                    )
            if "error" not in answer:
                return mix.samples(), Bookmark(*answer["bookmark"])
            reason = answer["error"]
        except (EOFError, OSError, ValueError):
            self.close()
            reason = f"decoding it fails, or takes over {format_bytes(DECODER_HEAP_BYTES)} or {_WINDOW_SECONDS} s"
        raise InputError(f"the file cannot be read: {reason}. Convert it to flac or mp3, and send it again", "file")

    def resident(self) -> ResidentBytes:
        now, peak = resident_bytes(self._process.pid)
        self._peak_bytes = max(self._peak_bytes, peak)
        return ResidentBytes(now, self._peak_bytes)

    def kill(self) -> None:
        """Fails the read that is in progress."""
        self._process.kill()

    def close(self) -> None:
        self.kill()
        self._process.wait()
        self._child.close()

    def _start(self) -> None:
        self._child, theirs = Pipe()
        script = Path(__file__).with_name("audio_child.py")
        with theirs:
            command = [sys.executable, "-P", str(script), str(theirs.fileno()), str(DECODER_HEAP_BYTES)]
            self._process = subprocess.Popen(command, stdin=subprocess.DEVNULL, pass_fds=[theirs.fileno()])
        try:
            self._receive(time.monotonic() + _START_SECONDS)
        except (EOFError, OSError):
            self.close()
            raise TonnageError("the audio decoder did not start: check that `import av` works") from None

    def _receive(self, deadline: float) -> Any:
        if (seconds := deadline - time.monotonic()) <= 0 or not self._child.poll(seconds):
            raise TimeoutError
        return json.loads(self._child.recv_bytes(KIB))
