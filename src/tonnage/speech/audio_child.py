"""The process that decodes audio, under limits that the kernel enforces. It runs this file, and imports no Tonnage.

FFmpeg allocates what a file's tables announce, and some of its formats name other files to open. Here it has a bounded
heap and can open nothing: it asks the server for the upload's bytes. It keeps nothing from one window to the next, so
a file that ends the process harms no other.
"""

import importlib
import io
import json
import pkgutil
import resource
import signal
import sys
from collections.abc import Iterable, Iterator
from multiprocessing.connection import Connection
from typing import Any

import av

# FFmpeg's names. With mov come m4a and mp4, and with matroska, webm.
_CONTAINERS = "wav,w64,aiff,caf,flac,mp3,aac,amr,ogg,mov,matroska"
_FORMATS = "wav, flac, mp3, ogg, m4a, mp4 or webm"
# A packet leans on those before it: on 80 ms in Opus, whose packets may be of 2.5 ms, and on ten frames in MP3.
_LEAD_IN_PACKETS = 32
# Real files have a few: a tag between two MP3 frames, or the last packet of a recording that was cut off.
_MAX_BAD_PACKETS = 8


class _Unreadable(Exception):
    pass


class _Upload(io.RawIOBase):
    def __init__(self, server: Connection, size: int) -> None:
        self._server, self._size, self._position = server, size, 0

    def read(self, size: int = -1, /) -> bytes:
        self._server.send_bytes(json.dumps({"read": [self._position, size]}).encode())
        piece = self._server.recv_bytes()
        self._position += len(piece)
        return piece

    def seek(self, offset: int, whence: int = io.SEEK_SET, /) -> int:
        if (position := offset + (0, self._position, self._size)[whence]) < 0:
            return -1
        self._position = position
        return position

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True


def _frames(container: Any, first_packet: int) -> Iterator[tuple[int, av.AudioFrame]]:
    """With their packets' numbers. Packets are counted because timestamps, which a seek needs, may jump or restart."""
    if not container.streams.audio or (stream := container.streams.best("audio")) is None:
        raise _Unreadable("it has no audio track")
    if stream.codec_context is None:
        raise _Unreadable("its audio is in a codec that FFmpeg does not decode")
    stream.codec_context.thread_count = 1
    bad_packets = 0
    for number, packet in enumerate(container.demux(stream)):
        if number < first_packet - _LEAD_IN_PACKETS:
            continue
        try:
            frames = packet.decode()
        except av.InvalidDataError:
            if (bad_packets := bad_packets + (number >= first_packet)) > _MAX_BAD_PACKETS:
                raise _Unreadable("its audio is damaged") from None
            continue
        if number >= first_packet:
            yield from ((number, frame) for frame in frames)


class _Resampler:
    """To interleaved 16-bit samples, from frames whose rate and channels may change midway.

    The channels stay apart, since FFmpeg's mix leaves out whichever it takes for the subwoofer's.
    """

    def __init__(self, rate: int) -> None:
        self._rate = rate
        self._kind: object = None
        self._graph: av.filter.Graph | None = None

    def push(self, frame: av.AudioFrame) -> Iterator[av.AudioFrame]:
        kind = (frame.format.name, frame.layout.name, frame.rate)
        if self._graph is None or kind != self._kind:
            yield from self.flush()
            self._kind, self._graph = kind, (graph := av.filter.Graph())
            graph.threads = 1  # each thread's stack would count against the heap's limit
            graph.link_nodes(
                graph.add("abuffer", sample_fmt=kind[0], channel_layout=kind[1], sample_rate=str(frame.rate)),
                graph.add("aformat", sample_fmts="s16", sample_rates=str(self._rate)),
                graph.add("abuffersink"),
            ).configure()
        self._graph.push(frame)
        yield from self._pull(self._graph)

    def flush(self) -> Iterator[av.AudioFrame]:
        if (graph := self._graph) is not None:
            graph.push(None)
            yield from self._pull(graph)

    def _pull(self, graph: Any) -> Iterator[av.AudioFrame]:
        try:
            while frame := graph.pull():
                yield frame
        except (BlockingIOError, EOFError):
            return


class _Window:
    """Sends `count` samples of each channel to the server, in blocks, after skipping the first `unwanted`."""

    def __init__(self, server: Connection, unwanted: int, count: int, block_bytes: int) -> None:
        self.missing = count
        self._server, self._unwanted, self._block_bytes = server, unwanted, block_bytes
        self._channels, self._pending = 1, bytearray()

    def add(self, frames: Iterable[av.AudioFrame]) -> None:
        for frame in frames:
            if (channels := frame.layout.nb_channels) != self._channels:
                self.flush()
                self._channels = channels
            first = min(max(self._unwanted, 0), frame.samples)
            stop = min(frame.samples, first + self.missing)
            self._unwanted, self.missing = self._unwanted - first, self.missing - (stop - first)
            self._pending += bytes(frame.planes[0])[2 * channels * first : 2 * channels * stop]
            while len(self._pending) >= self._block_bytes:
                self._send()

    def flush(self) -> None:
        while self._pending:
            self._send()

    def _send(self) -> None:
        size = self._block_bytes - self._block_bytes % (2 * self._channels)
        self._server.send_bytes(json.dumps({"channels": self._channels}).encode())
        self._server.send_bytes(self._pending[:size])
        del self._pending[:size]


def _send_window(
    server: Connection, container: Any, rate: int, start: int, count: int, block_bytes: int, bookmark: list[Any]
) -> list[Any]:
    """Sends the samples from `start` on. Returns the bookmark of the last packet that begins no later."""
    last_packet, seconds = bookmark
    resampler, window = _Resampler(rate), _Window(server, start - round(seconds * rate), count, block_bytes)
    for packet, frame in _frames(container, last_packet):
        if packet != last_packet and seconds * rate <= start:
            bookmark = [packet, seconds]
        last_packet, seconds = packet, seconds + frame.samples / frame.rate
        window.add(resampler.push(frame))
        if not window.missing:
            break
    else:
        window.add(resampler.flush())
    window.flush()
    return bookmark


def _answer(server: Connection, options: dict[str, str], size: int, **asked: Any) -> None:
    try:
        try:
            container = av.open(_Upload(server, size), "r", container_options=options, metadata_errors="ignore")
        except MemoryError:
            raise
        except Exception:
            raise _Unreadable(f"it is damaged, or is not a {_FORMATS} file") from None
        with container:
            bookmark = _send_window(server, container, **asked)
    except MemoryError:
        sys.exit(1)  # the next file gets a whole heap
    except Exception as error:
        reason = str(error) if isinstance(error, _Unreadable) else "its audio is damaged"
        return server.send_bytes(json.dumps({"error": reason}).encode())
    server.send_bytes(json.dumps({"bookmark": bookmark}).encode())


def _audio_codecs() -> Iterator[str]:
    for name in av.codecs_available:
        try:
            if av.Codec(name, "r").type == "audio":
                yield name
        except ValueError:  # it only encodes
            continue


def _serve(server: Connection, heap_bytes: int) -> None:
    for number in (signal.SIGINT, signal.SIGTERM):  # the server drains its requests first, and then hangs up
        signal.signal(number, signal.SIG_IGN)
    for module in pkgutil.walk_packages(av.__path__, "av."):  # it imports some late, when no file can be opened
        if module.name not in ("av.__main__", "av.datasets"):
            importlib.import_module(module.name)
    options = {
        "format_whitelist": _CONTAINERS,
        "codec_whitelist": ",".join(_audio_codecs()),  # opening a file would decode its video or its cover
        "protocol_whitelist": "none",
    }
    with open("/proc/self/status") as status:
        data_bytes = int(status.read().partition("VmData:")[2].split()[0]) << 10
    resource.setrlimit(resource.RLIMIT_DATA, (data_bytes + heap_bytes,) * 2)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    resource.setrlimit(resource.RLIMIT_NOFILE, (0, 0))
    try:
        server.send_bytes(b"{}")
        while True:
            _answer(server, options, **json.loads(server.recv_bytes()))
    except (EOFError, ConnectionError):
        return


if __name__ == "__main__":
    _serve(Connection(int(sys.argv[1])), int(sys.argv[2]))
