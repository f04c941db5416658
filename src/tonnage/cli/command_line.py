"""The flags that every command shares, merged from the command line and the config file."""

import argparse
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from tonnage.cli.flags import FlagParser
from tonnage.core.errors import InputError
from tonnage.engine.args import AsyncEngineArgs
from tonnage.server.options import ServerOptions


class CommandLine(NamedTuple):
    flags: argparse.Namespace  # None for each flag that was not given
    engine: AsyncEngineArgs
    server: ServerOptions


def read_command_line(parser: FlagParser, words: Sequence[str], *, show_server_flags: bool = False) -> CommandLine:
    """`parser` brings the command's own flags. All commands take the server's, so one line serves for all."""
    parser.add_argument("model_name", nargs="?", metavar="MODEL", help="a Hugging Face id or a folder")
    parser.add_argument("--config", metavar="FILE", help="read flags from this YAML file; the command line wins")
    AsyncEngineArgs.add_cli_args(parser)
    others = len(parser._actions)
    ServerOptions.add_cli_args(parser)
    if not show_server_flags:
        for action in parser._actions[others:]:
            action.help = argparse.SUPPRESS

    given = vars(parser.parse_flags(words))
    if "model_name" in given:
        given["model"] = given["model_name"]
    settings = {}
    if "config" in given:
        from tonnage.cli.config_file import read_config

        settings = read_config(Path(given["config"]).expanduser(), parser)
    from_file = {name: setting.value for name, setting in settings.items()}
    flags = argparse.Namespace(**(vars(parser.parse_args([])) | from_file | given))
    try:
        return CommandLine(flags, AsyncEngineArgs.from_cli_args(flags), ServerOptions.from_cli_args(flags))
    except InputError as error:
        if error.param in settings and error.param not in given:
            raise InputError(f"{settings[error.param].place}: {error}", error.param) from None
        raise
