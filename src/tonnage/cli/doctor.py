"""`tonnage doctor`: reads another engine's log, and prints its diagnosis."""

import argparse
import gzip
import json
import os
import re
import sys
import zlib
from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any

from tonnage.cli.parser import FlagParser
from tonnage.cli.terminal import show
from tonnage.core.errors import InputError
from tonnage.core.terminal import printable
from tonnage.doctor.diagnose import diagnose
from tonnage.planner.hardware.gpus import checked_count, find_gpus


def run(words: Sequence[str]) -> int:
    parser = FlagParser("doctor", "Say why vLLM or SGLang ran out of memory, and what would help.")
    parser.usage = "%(prog)s LOG [flags]"
    parser.add_argument("log", nargs="?", metavar="LOG", help="a file, or - for standard input")
    parser.add_argument("--model", help="a Hugging Face id or a folder, in place of the one that the log names")
    parser.add_argument("--gpu", metavar="NAME", help="the GPU that it ran on, like 4090 or 24GiB")
    parser.add_argument("--gpu-count", metavar="N", type=int, help="how many GPUs the machine has")
    parser.add_argument("--json", action=argparse.BooleanOptionalAction, help="print the findings as JSON")
    flags = vars(parser.parse_flags(words))
    count = checked_count(flags["gpu_count"]) if "gpu_count" in flags else None
    log = flags.get("log", "-")
    gpus = find_gpus(flags["gpu"], count) if "gpu" in flags else ()
    gpu = min(gpus, key=lambda gpu: gpu.total_bytes, default=None)  # engines give each rank as much as the smallest
    if count is None and (len(gpus) > 1 or re.match(r" *1 ?[x*\u00d7]", flags.get("gpu", ""), re.IGNORECASE)):
        count = len(gpus)
    if log == "-" and (sys.stdin is None or ("log" not in flags and sys.stdin.isatty())):
        parser.error("name a log file, or - to paste one")
    try:
        with ExitStack() as stack:
            file: Any = sys.stdin.buffer if log == "-" else stack.enter_context(open(os.path.expanduser(log), "rb"))
            if not (start := file.peek(2)):
                raise InputError(f"{'the input' if log == '-' else printable(log)} is empty: give the engine's log")
            if start.startswith(b"\x1f\x8b"):  # as logrotate leaves it
                file = stack.enter_context(gzip.open(file))
            diagnosis = diagnose(file, flags.get("model"), gpu, count)
    except (OSError, EOFError, zlib.error) as error:
        raise InputError(f"cannot read {printable(log)}: {getattr(error, 'strerror', None) or error}") from None
    if flags.get("json"):
        print(json.dumps(diagnosis.to_json()))
    else:
        show(diagnosis.to_text())
    return 0
