"""What the child tells its parent before each kernel runs, so that a crash or a hang can be laid to a candidate."""

import contextlib
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, ClassVar

from tonnage.kernels.cuda.choice import KernelChoice

Name = tuple[str, str]  # of a candidate: its operation, and its own name


class WrongResultError(Exception):
    """A kernel gave a wrong result, or wrote where it must not. The message completes "the kernel ..."."""


class Watch:
    """Follows one case: what is running, and which candidates have been granted to each call."""

    def __init__(self, send: Callable[..., None], synchronize: Callable[[], None]) -> None:
        self.granted: dict[Name, None] = {}  # in order
        self._send, self._synchronize = send, synchronize
        self._by_call: defaultdict[object, dict[Name, None]] = defaultdict(dict)
        self._what: str | None = None
        self._call: object = None

    @contextlib.contextmanager
    def testing(self, what: str, call: object = None) -> Iterator[None]:
        """A failure in this block is a kernel's. One elsewhere is the self-test's own, and proves nothing."""
        self._what, self._call = what, call
        self._report()
        yield
        self._synchronize()
        self._what = self._call = None
        self._report()

    def grant(self, name: Name) -> None:
        if name not in self._by_call[self._call]:
            self._by_call[self._call][name] = self.granted[name] = None
            self._report()

    def _report(self) -> None:
        own = self._by_call[self._call] if self._call is not None else None
        self._send(testing=self._what, suspects=list(own or self.granted))


@dataclass(frozen=True)
class WatchedChoice(KernelChoice):
    """A choice that tells a `Watch` of each candidate that it grants."""

    watch: Any = field(default=None, compare=False)
    probing: ClassVar[bool] = True  # so that libraries take the short spans of the test

    def uses(self, operation: str, name: str) -> bool:
        if granted := super().uses(operation, name):
            self.watch.grant((operation, name))
        return granted
