"""Where a batch's files are: an input that is a path, a pipe or a URL, and an output that is a path or a URL."""

import contextlib
import hashlib
import os
import shutil
import sys
import tempfile
from collections.abc import Iterator
from typing import IO

from tonnage.core.errors import InputError, TonnageError
from tonnage.core.terminal import printable

_TIMEOUT_SECONDS = 300


def is_url(place: str) -> bool:
    return place.lower().startswith(("http://", "https://"))


def shown(place: str) -> str:
    """A URL's query, and what stands before its host, may be secrets."""
    if is_url(place):
        scheme, _, rest = place.partition("?")[0].partition("://")
        host, slash, path = rest.partition("/")
        place = f"{scheme}://{host.rpartition('@')[2]}{slash}{path}"
    return printable(place)


@contextlib.contextmanager
def open_input(place: str, folder: str | None) -> Iterator[IO[bytes]]:
    """A file that can be read twice. A download or a pipe is first copied to a temporary file in `folder`."""
    with contextlib.ExitStack() as stack:
        try:
            if is_url(place):
                file: IO[bytes] = stack.enter_context(tempfile.TemporaryFile(dir=folder))
                _download(place, file)
            else:
                file = sys.stdin.buffer if place == "-" else stack.enter_context(open(os.path.expanduser(place), "rb"))
            if not file.seekable():
                pipe, file = file, stack.enter_context(tempfile.TemporaryFile(dir=folder))
                shutil.copyfileobj(pipe, file)
            file.flush()
        except OSError as error:
            raise InputError(f"cannot read {shown(place)}: {error.strerror}", "input_file") from None
        yield file


def local_output(place: str, folder: str | None) -> str:
    """The file that is written. Results for a URL wait under a name that the next run of the command finds."""
    if not is_url(place):
        return "/dev/stdout" if place == "-" else os.path.expanduser(place)
    digest = hashlib.sha256(place.partition("?")[0].encode(errors="replace")).hexdigest()[:16]
    return os.path.join(folder or ".", f"tonnage-batch-{digest}.jsonl")


def upload(path: str, url: str) -> None:
    """Asks the host not to replace what is at the URL, and removes the local file once it is there."""
    import httpx2

    try:
        with open(path, "rb") as file:
            reply = httpx2.put(url, content=file, headers={"If-None-Match": "*"}, timeout=_TIMEOUT_SECONDS)
        problem = None if reply.is_success else f"status {reply.status_code}"
        if reply.status_code == 412:
            problem = "there is a file already"
    except (httpx2.HTTPError, httpx2.InvalidURL) as error:
        problem = printable(str(error)) or type(error).__name__
    if problem:
        raise TonnageError(f"cannot upload to {shown(url)} ({problem}): the results are in {path}")
    os.unlink(path)


def _download(url: str, file: IO[bytes]) -> None:
    import httpx2

    try:
        with httpx2.stream("GET", url, follow_redirects=True, timeout=_TIMEOUT_SECONDS) as reply:
            if not reply.is_success:
                raise InputError(f"cannot download {shown(url)}: status {reply.status_code}", "input_file")
            file.writelines(reply.iter_bytes())
    except (httpx2.HTTPError, httpx2.InvalidURL) as error:
        reason = printable(str(error)) or type(error).__name__
        raise InputError(f"cannot download {shown(url)}: {reason}", "input_file") from None
