"""`tonnage serve`: parses the flags, and starts the HTTP server."""

from collections.abc import Sequence

from tonnage.cli.command_line import read_command_line
from tonnage.cli.parser import FlagParser
from tonnage.core.log import TimedFormatter, show_log


def run(words: Sequence[str]) -> int:
    show_log(TimedFormatter())  # parsing may warn
    parser = FlagParser("serve", "Serve a model on OpenAI's and vLLM's routes.")
    command = read_command_line(parser, words, show_server_flags=True)

    from tonnage.server.run import serve  # after parsing, so that --help and a typo answer at once

    return serve(command.engine, command.server)
