"""A model's repository on the Hugging Face Hub, at one commit. huggingface_hub keeps the cache, in `hub_child.py`."""

import base64
import json
import logging
import re
import subprocess
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

from tonnage.core.errors import InputError, TonnageError

logger = logging.getLogger("tonnage")

_WEIGHTS = re.compile(r"[^/]*\.safetensors|.*\.gguf")
# For each kind of failure: what happened, and what to do.
_FAILURES = {
    "offline": ("HF_HUB_OFFLINE is set", "start once without it"),
    "gated": ("the model is gated", "accept its terms on its Hub page, then set HF_TOKEN or pass --hf-token"),
    "no_repository": ("the Hub shows no such model", "check the name, or set HF_TOKEN if the model is private"),
    "no_revision": ("the Hub no longer has its commit", "try again, or check --revision"),
    "no_file": ("the Hub lists the file but does not serve it", "try again"),
    "not_found": ("the Hub answered 404", "check the name and HF_ENDPOINT, or try again"),
    "denied": ("the Hub answered {}", "check the name, HF_TOKEN and HF_ENDPOINT"),
    "rate_limit": ("the Hub's rate limit is used up (429)", "wait, or set HF_TOKEN for a higher limit"),
    "server_error": ("the Hub answered {}", "try again"),
    "no_answer": ("the Hugging Face Hub cannot be reached ({})", "check the connection and HF_ENDPOINT"),
    "disk": ("the cache cannot be written ({})", "make room, or choose another with --download-dir"),
}


class UnreachableError(InputError):
    """A file is not cached and the Hub did not give it, so the model may or may not have it."""


class Span(NamedTuple):
    """A byte range of a file."""

    filename: str
    offset: int
    size_bytes: int


@dataclass
class _Snapshot:
    commit: str
    folder: Path
    listing: frozenset[str] | None  # every file of the commit, if that is known
    absent: set[str]  # without a listing, the files that the Hub has said it lacks
    failure: Mapping[str, str] | None  # why the Hub is not asked again
    ref_is_stale: bool  # the cache still maps the revision to an older commit


class HubRepo:
    """A repository on the Hugging Face Hub, read through its local cache.

    The revision is resolved at the first use, and every file then comes from that commit.
    """

    def __init__(self, repo_id: str, revision: str | None, cache_dir: str | None, token: str | bool | None) -> None:
        self._id, self._revision = repo_id, revision or "main"
        cache_dir = str(cache_dir) if cache_dir else None
        self._repo = {"repo_id": repo_id, "revision": self._revision, "cache_dir": cache_dir, "token": token}

    def cached(self, filename: str) -> Path | None:
        path = self._snapshot.folder / filename
        return path if path.is_file() else None

    def has(self, filename: str) -> bool | None:
        """None if that is not known. Asks the Hub nothing."""
        snapshot = self._snapshot
        if self.cached(filename):
            return True
        if snapshot.listing is not None:
            return filename in snapshot.listing
        return False if filename in snapshot.absent else None

    def filenames(self) -> list[str]:
        """What the repository holds, or what is cached of it if there is no listing."""
        return sorted(self._snapshot.listing or (path.name for path in self._snapshot.folder.glob("*")))

    def fetch(self, filenames: Sequence[str]) -> list[Path | None]:
        """The files, downloaded if need be, with None for one that the repository lacks. Raises UnreachableError."""
        snapshot = self._snapshot
        paths = {name: self.cached(name) for name in filenames}
        wanted = [name for name in filenames if paths[name] is None and self.has(name) is not False]
        if wanted and snapshot.failure:
            raise self._unreachable(wanted[0], snapshot.failure)
        # Until the new commit's weights are here, a start without the Hub is better served by the old commit.
        weights = [name for name in filenames if _WEIGHTS.fullmatch(name)]
        update_ref = snapshot.ref_is_stale and any(self.has(name) is not False for name in weights)
        if wanted or update_ref:
            reply = self._call("download", commit=snapshot.commit, filenames=wanted, update_ref=update_ref)
            downloaded = [Path(path) for path in reply.get("paths", ())]
            paths.update(zip(wanted, downloaded, strict=False))
            if reply["failure"] and wanted:
                self._mark_absent(wanted[len(downloaded)], reply["failure"])
                return self.fetch(filenames)
            snapshot.ref_is_stale = snapshot.ref_is_stale and not update_ref
        return [paths[name] for name in filenames]

    def read(self, spans: Sequence[Span]) -> list[bytes]:
        """Parts of files, without downloading them. One that cannot be had is empty."""
        reply = {} if self._snapshot.failure else self._call("read", commit=self._snapshot.commit, spans=spans)
        return [base64.b64decode(piece) for piece in reply.get("pieces", [""] * len(spans))]

    def unreadable(self, filename: str) -> UnreachableError:
        """The error for a file of which `read` gave nothing."""
        cause, fix = _explained(self._snapshot.failure or {"kind": "no_file", "detail": ""})
        return UnreachableError(f"{filename} of {self._id} is not cached, and {cause}: {fix}")

    @cached_property
    def _snapshot(self) -> _Snapshot:
        reply = self._call("resolve")
        failure = reply["failure"]
        if failure and failure["kind"] == "no_revision":
            raise InputError(f"{self._id} has no revision {self._revision!r}: check --revision")
        if "commit" not in reply:
            cause, fix = _explained(failure)
            raise InputError(f"{self._id} is neither a folder here nor a cached model, and {cause}: {fix}")
        if failure and failure["kind"] != "offline":
            logger.warning("Using the cached commit %s of %s, as %s", reply["commit"], self._id, _explained(failure)[0])
        else:
            logger.info("Using commit %s of %s", reply["commit"], self._id)
        listing = None if reply["listing"] is None else frozenset(reply["listing"])
        folder, absent = Path(reply["snapshot"]), set(reply["absent"])
        return _Snapshot(reply["commit"], folder, listing, absent, failure, reply["ref_is_stale"])

    def _mark_absent(self, filename: str, failure: Mapping[str, str]) -> None:
        """Raises unless the failure shows that there is no such file. A mirror's bare 404 holds for this run only."""
        if failure["kind"] not in ("no_file", "not_found") or self._snapshot.listing is not None:
            raise self._unreachable(filename, failure)
        self._snapshot.absent.add(filename)

    def _unreachable(self, filename: str, failure: Mapping[str, str]) -> UnreachableError:
        cause, fix = _explained(failure)
        if self.has(filename):
            return UnreachableError(f"{filename} of {self._id} is not cached, and {cause}: {fix}")
        return UnreachableError(
            f"{self._id} may have a {filename}, which would change its results, but it is not cached, and {cause}: "
            f"{fix}. To use only what is cached, give {self._snapshot.folder} as the model"
        )

    def _call(self, operation: str, **arguments: Any) -> dict[str, Any]:
        request = {"repo": self._repo, "operation": operation, "arguments": arguments}
        command = [sys.executable, "-P", str(Path(__file__).with_name("hub_child.py"))]
        # In a session of its own, it outlives a signal to our group, sees stdin close, and cleans up.
        with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, start_new_session=True) as child:
            assert child.stdin and child.stdout
            child.stdin.write(json.dumps(request).encode() + b"\n")
            child.stdin.flush()
            line = child.stdout.readline()
        if not line:
            raise TonnageError(f"the process that fetches {self._id} ended early, with status {child.returncode}")
        reply: dict[str, Any] = json.loads(line)
        return reply


def _explained(failure: Mapping[str, str]) -> tuple[str, str]:
    cause, fix = _FAILURES[failure["kind"]]
    return cause.format(failure["detail"]), fix
