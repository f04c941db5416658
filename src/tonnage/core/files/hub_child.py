"""The program that calls huggingface_hub for `hub.py`: one JSON request on stdin, one JSON reply on stdout.

In a process of its own, the library and Xet's download buffers take none of the server's memory, a Hub that does not
answer can be walked away from, and a download can delete its partial file even after the server was killed.
"""

import base64
import contextlib
import json
import logging
import os
import re
import signal
import sys
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any, TypeVar

import huggingface_hub as hub
from huggingface_hub import constants, errors
from huggingface_hub.file_download import repo_folder_name
from huggingface_hub.utils._fixes import WeakFileLock
from huggingface_hub.utils._headers import build_hf_headers

_CACHED_SECONDS = 4  # to wait for the Hub when the cache can stand in for it
_UNCACHED_SECONDS = 30
_RETRY_PAUSES = (0.5, 2, 4)  # in seconds, after a 429 or a 5xx
_PARALLEL_REQUESTS = 16
_PROBE = "config.json"  # the Hub names the commit even if there is no such file

_Result = TypeVar("_Result")


class Repo:
    """A Hub repository in the child process. Its public methods are the operations that a request can name."""

    def __init__(self, repo_id: str, revision: str, cache_dir: str | None, token: str | bool | None) -> None:
        self._id, self._revision, self._token = repo_id, revision, token
        self._cache = Path(cache_dir or constants.HF_HUB_CACHE).expanduser()
        self._home = self._cache / repo_folder_name(repo_id=repo_id, repo_type="model")
        self._options: dict[str, Any] = {"cache_dir": self._cache, "token": token}

    def resolve(self) -> dict[str, Any]:
        """The revision's commit and its files, from the Hub or else from the cache."""
        commit = cached = self._cached_commit()
        has_copy = cached is not None and (self._home / "snapshots" / cached).is_dir()
        seconds = _CACHED_SECONDS if has_copy else _UNCACHED_SECONDS
        failure = None
        if commit != self._revision or self._cached_listing(commit) is None:
            try:
                commit = _within(seconds, lambda: self._current_commit(_RETRY_PAUSES[: 1 if has_copy else None]))
            except Exception as error:
                failure = _failure(error)
        if commit is None:
            return {"failure": failure}
        # A gated repository lists its files without a token, but a mirror may list none.
        if self._cached_listing(commit) is None and (failure is None or failure["kind"] == "gated"):
            with contextlib.suppress(Exception):
                _within(seconds, lambda: self._cache_listing(commit))
        if cached is None:
            _within(seconds, self._update_ref)
        marks = self._home / ".no_exist" / commit
        return {
            "failure": failure,
            "commit": commit,
            "snapshot": str(self._home / "snapshots" / commit),
            "listing": self._cached_listing(commit),
            "absent": [str(mark.relative_to(marks)) for mark in marks.rglob("*") if mark.is_file()],
            "ref_is_stale": cached not in (None, commit),
        }

    def download(self, commit: str, filenames: list[str], update_ref: bool) -> dict[str, Any]:
        self._delete_abandoned_downloads()
        paths = []
        for filename in filenames:
            try:
                paths.append(hub.hf_hub_download(self._id, filename, revision=commit, **self._options))
            except Exception as error:
                return {"paths": paths, "failure": _failure(error)}
        if update_ref:
            self._update_ref()
        return {"paths": paths, "failure": None}

    def read(self, commit: str, spans: list[tuple[str, int, int]]) -> dict[str, Any]:
        """Byte ranges of files, in base64. One that cannot be had is empty."""
        with ThreadPoolExecutor(_PARALLEL_REQUESTS) as pool:
            pieces = pool.map(lambda span: self._read_range(commit, *span), spans)
            return {"pieces": [base64.b64encode(piece).decode() for piece in pieces]}

    def _cached_commit(self) -> str | None:
        try:
            ref = hub.resolve_revision(self._id, revision=self._revision, local_files_only=True, **self._options)
        except (errors.RevisionResolutionError, OSError):
            return None
        return ref.resolved if re.fullmatch("[0-9a-f]{40}", ref.resolved) else None

    def _current_commit(self, pauses: tuple[float, ...]) -> str:
        for pause in pauses:
            try:
                return self._ask_for_commit()
            except errors.HfHubHTTPError as error:
                if error.response.status_code != 429 and error.response.status_code < 500:
                    raise
            time.sleep(pause)
        return self._ask_for_commit()

    def _ask_for_commit(self) -> str:
        """Asks for a file, since the API also answers for a gated repository whose files it would then refuse."""
        url = hub.hf_hub_url(self._id, _PROBE, revision=self._revision)
        try:
            commit = hub.get_hf_file_metadata(url, token=self._token).commit_hash
        except (errors.RevisionNotFoundError, errors.RepositoryNotFoundError):
            raise
        except errors.HfHubHTTPError as error:
            if error.response.status_code != 404:
                raise
            commit = error.response.headers.get("X-Repo-Commit")
        commit = commit or hub.model_info(self._id, revision=self._revision, token=self._token).sha
        if not commit or not re.fullmatch("[0-9a-f]{40}", commit):
            raise ConnectionError("its answer names no commit")
        return commit

    def _cached_listing(self, commit: str | None) -> list[str] | None:
        try:
            tree = hub.get_cached_repo_tree(self._id, revision=commit, cache_dir=self._cache)
        except errors.CachedRepoTreeNotFoundError:
            return None
        return [file.path for file in tree] or None

    def _cache_listing(self, commit: str) -> None:
        with hub.utils.disable_progress_bars():  # type: ignore[attr-defined]
            hub.snapshot_download(self._id, revision=commit, allow_patterns=[], **self._options)

    def _update_ref(self) -> None:
        """The library records a revision's commit whenever it is asked for something by that revision."""
        with contextlib.suppress(Exception):  # the cache may be read-only
            try:
                with hub.utils.disable_progress_bars():  # type: ignore[attr-defined]
                    hub.hf_hub_download(self._id, _PROBE, revision=self._revision, **self._options)
            except errors.LocalEntryNotFoundError:
                hub.resolve_revision(self._id, revision=self._revision, **self._options)

    def _delete_abandoned_downloads(self) -> None:
        """The partial files of downloads that were killed. The library never resumes them."""
        for path in self._home.glob("blobs/*.????????.incomplete"):
            lock = self._cache / ".locks" / self._home.name / f"{path.name.partition('.')[0]}.lock"
            with contextlib.suppress(OSError), WeakFileLock(lock, timeout=0.1):
                if time.time() - path.stat().st_mtime > 1:  # some shared file systems grant every lock
                    path.unlink()

    def _read_range(self, commit: str, filename: str, offset: int, count: int) -> bytes:
        url = hub.hf_hub_url(self._id, filename, revision=commit)
        headers = {**build_hf_headers(token=self._token), "Range": f"bytes={offset}-{offset + count - 1}"}
        data = bytearray()
        try:
            with hub.get_session().stream(
                "GET", url, headers=headers, follow_redirects=True, timeout=_UNCACHED_SECONDS
            ) as answer:
                if offset and answer.status_code != 206:  # a mirror that ignores ranges
                    return b""
                for piece in answer.raise_for_status().iter_bytes():
                    data += piece
                    if len(data) >= count:
                        break
        except Exception:  # no such file, no access, no network
            return b""
        return bytes(data[:count])


def _within(seconds: float, call: Callable[[], _Result]) -> _Result:
    """Raises TimeoutError when the time is up, whatever the library's own timeouts and retries."""
    result = Future[_Result]()

    def run() -> None:
        try:
            result.set_result(call())
        except Exception as error:
            result.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return result.result(seconds)


def _failure(error: BaseException) -> dict[str, str]:
    """What went wrong, as one of the kinds that `hub.py` explains."""
    if isinstance(error, errors.LocalEntryNotFoundError) and error.__cause__:
        error = error.__cause__
    detail = (str(error).strip() or type(error).__name__).splitlines()[0][:200]
    if isinstance(error, errors.OfflineModeIsEnabled):
        kind = "offline"
    elif isinstance(error, errors.GatedRepoError):
        kind = "gated"
    elif isinstance(error, errors.RevisionNotFoundError):
        kind = "no_revision"
    elif isinstance(error, errors.RepositoryNotFoundError):
        kind = "no_repository"
    elif isinstance(error, errors.RemoteEntryNotFoundError):
        kind = "no_file"
    elif isinstance(error, errors.HfHubHTTPError):
        status = error.response.status_code
        kind = {401: "denied", 403: "denied", 404: "not_found", 429: "rate_limit"}.get(status, "server_error")
        detail = str(status)
    elif isinstance(error, OSError) and error.errno and not isinstance(error, ConnectionError | TimeoutError):
        kind = "disk"
    else:
        kind = "no_answer"
    return {"kind": kind, "detail": detail}


def _interrupt_when_abandoned(main_thread: int) -> None:
    """The parent keeps stdin open for as long as it waits."""
    os.read(0, 1)
    signal.pthread_kill(main_thread, signal.SIGINT)
    time.sleep(5)
    os._exit(1)


def main() -> None:
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.default_int_handler)
    logging.getLogger("huggingface_hub._snapshot_download").setLevel(logging.ERROR)  # it warns that it got no files
    replies = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    with contextlib.suppress(KeyboardInterrupt, BrokenPipeError):
        request = json.loads(sys.stdin.readline())
        threading.Thread(target=_interrupt_when_abandoned, args=(threading.get_ident(),), daemon=True).start()
        try:
            reply = getattr(Repo(**request["repo"]), request["operation"])(**request["arguments"])
        except Exception as error:
            reply = {"failure": _failure(error)}
        print(json.dumps(reply), file=replies, flush=True)
    os._exit(0)  # a thread may still be waiting for the Hub


if __name__ == "__main__":
    main()
