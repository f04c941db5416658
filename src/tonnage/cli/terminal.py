"""Prints a report: in colour on a terminal, and in ASCII where the encoding lacks the bars' characters."""

import os
import sys

from tonnage.planner.report import FREE_GLYPH, GLYPHS

_BAR = "".join([*GLYPHS.values(), FREE_GLYPH])
_IN_ASCII = str.maketrans(_BAR, "r#eagsltwd=.")
_COLOURS = (
    "white", "blue", "bright_cyan", "yellow", "magenta", "red", "cyan", "bright_blue", "bright_yellow", "bright_red",
    "green", "dim",
)  # fmt: skip
_STYLES = {
    **{f"{glyph}+": colour for glyph, colour in zip(_BAR, _COLOURS, strict=True)},
    r"(?m)^[A-Z][\w ()]{0,24}:(?= |$)": "bold",
    r"(?m)^Fits\b": "bold green",
    r"does not fit(?=:)|cannot run|would refuse": "bold red",
    r"(?<![\w-])--[a-z][\w-]*": "cyan",
}


def show(report: str) -> None:
    try:
        _BAR.encode(sys.stdout.encoding or "ascii")
    except UnicodeEncodeError:
        report = report.translate(_IN_ASCII)
    if not sys.stdout.isatty() or os.environ.get("NO_COLOR"):
        print(report)
        return
    from rich.console import Console
    from rich.text import Text

    text = Text(report)
    for pattern, style in _STYLES.items():
        text.highlight_regex(pattern, style)
    Console().print(text, soft_wrap=True)
