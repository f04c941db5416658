"""`tonnage plan`: prints the memory plan for a model and its flags, without loading it."""

import argparse
import json
from collections.abc import Sequence
from typing import Any

from tonnage.cli.command_line import read_flags
from tonnage.cli.lenient_parser import LenientParser
from tonnage.cli.terminal import show
from tonnage.config.engine_args import AsyncEngineArgs
from tonnage.config.flag_table import flag_name
from tonnage.config.plan_flags import BANDWIDTH_FLAGS, without_refused
from tonnage.config.server_args import ServerArgs
from tonnage.core.errors import DoesNotFitError, InputError
from tonnage.engine.forecast import Forecast, forecast

_NOT_FOR_SERVE = ("model", "model_name", "config", "gpu", "gpu_count", "concurrency", "json", *BANDWIDTH_FLAGS)
_LAST_RANK = 4  # a prefix that `serve` takes means the same here


def run(words: Sequence[str]) -> int:
    parser = LenientParser("plan", "Show what `tonnage serve` would allocate with these flags. No weight is read.")
    parser.add_argument(
        "--gpu", metavar="NAME", help="plan for these GPUs (4090, 8xH100, 24GiB, or 4090,3090), or for `all`"
    )
    parser.add_argument("--gpu-count", metavar="N", help="how many of them there are (1)")
    parser.add_argument("--concurrency", metavar="N", help="say what N requests of --max-model-len at once need")
    for name, what in BANDWIDTH_FLAGS.items():
        parser.add_argument(flag_name(name), metavar="GB/S", help=f"for the decode estimate: that {what}")
        parser.prefix_ranks[name] = _LAST_RANK
    parser.add_argument("--json", action=argparse.BooleanOptionalAction, help="print the plan as JSON")
    flags = read_flags(parser, words)
    refusals = parser.refusals

    def plan_with(values: dict[str, Any]) -> Forecast:
        given = {name: value for name, value in values.items() if name not in _NOT_FOR_SERVE}
        engine = flags.checked(AsyncEngineArgs.from_cli_args, values)
        bandwidths = {name: values[name] for name in BANDWIDTH_FLAGS}
        return forecast(engine, values["gpu"], values["gpu_count"], given, values["concurrency"], bandwidths)

    try:
        without_refused(lambda values: flags.checked(ServerArgs.from_cli_args, values), flags.values, refusals)
    except InputError as error:  # it is about the environment, or a flag that is missing
        refusals[error.param or "server"] = str(error)
    result = without_refused(plan_with, flags.values, refusals).refusing(refusals)
    if flags.values["json"]:
        print(json.dumps(result.to_json()))
    else:
        show(result.to_text())
    return 0 if result.answer.fits else DoesNotFitError.exit_status
