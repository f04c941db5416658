"""What a forked child may do with its parent's engine: nothing, as it has none of the engine's threads."""

import os
import weakref
from collections.abc import Callable

FORKED = (
    "this engine belongs to the process that created it, and a forked child cannot use it: "
    "create the engine in the child, or send the work to the parent"
)


def finalize_in_this_process(owner: object, clean_up: Callable[[], None]) -> Callable[[], None]:
    """`weakref.finalize`, except that it does nothing in a forked child, whose exit must leave the parent alone."""
    pid = os.getpid()
    return weakref.finalize(owner, lambda: clean_up() if os.getpid() == pid else None)
