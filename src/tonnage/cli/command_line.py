"""The flags that every command shares, merged from the command line and the config file."""

import argparse
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from tonnage.cli.parser import FlagParser
from tonnage.config.engine_args import AsyncEngineArgs
from tonnage.config.flag_table import flags_of
from tonnage.config.server_args import ServerArgs
from tonnage.core.errors import InputError

T = TypeVar("T")


class Flags(NamedTuple):
    """A command's flags, parsed but not yet checked."""

    values: dict[str, Any]  # None for each flag that was not given
    places: dict[str, str]  # the file and line of each that came from the config file

    def checked(self, read: Callable[[argparse.Namespace], T], values: dict[str, Any]) -> T:
        """What `read` makes of the values. An error names the place in the config file, if the value has one."""
        try:
            return read(argparse.Namespace(**values))
        except InputError as error:
            if error.param in self.places:
                raise InputError(f"{self.places[error.param]}: {error}", error.param) from None
            raise


class CommandLine(NamedTuple):
    """A command's checked flags: its own, the engine's and the server's."""

    flags: argparse.Namespace  # None for each flag that was not given
    engine: AsyncEngineArgs
    server: ServerArgs


def read_command_line(parser: FlagParser, words: Sequence[str], *, show_server_flags: bool = False) -> CommandLine:
    flags = read_flags(parser, words, show_server_flags=show_server_flags)
    engine = flags.checked(AsyncEngineArgs.from_cli_args, flags.values)
    return CommandLine(
        argparse.Namespace(**flags.values), engine, flags.checked(ServerArgs.from_cli_args, flags.values)
    )


def read_flags(parser: FlagParser, words: Sequence[str], *, show_server_flags: bool = False) -> Flags:
    """`parser` brings the command's own flags. All commands take the server's, so one line serves for all."""
    parser.add_argument("model_name", nargs="?", metavar="MODEL", help="a Hugging Face id, a folder or a GGUF file")
    parser.add_argument("--config", metavar="FILE", help="read flags from this YAML file; the command line wins")
    AsyncEngineArgs.add_cli_args(parser)
    ServerArgs.add_cli_args(parser, hidden=not show_server_flags)
    for table in (AsyncEngineArgs, ServerArgs):
        parser.prefix_ranks |= {name: entry.prefix_rank for name, entry in flags_of(table).items()}

    given = vars(parser.parse_flags(words))
    if "model_name" in given:
        given["model"] = given["model_name"]
    settings = {}
    if "config" in given:
        from tonnage.cli.config_file import read_config

        settings = read_config(Path(given["config"]).expanduser(), parser)
    from_file = {name: setting.value for name, setting in settings.items()}
    places = {name: setting.place for name, setting in settings.items() if name not in given}
    return Flags(vars(parser.parse_args([])) | from_file | given, places)
