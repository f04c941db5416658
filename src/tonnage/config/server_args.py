"""The HTTP server's flags, as a flag table. It imports no web framework, so that parsing a command line stays quick."""

# ruff: noqa: RUF009 (the calls in the table return dataclass fields)
import argparse
import math
import os
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

from tonnage.config import flag_values as read
from tonnage.config.environment import from_environment
from tonnage.config.flag_table import Constraint, add_flags, check_flags, flag, parsed_values
from tonnage.core.errors import InputError
from tonnage.text.parsers.tool_formats import TOOL_FORMATS

_LOG_LEVELS = ("critical", "error", "warning", "info", "debug", "trace")
_TOOL_PARSERS = ", ".join(["auto", *TOOL_FORMATS])
_SECTIONS = {
    "host": "address",
    "api_key": "access",
    "ssl_certfile": "TLS",
    "response_role": "chat and tools",
    "enable_prompt_tokens_details": "replies and routes",
    "sse_keep_alive_interval": "timeouts",
    "enable_log_requests": "log",
}
_VARIABLES: dict[str, tuple[str, read.Reader]] = {
    "stats_interval_seconds": ("VLLM_LOG_STATS_INTERVAL", read.number),
    "keep_alive_seconds": ("VLLM_HTTP_TIMEOUT_KEEP_ALIVE", read.number),
    "takes_any_model_name": ("VLLM_SKIP_MODEL_NAME_VALIDATION", read.switch),
    "store_responses": ("VLLM_ENABLE_RESPONSES_API_STORE", read.switch),
}
_DURATION = Constraint("0 or more seconds", lambda seconds: 0 <= seconds < math.inf)


@dataclass(frozen=True)
class ServerArgs:
    """The HTTP server's settings: one field per flag, under vLLM's names. A few are Tonnage's own."""

    host: str = flag(read.text, "127.0.0.1", "address to listen on; 0.0.0.0 for every interface", metavar="HOST")
    port: int = flag(
        read.integer,
        8000,
        "port to listen on; 0 picks a free one",
        metavar="PORT",
        must_be=Constraint("from 0 to 65535", lambda port: 0 <= port <= 65535),
    )
    uds: str | None = flag(read.text, None, "listen on a Unix socket in place of host and port", metavar="PATH")
    root_path: str = flag(
        read.text,
        "",
        "the prefix that a proxy in front strips",
        metavar="PATH",
        must_be=Constraint("an ASCII path like /llm", lambda path: path.isascii() and path[:1] in ("", "/")),
    )

    api_key: Sequence[str] = flag(
        read.names, (), "require one of these bearer keys (VLLM_API_KEY)", metavar="KEY", secret=True
    )
    public_metrics: bool = flag(read.switch, False, "let /metrics be read without a key")
    allowed_origins: Sequence[str] = flag(read.json_strings, (), "CORS origins, as a list (none)")
    allowed_methods: Sequence[str] = flag(read.json_strings, ("*",), "CORS methods, as a list (all)")
    allowed_headers: Sequence[str] = flag(read.json_strings, ("*",), "CORS headers, as a list (all)")
    allow_credentials: bool = flag(read.switch, False, "allow credentials in cross-origin requests")

    ssl_certfile: str | None = flag(read.text, None, "serve HTTPS with this PEM certificate", metavar="FILE")
    ssl_keyfile: str | None = flag(read.text, None, "the certificate's private key", metavar="FILE")
    ssl_ca_certs: str | None = flag(
        read.text, None, "authorities that client certificates are checked against", metavar="FILE"
    )
    ssl_cert_reqs: int = flag(
        read.integer,
        0,
        "client certificates: 0 no, 1 optional, 2 required",
        must_be=Constraint("0, 1 or 2", lambda level: level in (0, 1, 2)),
    )
    ssl_ciphers: str | None = flag(read.text, None, "OpenSSL cipher list for TLS 1.2", metavar="LIST")

    response_role: str = flag(read.text, "assistant", "the role of a chat reply", metavar="ROLE")
    trust_request_chat_template: bool = flag(read.switch, False, "let a request bring its own chat_template")
    default_chat_template_kwargs: dict[str, object] = flag(read.json_object, {}, "variables for the template")
    enable_auto_tool_choice: bool = flag(read.switch, False, "let the model decide when to call a tool")
    tool_call_parser: str | None = flag(
        read.text,
        None,
        f"how the model writes calls: {_TOOL_PARSERS}",
        metavar="NAME",
        must_be=Constraint(f"one of {_TOOL_PARSERS}", lambda name: name in ("auto", *TOOL_FORMATS)),
    )
    exclude_tools_when_tool_choice_none: bool = flag(read.switch, False, "then keep the tools out of the prompt")
    store_responses: bool = flag(
        read.switch,
        False,
        "keep recent responses for previous_response_id (VLLM_ENABLE_RESPONSES_API_STORE=1)",
        rare=True,
    )

    enable_prompt_tokens_details: bool = flag(read.switch, False, "report cached prompt tokens in usage")
    enable_force_include_usage: bool = flag(read.switch, False, "send usage in every event of every stream")
    enable_request_id_headers: bool = flag(read.switch, False, "send X-Request-Id with every reply")
    return_tokens_as_token_ids: bool = flag(read.switch, False, "name tokens token_id:N in logprobs")
    enable_tokenizer_info_endpoint: bool = flag(read.switch, False, "show the chat template in /tokenizer_info")
    disable_fastapi_docs: bool = flag(read.switch, False, "serve neither /docs nor /openapi.json")

    sse_keep_alive_interval: float = flag(
        read.seconds, 0, "send a comment on a silent stream; 0 never does", must_be=_DURATION
    )
    client_timeout: float = flag(
        read.seconds,
        60,
        "drop a client that stalls for this long",
        must_be=Constraint("more than 0 seconds", lambda seconds: 0 < seconds < math.inf),
    )
    # The default is under the 30 s that Kubernetes allows before SIGKILL.
    drain_timeout: float = flag(
        read.seconds, 25, "time for open requests after SIGTERM", "--shutdown-timeout", must_be=_DURATION
    )

    enable_log_requests: bool = flag(read.switch, False, "log each request's prompt and parameters")
    max_log_len: int | None = flag(
        read.integer,
        None,
        "characters or token ids of a prompt to log (all)",
        must_be=Constraint("0 or more", lambda length: length >= 0),
    )
    uvicorn_log_level: str = flag(
        read.text,
        "info",
        f"log level of the HTTP layer: {', '.join(_LOG_LEVELS)}",
        metavar="LEVEL",
        must_be=Constraint(f"one of {', '.join(_LOG_LEVELS)}", lambda level: level in _LOG_LEVELS),
    )
    disable_uvicorn_access_log: bool = flag(read.switch, False, "log no line per HTTP request")
    disable_access_log_for_endpoints: str = flag(
        read.text, "", "none for these paths: /health,/metrics", metavar="PATHS", rare=True
    )
    log_level: str | None = flag(read.one_of(*read.LOG_LEVELS), None, "of Tonnage's log (info)", rare=True)
    logging_config: dict[str, Any] = flag(read.logging_config, {}, 'like {"formatter": "json"}', rare=True)
    log_config_file: str | None = flag(read.text, None, "JSON in Python's dictConfig schema", metavar="FILE", rare=True)

    # These have no flag: `from_cli_args` reads them from the environment.
    stats_interval_seconds: float = 10
    keep_alive_seconds: float = 5  # of an idle connection
    takes_any_model_name: bool = False

    def __post_init__(self) -> None:
        check_flags(self)
        if self.enable_auto_tool_choice and not self.tool_call_parser:
            message = f"--enable-auto-tool-choice needs --tool-call-parser, one of {_TOOL_PARSERS}"
            raise InputError(message, "enable_auto_tool_choice")
        if not all(key.strip() for key in self.api_key):  # a constraint's message would show the other keys
            raise InputError("--api-key is empty: give a key, or leave the flag out to serve without one", "api_key")
        if not self.ssl_certfile and (self.ssl_keyfile or self.ssl_ca_certs or self.ssl_cert_reqs or self.ssl_ciphers):
            raise InputError("TLS needs a certificate: add --ssl-certfile FILE", "ssl_certfile")

    @classmethod
    def add_cli_args(cls, parser: argparse.ArgumentParser, *, hidden: bool = False) -> argparse.ArgumentParser:
        add_flags(cls, parser, _SECTIONS, hidden=hidden)
        return parser

    @classmethod
    def from_cli_args(cls, args: argparse.Namespace) -> Self:
        given = parsed_values(cls, args)
        key = os.environ.get("VLLM_API_KEY")
        if key is not None and given.get("api_key") is None:
            if not key.strip():  # as from a secret that is missing
                raise InputError("VLLM_API_KEY is empty: give a key, or unset it to serve without one", "api_key")
            given["api_key"] = [key]
        for name, (variable, reader) in _VARIABLES.items():
            if given.get(name) is None and (value := from_environment(variable, reader)):
                given[name] = value
        return cls(**given)
