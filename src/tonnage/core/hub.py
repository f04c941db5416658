"""A model's repository on the Hugging Face Hub, read from the local cache where it can be."""

import contextlib
import logging
import os
import re
from pathlib import Path

from tonnage.core.errors import InputError, TonnageError

logger = logging.getLogger("tonnage")


class HubRepo:
    """Cache hits follow huggingface_hub's documented layout, so they cost neither a round trip nor its import.

    The first file found fixes the commit, and the other files come from the same one.
    """

    def __init__(self, repo_id: str, revision: str | None, cache_dir: str | None, token: str | bool | None) -> None:
        self._repo_id = repo_id
        self._revision = revision or "main"
        self._token = token
        self._cache = Path(cache_dir).expanduser() if cache_dir else _default_cache()
        self._home = self._cache / f"models--{repo_id.replace('/', '--')}"
        self._commit = self._cached_commit()
        self.is_reachable = True  # until a download finds otherwise

    @property
    def _pinned_revision(self) -> str:
        return self._commit or self._revision

    @property
    def _snapshot(self) -> Path:
        return self._home / "snapshots" / self._pinned_revision

    def fetch(self, filename: str) -> Path | None:
        """The file, or None if the repository lacks it, or if it is not cached and the Hub is out of reach."""
        if self._commit is not None:
            if cached := self.cached(filename):
                return cached
            if self._absence_mark(self._commit, filename).is_file():
                return None
        return self._download(filename) if self.is_reachable else None

    def cached(self, filename: str) -> Path | None:
        path = self._snapshot / filename
        return path if path.is_file() else None

    def read_start(self, filename: str, count: int) -> bytes | None:
        """A file's first bytes, or None if they cannot be had. No more is read even if a mirror ignores the range."""
        from huggingface_hub import constants, get_session, hf_hub_url
        from huggingface_hub.utils._headers import build_hf_headers

        url = hf_hub_url(self._repo_id, filename, revision=self._pinned_revision)
        headers = {**build_hf_headers(token=self._token), "Range": f"bytes=0-{count - 1}"}
        data = bytearray()
        try:
            with get_session().stream(
                "GET", url, headers=headers, follow_redirects=True, timeout=constants.HF_HUB_DOWNLOAD_TIMEOUT
            ) as answer:
                for piece in answer.raise_for_status().iter_bytes():
                    data += piece
                    if len(data) >= count:
                        break
        except Exception:  # no such file, no access, no network
            return None
        return bytes(data[:count])

    def filenames(self) -> list[str]:
        """What the repository holds, or what is cached of it if the Hub does not say."""
        from huggingface_hub import list_repo_files

        try:
            return list_repo_files(self._repo_id, revision=self._pinned_revision, token=self._token)
        except Exception:  # no access, no network, or a mirror that lists nothing
            return sorted(path.name for path in self._snapshot.glob("*"))

    def _cached_commit(self) -> str | None:
        if re.fullmatch(r"[0-9a-f]{40}", self._revision):
            return self._revision
        try:
            return (self._home / "refs" / self._revision).read_text().strip()
        except OSError:
            return None

    def _absence_mark(self, commit: str, filename: str) -> Path:
        return self._home / ".no_exist" / commit / filename

    def _download(self, filename: str) -> Path | None:
        from huggingface_hub import errors, hf_hub_download

        try:
            revision = self._pinned_revision
            path = hf_hub_download(self._repo_id, filename, revision=revision, cache_dir=self._cache, token=self._token)
        except errors.RevisionNotFoundError:
            raise InputError(f"{self._repo_id} has no revision {self._revision!r}: check --revision") from None
        except errors.GatedRepoError:
            raise InputError(
                f"{self._repo_id} is gated: accept its terms on its Hub page, then set HF_TOKEN or pass --hf-token"
            ) from None
        except errors.RepositoryNotFoundError:
            raise self._unknown_model() from None
        except (errors.EntryNotFoundError, errors.HfHubHTTPError) as error:
            # A mirror's plain 403 or 404 arrives wrapped in an error that blames the connection.
            answer = error if isinstance(error, errors.HfHubHTTPError) else error.__cause__
            if isinstance(error, errors.RemoteEntryNotFoundError):  # the repository is there, and has told its commit
                self._commit = self._commit or self._cached_commit()
            status = answer.response.status_code if isinstance(answer, errors.HfHubHTTPError) else None
            if status in (401, 403, 404) and self._commit is None:
                raise self._unknown_model() if status != 404 else self._no_such_file(filename) from None
            if status == 404 and self._commit is not None:
                self._remember_absence(self._absence_mark(self._commit, filename))
            else:
                self.is_reachable = False
                if self._commit is not None:
                    logger.info("The Hugging Face Hub did not answer for %s; using cached files only", self._repo_id)
            return None
        except Exception as error:  # a full disk, or whatever the HTTP client raises when a transfer breaks off
            raise TonnageError(f"could not download {filename} of {self._repo_id}: {error}") from error
        self._commit = Path(path).parts[-1 - len(Path(filename).parts)]  # .../snapshots/COMMIT/filename
        return Path(path)

    def _unknown_model(self) -> InputError:
        return InputError(
            f"{self._repo_id} is neither a folder here nor a model on the Hugging Face Hub: check the name, "
            "or set HF_TOKEN if the model is private"
        )

    def _no_such_file(self, filename: str) -> InputError:
        return InputError(f"the Hugging Face Hub has no {filename} for {self._repo_id}: check the name and --revision")

    @staticmethod
    def _remember_absence(mark: Path) -> None:
        """huggingface_hub leaves these marks itself, but not when a mirror answers."""
        with contextlib.suppress(OSError):  # the cache may be read-only
            mark.parent.mkdir(parents=True, exist_ok=True)
            mark.touch()


def _default_cache() -> Path:
    env = os.environ.get
    home = env("HF_HOME") or f"{env('XDG_CACHE_HOME') or '~/.cache'}/huggingface"
    return Path(os.path.expandvars(env("HF_HUB_CACHE") or env("HUGGINGFACE_HUB_CACHE") or f"{home}/hub")).expanduser()
