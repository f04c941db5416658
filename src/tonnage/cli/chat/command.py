"""`tonnage chat`: a chat in the terminal, with a model in this process or with a running server."""

import argparse
import contextlib
import logging
import re
import select
import sys
from collections.abc import Sequence

from tonnage.cli.chat.conversation import Conversation
from tonnage.cli.command_line import read_command_line
from tonnage.cli.parser import FlagParser
from tonnage.core.errors import EngineDeadError, TonnageError
from tonnage.core.packages import require_linux

logger = logging.getLogger("tonnage")

_HELP = "Type or paste a message. Ctrl-C stops an answer, /clear starts over, /exit or Ctrl-D leaves."
_COMMAND = re.compile(r"/([a-z]+|\?)")
_PASTE_SECONDS = 0.03  # the lines of a paste arrive within this, and nobody types a key so soon after Enter


def run(words: Sequence[str]) -> int:
    is_remote = any(word.partition("=")[0] == "--url" for word in words)
    flags, conversation = _connect(words) if is_remote else _load(words)
    if flags.quick is None:
        return talk(conversation)
    conversation.reply(flags.quick)
    return 0


def _parser(description: str, *quick_aliases: str) -> FlagParser:
    parser = FlagParser("chat", description)
    parser.add_argument("--system-prompt", metavar="TEXT", help="the conversation's system message")
    parser.add_argument("--quick", *quick_aliases, metavar="MESSAGE", help="answer this one message and leave")
    parser.add_argument("--temperature", type=float, metavar="T", help="0 always picks the likeliest token")
    parser.add_argument("--max-tokens", type=int, metavar="N", help="longest answer")
    return parser


def _sampling(flags: argparse.Namespace) -> dict[str, float]:
    return {name: value for name in ("temperature", "max_tokens") if (value := getattr(flags, name)) is not None}


def _load(words: Sequence[str]) -> tuple[argparse.Namespace, Conversation]:
    parser = _parser("Talk to a model. To talk to a running server, see `tonnage chat --url URL --help`.")
    flags, engine_args, server = read_command_line(parser, words)
    require_linux("`tonnage chat` without --url")

    from tonnage.cli.chat.local import LocalConversation

    variables = server.default_chat_template_kwargs
    return flags, LocalConversation(engine_args, _sampling(flags), flags.system_prompt, variables)


def _connect(words: Sequence[str]) -> tuple[argparse.Namespace, Conversation]:
    from tonnage.cli.chat.remote import RemoteConversation

    parser = _parser("Talk to a running server, which may be any that has OpenAI's routes.", "-q")
    parser.usage = "%(prog)s --url URL [MODEL] [flags]"
    parser.add_argument("name", nargs="?", metavar="MODEL", help="one that the server lists (the first)")
    parser.add_argument("--url", metavar="URL", help="like http://localhost:8000/v1")
    parser.add_argument("--model-name", "--model", metavar="NAME", help="the same as MODEL")
    parser.add_argument("--api-key", metavar="KEY", help="the server's key (VLLM_API_KEY, or else OPENAI_API_KEY)")
    flags = parser.parse_args(parser.canonical(words))
    model = flags.model_name or flags.name
    return flags, RemoteConversation(flags.url, flags.api_key, model, _sampling(flags), flags.system_prompt)


def talk(conversation: Conversation) -> int:
    """At a terminal a bad message is reported and the talk goes on; in a pipe it ends the command."""
    is_terminal = sys.stdin.isatty()
    if is_terminal:
        with contextlib.suppress(ImportError):
            import readline  # gives input() its line editing and history

            readline.parse_and_bind("set enable-bracketed-paste on")
        logger.info(_HELP)
    while True:
        try:
            message = (_typed_or_pasted() if is_terminal else input()).strip()
            if message in ("/exit", "/quit", "/bye"):
                return 0
            if message == "/clear":
                conversation.turns.clear()
            elif _COMMAND.fullmatch(message):
                print(
                    _HELP if message in ("/help", "/?") else f"There is no command {message}. {_HELP}", file=sys.stderr
                )
            elif message:
                conversation.reply(message)
        except EOFError:
            if is_terminal:
                print()
            return 0
        except TonnageError as error:
            if not is_terminal or isinstance(error, EngineDeadError):
                raise
            logger.error("%s", error)


def _typed_or_pasted() -> str:
    """A terminal that does not mark a paste sends its lines as if they were typed, but all at once."""
    lines = [input("\n> " if sys.stdout.isatty() else "")]
    with contextlib.suppress(OSError):  # Windows cannot wait on a console
        while select.select([sys.stdin], [], [], _PASTE_SECONDS)[0]:
            lines.append(input())
    return "\n".join(lines)
