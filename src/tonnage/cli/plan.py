"""`tonnage plan`."""

import argparse
import json
from collections.abc import Sequence

from tonnage.cli.command_line import read_command_line
from tonnage.cli.flags import FlagParser
from tonnage.core.errors import DoesNotFitError
from tonnage.engine.preflight import preflight
from tonnage.planner.report import render_plan


def run(words: Sequence[str]) -> int:
    parser = FlagParser("plan", "Show what `tonnage serve` would allocate with these flags. Only config.json is read.")
    parser.add_argument("--json", action=argparse.BooleanOptionalAction, help="print the plan as JSON")
    command = read_command_line(parser, words)
    files, _, plan, _ = preflight(command.engine)
    print(json.dumps(plan.to_json()) if command.flags.json else render_plan(plan, files.name))
    return 0 if plan.fits else DoesNotFitError.exit_status
