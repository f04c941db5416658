"""The server's flags for tool calls, once the model is known."""

import dataclasses

from tonnage.config.server_args import ServerArgs
from tonnage.text.chat.template import Chat
from tonnage.text.parsers.reasoning import REASONING_FORMATS
from tonnage.text.reply_formats import choose_tool_parser


def with_tool_parser(server_args: ServerArgs, reasoning_parser: str | None, template: Chat) -> ServerArgs:
    """The flags, with the parser that the model needs or that `auto` stands for."""
    parser = choose_tool_parser(server_args.tool_call_parser, reasoning_parser, template)
    is_implied = bool(reasoning_parser and REASONING_FORMATS[reasoning_parser].tool_parser)  # as vLLM has gpt-oss
    allows_auto = server_args.enable_auto_tool_choice or is_implied
    return dataclasses.replace(server_args, tool_call_parser=parser, enable_auto_tool_choice=allows_auto)
