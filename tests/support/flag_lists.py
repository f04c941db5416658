"""The manual's lists of refused and ignored flags, written from the code's tables.

`python -m tests.support.flag_lists` brings docs/vllm.md up to date.
"""

import re
import textwrap
from collections import defaultdict
from pathlib import Path

from tonnage.config.engine_args import EngineArgs
from tonnage.config.environment import REFUSED
from tonnage.config.flag_table import flag_name, flags_of

MANUAL = Path(__file__).parents[2] / "docs/vllm.md"
_BLOCK = re.compile(r"(<!-- flag_lists: (\w+) -->\n).*?(<!-- end -->)", re.DOTALL)


def updated_manual() -> str:
    ignored = ", ".join(sorted(f"`{name}`" for name, _ in _flags("ignored")))
    blocks = {
        "refused": _table("Flags", "Why, or what to do", _flags("refused")),
        "lacking": _table("Flags", "Tonnage lacks", _flags("lacking")),
        "ignored": textwrap.fill(f"{ignored}.", 120, break_on_hyphens=False),
        "variables": _table("Variables", "Why, or what to do", [(name, why.instead) for name, why in REFUSED.items()]),
    }
    return _BLOCK.sub(lambda match: f"{match[1]}\n{blocks[match[2]]}\n\n{match[3]}", MANUAL.read_text())


def _flags(status: str) -> list[tuple[str, str]]:
    return [(flag_name(name), entry.reason) for name, entry in flags_of(EngineArgs).items() if entry.status == status]


def _table(left: str, right: str, reasons: list[tuple[str, str]]) -> str:
    names = defaultdict(list)
    for name, reason in reasons:
        names[re.sub(r"(--[\w-]+)", r"`\1`", reason)].append(f"`{name}`")
    rows = [f"| {', '.join(group)} | {reason} |" for reason, group in names.items()]
    return "\n".join([f"| {left} | {right} |", "|---|---|", *rows])


if __name__ == "__main__":
    MANUAL.write_text(updated_manual())
