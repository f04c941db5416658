"""Lenient checking for `plan` and `doctor`, which go on without a bad flag unless the plan depends on it."""

from collections.abc import Callable, Mapping
from typing import Any, TypeVar

from tonnage.config.engine_args import EngineArgs
from tonnage.config.flag_table import flag_name, flags_of
from tonnage.core.errors import InputError

T = TypeVar("T")

BANDWIDTH_FLAGS = {
    "ram_bandwidth": "of the host's RAM (measured here; 60 with --gpu)",
    "bus_bandwidth": "between the host and each GPU (25)",
    "disk_bandwidth": "of the disk (3)",
}
# In no table, as `serve` lacks them.
_PLAN_COMMAND_FLAGS = ("config", "gpu", "gpu_count", "concurrency", *BANDWIDTH_FLAGS)
PLAN_FLAGS = frozenset(name for name, entry in flags_of(EngineArgs).items() if entry.affects_plan).union(
    _PLAN_COMMAND_FLAGS
)


def without_refused(use: Callable[[dict[str, Any]], T], flags: Mapping[str, Any], refusals: dict[str, str]) -> T:
    """Calls `use` with the flags, less those that it refuses and that no plan depends on.

    Each one that is left out is added to `refusals`, by name, with the reason.
    """
    kept = {name: value for name, value in flags.items() if name not in refusals}
    while True:
        try:
            return use(kept)
        except InputError as error:
            if error.param is None or error.param in PLAN_FLAGS or kept.pop(error.param, None) is None:
                raise
            # One flag may be refused only because another was left out.
            follows = any(f"needs {flag_name(name)}" in str(error) for name in refusals)
            refusals[error.param] = "" if follows else str(error)
