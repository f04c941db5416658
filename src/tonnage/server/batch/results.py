"""The output file of a batch: one result on each line, in the order of the requests.

It is also the record of a run's progress. A result's id holds a digest of its request and one of the model's settings,
so a later run can tell whether the file is its own, and go on after the last whole line.
"""

import fcntl
import hashlib
import json
import os
import re
import stat
from collections.abc import Iterable, Iterator
from typing import IO, Self

from tonnage.config.engine_args import EngineArgs
from tonnage.config.server_args import ServerArgs
from tonnage.core.errors import InputError, TonnageError
from tonnage.core.files.json_lines import Line
from tonnage.core.sizes import KIB

VERSION = 1  # of the ids, and of the order of the lines
LINE_START = b'{"id":"'
SUCCESS_END = b',"error":null}\n'

_ID = re.compile(rb"batch_req_v(\d{1,9})_([0-9a-f]+)_([0-9a-f]+)")
_PIECE_BYTES = 64 * KIB
# The flags that decide what the answers are. Those for memory and speed may change between two parts of a run.
_ENGINE_SETTINGS = (
    *("revision", "tokenizer_revision", "tokenizer_mode", "skip_tokenizer_init", "quantization", "dtype"),
    *("kv_cache_dtype", "hf_overrides", "rope_scaling", "rope_theta", "max_model_len", "lora_modules", "seed"),
    *("runner", "convert", "task", "pooler_config", "override_pooler_config", "mm_processor_kwargs"),
    *("generation_config", "override_generation_config", "chat_template", "chat_template_content_format"),
    *("reasoning_parser", "served_model_name", "allow_control_tokens_in_messages", "disable_sliding_window"),
    *("reasoning_config", "config_format"),
)
_SERVER_SETTINGS = (
    *("default_chat_template_kwargs", "tool_call_parser", "enable_auto_tool_choice", "response_role"),
    *("exclude_tools_when_tool_choice_none", "return_tokens_as_token_ids"),
)


def settings_digest(engine: EngineArgs, server: ServerArgs) -> str:
    """Defaults are left out, so that a flag that a later version adds to the lists changes no digest."""
    models = [os.path.realpath(name) if os.path.exists(name) else name for name in (engine.model, engine.tokenizer)]
    settings: dict[str, object] = {"models": models, "dummy": engine.load_format == "dummy"}
    tables = [(engine, EngineArgs(engine.model), _ENGINE_SETTINGS), (server, ServerArgs(), _SERVER_SETTINGS)]
    for given, usual, names in tables:
        settings |= {name: getattr(given, name) for name in names if getattr(given, name) != getattr(usual, name)}
    return hashlib.sha256(json.dumps(settings, sort_keys=True, default=repr).encode()).hexdigest()[:8]


class ResultFile:
    """An output file, locked for this run. A pipe or a terminal is only written."""

    def __init__(self, path: str, settings: str, input_file: IO[bytes]) -> None:
        self.path = path
        self.written = self.failed = 0  # with those of earlier runs
        self._settings = settings
        self._end = 0  # of the last whole line
        try:
            self._is_regular = not os.path.exists(path) or os.path.isfile(path)
            self._file = open(path, "a+b" if self._is_regular else "wb", buffering=0)  # noqa: SIM115
        except OSError as error:
            raise InputError(f"cannot write {path}: {error.strerror}", "output_file") from None
        try:
            self._claim(input_file)
        except BaseException:
            self._file.close()
            raise

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._file.close()

    def result_id(self, index: int, line: Line) -> str:
        """For the request that has `index` others before it."""
        request = hashlib.sha256(b"%d " % index + line.digest).hexdigest()[:24]
        return f"batch_req_v{VERSION}_{self._settings}_{request}"

    def resume(self, requests: Iterable[Line]) -> int:
        """Returns the count of requests. Checks that the file has their results, and drops a torn last line."""
        earlier, total = self._earlier_lines(), 0
        for total, line in enumerate(requests, 1):
            if (result := next(earlier, None)) is not None:
                self._take(*result, self.result_id(total - 1, line), line)
        if (extra := next(earlier, None)) is not None and (extra[1].endswith(b"\n") or not self.written):
            raise self._not_ours("more results than the input has requests")
        if self._is_regular:
            self._file.truncate(self._end)
        return total

    def append(self, pieces: Iterable[bytes], *, failed: bool) -> None:
        """One whole line."""
        try:
            for piece in pieces:
                view = memoryview(piece)
                while view:
                    view = view[self._file.write(view) :]
        except OSError as error:
            raise self.stopped(f"cannot write {self.path}: {error.strerror}") from None
        self.written += 1
        self.failed += failed

    def sync(self) -> None:
        """A file system may report a full disk only now."""
        try:
            if self._is_regular:
                os.fsync(self._file.fileno())
        except OSError as error:
            raise self.stopped(f"cannot write {self.path}: {error.strerror}") from None

    def stopped(self, reason: str) -> TonnageError:
        advice = f"; {self.written:,} results are kept, and the same command goes on after them"
        return TonnageError(reason + (advice if self._is_regular else ""))

    def _claim(self, input_file: IO[bytes]) -> None:
        status = os.fstat(self._file.fileno())
        if not stat.S_ISREG(status.st_mode):
            return
        if os.path.samestat(status, os.fstat(input_file.fileno())):
            raise InputError(f"{self.path} is the input file: choose another --output-file", "output_file")
        try:
            fcntl.flock(self._file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise InputError(f"another run is writing {self.path}: wait for it, or choose another file") from None
        except OSError as error:
            raise InputError(f"cannot lock {self.path} ({error.strerror}): write to a local disk") from None

    def _earlier_lines(self) -> Iterator[tuple[bytes, bytes, int]]:
        """The beginning and the ending of each line, and the offset after it."""
        if not self._is_regular:
            return
        with open(self._file.fileno(), "rb", closefd=False) as file:
            file.seek(0)
            while head := file.readline(_PIECE_BYTES):
                tail = head
                while not tail.endswith(b"\n") and (piece := file.readline(_PIECE_BYTES)):
                    tail = tail[-len(SUCCESS_END) :] + piece
                yield head, tail, file.tell()

    def _take(self, head: bytes, tail: bytes, end: int, result_id: str, line: Line) -> None:
        expected, is_whole = LINE_START + result_id.encode(), tail.endswith(b"\n")
        if not is_whole and (self.written or expected.startswith(head[: len(expected)].rstrip(b"\0"))):
            return  # it is torn; after a power cut, what was not yet written can read as zeros
        if not head.startswith(expected):
            raise self._not_ours(self._difference(head, result_id, line))
        self.written += 1
        self.failed += not tail.endswith(SUCCESS_END)
        self._end = end

    def _difference(self, head: bytes, result_id: str, line: Line) -> str:
        found = _ID.match(head, len(LINE_START)) if head.startswith(LINE_START) else None
        if found is None:
            return f"something other than this run's results, on line {self.written + 1}"
        if int(found[1]) != VERSION:
            return "the results of another version of Tonnage"
        if not result_id.endswith(found[3].decode()):
            return f"the results of other requests, from the input's line {line.number} on"
        return "the results of another model, or of other flags that change the answers"

    def _not_ours(self, content: str) -> InputError:
        return InputError(f"{self.path} holds {content}: choose another --output-file, or remove it", "output_file")
