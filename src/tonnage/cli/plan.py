"""`tonnage plan`."""

import argparse
import json
from collections.abc import Sequence

from tonnage.cli.command_line import read_command_line
from tonnage.cli.flags import FlagParser
from tonnage.cli.terminal import show
from tonnage.core.errors import DoesNotFitError
from tonnage.engine.forecast import forecast

_NOT_FOR_SERVE = ("model", "model_name", "config", "gpu", "gpu_count", "json")
_JSON_LISTS = ("allowed_origins", "allowed_methods", "allowed_headers")  # one word each, unlike other lists


def run(words: Sequence[str]) -> int:
    parser = FlagParser("plan", "Show what `tonnage serve` would allocate with these flags. No weight is read.")
    parser.add_argument("--gpu", metavar="NAME", help="plan for this GPU (4090, H100-80GB, 24GiB), or for `all`")
    parser.add_argument("--gpu-count", metavar="N", help="how many of them there are (1)")
    parser.add_argument("--json", action=argparse.BooleanOptionalAction, help="print the plan as JSON")
    flags, engine, _ = read_command_line(parser, words)
    given = {name: value for name, value in vars(flags).items() if name not in _NOT_FOR_SERVE}
    given |= {name: json.dumps(given[name]) for name in _JSON_LISTS if given[name] is not None}
    result = forecast(engine, flags.gpu, flags.gpu_count, given)
    if flags.json:
        print(json.dumps(result.to_json()))
    else:
        show(result.to_text())
    return 0 if result.answer.fits else DoesNotFitError.exit_status
