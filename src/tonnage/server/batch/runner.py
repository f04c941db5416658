"""Runs a batch's requests side by side, and writes their results in order."""

import asyncio
import functools
import heapq
import itertools
import logging
import sqlite3
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import IO, Any

from pydantic_core import to_json

from tonnage.core.errors import TonnageError
from tonnage.core.files.json_lines import Line, read_lines
from tonnage.core.terminal import printable
from tonnage.server.app import create_app
from tonnage.server.batch.call import AppCall, Failure
from tonnage.server.batch.requests import RequestReader, guess_custom_id
from tonnage.server.batch.results import LINE_START, SUCCESS_END, ResultFile
from tonnage.server.batch.scratch import Scratch
from tonnage.server.http.errors import error_body
from tonnage.server.serving.state import ServerState

logger = logging.getLogger("tonnage")

# Behind a slow request, this many times the requests in flight may finish and wait. They wait on disk.
_WINDOW_FACTOR = 32
_GROWTH = 0.125  # what each finished request adds to the bound on those in flight, after the queue was full
_MAX_WARNINGS = 100
_NO_ROOM = (413, 429)  # which may be due to the other requests


@dataclass(order=True, slots=True)
class _Job:
    """One request, from when it is read until its result is complete."""

    position: int  # the number of requests before it
    line: Line = field(compare=False)  # without its data, which is in the scratch database
    is_alone: bool = field(default=False, compare=False)  # no other was in flight during its last try
    custom_id: str | int | None = field(default=None, compare=False)


class BatchRunner:
    """Keeps the engine's queue full, and never holds more than the requests that are in flight."""

    def __init__(self, server: ServerState, results: ResultFile, max_inflight: int) -> None:
        self._engine, self._app, self._reader = server.engine, create_app(server), RequestReader(server.engine)
        self._results = results
        self._max_inflight = max_inflight
        self._limit = float(max_inflight)  # lower for a while, when the queue has been full
        self._running: dict[asyncio.Task[Failure | None], _Job] = {}
        self._retries: list[_Job] = []  # a heap
        self._finished: dict[int, bool] = {}  # by position, until they are written: whether each failed
        self._next_position = results.written
        self._warnings = 0
        self._scratch = Scratch()

    async def run(self, file: IO[bytes], name: str, advance: Callable[[], None]) -> None:
        """Runs the requests that have no result yet. `advance` is called as each finishes."""
        lines = itertools.islice(read_lines(file, name, self._reader.max_line_bytes), self._results.written, None)
        ended: asyncio.Queue[asyncio.Task[Failure | None]] = asyncio.Queue()
        try:
            while True:
                while len(self._running) < int(self._limit) and (job := self._next_job(lines)):
                    job.is_alone = self._limit < 2
                    task = asyncio.create_task(self._attempt(job))
                    task.add_done_callback(ended.put_nowait)
                    self._running[task] = job
                if not self._running:
                    return self._results.sync()
                task = await ended.get()
                if self._settle(self._running.pop(task), task.result()):
                    advance()
        except sqlite3.OperationalError as error:
            raise self._results.stopped(f"cannot write a temporary file ({error}): set TMPDIR") from None
        finally:
            for task in self._running:
                task.cancel()
            await asyncio.gather(*self._running, return_exceptions=True)
            self._scratch.close()

    def _next_job(self, lines: Iterator[Line]) -> _Job | None:
        if self._retries:
            return heapq.heappop(self._retries)
        if self._next_position - self._results.written >= _WINDOW_FACTOR * self._max_inflight:
            return None
        if (line := next(lines, None)) is None:
            return None
        job = _Job(self._next_position, line._replace(data=b""))
        self._scratch.keep_request(job.position, line.data)
        self._next_position += 1
        return job

    async def _attempt(self, job: _Job) -> Failure | None:
        """After a success, the scratch database has the result's line but for its ending."""
        try:
            with self._engine.reserve.lease(0) as lease:
                fields = self._parse(job)
                write = functools.partial(self._scratch.add_piece, job.position)
                call = AppCall(await self._reader.http_request(fields, lease), write)
            del fields
            write(self._line_start(job, 200))
            return await call.run(self._app)
        except TonnageError as error:
            body = error_body(error)
            return Failure(body["code"], body)

    def _parse(self, job: _Job) -> dict[str, Any]:
        line = job.line._replace(data=self._scratch.request(job.position))
        try:
            fields = self._reader.parse(line)
        except TonnageError:
            job.custom_id = guess_custom_id(line)
            raise
        job.custom_id = fields["custom_id"]
        return fields

    def _settle(self, job: _Job, failure: Failure | None) -> bool:
        """Returns whether the job has finished, or else will be tried again."""
        if failure:
            self._scratch.drop_pieces(job.position)
            if self._engine.errored:
                raise self._results.stopped(failure.message)
            if failure.status in _NO_ROOM and job.line.is_whole:
                if not job.is_alone:
                    heapq.heappush(self._retries, job)
                    self._limit = max(1, min(self._limit, len(self._running)))
                    return False
                if not self._retries:  # the limit was lowered for this line, and not for a full queue
                    self._limit = self._max_inflight
            self._warn(job, f"failed with {failure.status}: {failure.message}")
        number = job.line.number
        if job.custom_id is not None and (first := self._scratch.first_line_with(job.custom_id, number)) != number:
            self._warn(job, f"has the same custom_id as line {first}; each gets a result")
        self._scratch.add_piece(job.position, self._failure_line(job, failure) if failure else b"}" + SUCCESS_END)
        self._scratch.drop_request(job.position)
        self._finished[job.position] = failure is not None
        self._limit = min(self._max_inflight, self._limit + _GROWTH)
        while (position := self._results.written) in self._finished:
            self._results.append(self._scratch.pieces(position), failed=self._finished.pop(position))
            self._scratch.drop_pieces(position)
        return True

    def _line_start(self, job: _Job, status: int) -> bytes:
        result_id = self._results.result_id(job.position, job.line).encode()
        start = b'%b%b","custom_id":%b' % (LINE_START, result_id, to_json(job.custom_id))
        return b'%b,"response":{"status_code":%d,"request_id":"%b","body":' % (start, status, result_id)

    def _failure_line(self, job: _Job, failure: Failure) -> bytes:
        """The error is in the response's body, as OpenAI has it, and beside the response, as vLLM has it."""
        error = {**failure.body, "message": failure.message, "code": failure.status, "line": job.line.number}
        return b'%b%b},"error":%b}\n' % (self._line_start(job, failure.status), to_json(failure.body), to_json(error))

    def _warn(self, job: _Job, what: str) -> None:
        self._warnings += 1
        if self._warnings <= _MAX_WARNINGS:
            name = "" if job.custom_id is None else f" ({job.custom_id!r:.80})"
            logger.warning("%s", printable(f"Line {job.line.number}{name} {what:.400}"))
        if self._warnings == _MAX_WARNINGS:
            logger.warning("No more lines are named here; the results have each error")
