"""The parser of `plan`, which notes the flags that `serve` would refuse and goes on without them."""

import argparse
import difflib
from collections.abc import Sequence

from tonnage.cli.parser import FlagParser
from tonnage.config.plan_flags import PLAN_FLAGS
from tonnage.core.errors import InputError

_UNKNOWN = "unknown"
_TYPO_LIKENESS = 0.88  # --max-modle-len is above it, and vLLM's --max-num-scheduled-tokens below


class LenientParser(FlagParser):
    """A `FlagParser` that records unknown flags in `refusals` and skips them.

    A mistake in a flag that the plan depends on is still an error, and so is a misspelling of one.
    """

    def __init__(self, command: str, description: str) -> None:
        super().__init__(command, description)
        self.refusals: dict[str, str] = {}  # the reasons, by flag

    def parse_flags(self, words: Sequence[str]) -> argparse.Namespace:
        parsed = vars(super().parse_flags(words))
        skipped = parsed.pop(_UNKNOWN, [])
        # MODEL may follow an unknown switch, and then it was taken for that flag's value.
        if skipped and not words[-1].startswith("-") and not parsed.keys() & {"model", "model_name", "config"}:
            parsed["model_name"] = skipped[-1]
        return argparse.Namespace(**parsed)

    def resolve(self, name: str) -> tuple[str, argparse.Action]:
        try:
            return super().resolve(name)
        except InputError as error:
            name = name.replace("_", "-")
            planned = [each for each, action in self._option_string_actions.items() if action.dest in PLAN_FLAGS]
            if any(each.startswith(name) for each in planned) or difflib.get_close_matches(
                name, planned, 1, _TYPO_LIKENESS
            ):
                raise
            self.refusals[name] = str(error).removesuffix(f" (see `{self.prog} --help`)")
            action = self.add_argument(
                name, dest=_UNKNOWN, nargs="*", action="extend", default=argparse.SUPPRESS, help=argparse.SUPPRESS
            )
            return name, action
