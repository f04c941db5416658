"""The flags of the HTTP front end. Imports no web framework, so that parsing a command line stays quick."""

import argparse
import json
import math
import os
from collections.abc import Sequence
from dataclasses import dataclass, field, fields
from typing import Self

from tonnage.config.flag_table import flag_name
from tonnage.core.errors import InputError
from tonnage.text.parsers.tool_formats import TOOL_FORMATS

LOG_LEVELS = ("critical", "error", "warning", "info", "debug", "trace")


@dataclass(frozen=True)
class ServerArgs:
    """One field per flag, under vLLM's names. Only `client_timeout` and `drain_timeout` are ours."""

    host: str = "127.0.0.1"
    port: int = 8000
    uds: str | None = None
    root_path: str = ""
    api_key: Sequence[str] = field(default=(), repr=False)

    allowed_origins: Sequence[str] = ()
    allowed_methods: Sequence[str] = ("*",)
    allowed_headers: Sequence[str] = ("*",)
    allow_credentials: bool = False

    ssl_keyfile: str | None = None
    ssl_certfile: str | None = None
    ssl_ca_certs: str | None = None
    ssl_cert_reqs: int = 0
    ssl_ciphers: str | None = None

    response_role: str = "assistant"
    trust_request_chat_template: bool = False
    default_chat_template_kwargs: dict[str, object] = field(default_factory=dict)
    enable_auto_tool_choice: bool = False
    tool_call_parser: str | None = None
    enable_prompt_tokens_details: bool = False
    enable_force_include_usage: bool = False
    enable_request_id_headers: bool = False
    return_tokens_as_token_ids: bool = False
    enable_tokenizer_info_endpoint: bool = False
    disable_fastapi_docs: bool = False

    sse_keep_alive_interval: float = 0.0
    client_timeout: float = 60.0
    drain_timeout: float = 25.0  # under the 30 s that Kubernetes allows before SIGKILL

    enable_log_requests: bool = False
    max_log_len: int | None = None
    uvicorn_log_level: str = "info"
    disable_uvicorn_access_log: bool = False

    def __post_init__(self) -> None:
        for name, valid, wanted in (
            ("port", 0 <= self.port <= 65535, "from 0 to 65535"),
            ("root_path", self.root_path.isascii() and self.root_path[:1] in "/", "an ASCII path like /llm"),
            ("sse_keep_alive_interval", 0 <= self.sse_keep_alive_interval < math.inf, "0 or more seconds"),
            ("client_timeout", 0 < self.client_timeout < math.inf, "more than 0 seconds"),
            ("drain_timeout", 0 <= self.drain_timeout < math.inf, "0 or more seconds"),
            ("max_log_len", (self.max_log_len or 0) >= 0, "0 or more"),
            ("tool_call_parser", self.tool_call_parser in (None, *TOOL_FORMATS), f"one of {', '.join(TOOL_FORMATS)}"),
        ):
            if not valid:
                raise InputError(f"{flag_name(name)} must be {wanted}, not {getattr(self, name)!r}", name)
        if self.enable_auto_tool_choice and not self.tool_call_parser:
            message = f"--enable-auto-tool-choice needs --tool-call-parser, one of {', '.join(TOOL_FORMATS)}"
            raise InputError(message, "enable_auto_tool_choice")
        if not all(key.strip() for key in self.api_key):
            raise InputError("--api-key is empty: give a key, or leave the flag out to serve without one", "api_key")
        if not self.ssl_certfile and (self.ssl_keyfile or self.ssl_ca_certs or self.ssl_cert_reqs or self.ssl_ciphers):
            raise InputError("TLS needs a certificate: add --ssl-certfile FILE", "ssl_certfile")

    @staticmethod
    def add_cli_args(parser: argparse.ArgumentParser) -> argparse.ArgumentParser:
        flag = parser.add_argument_group("server").add_argument

        def switch(name: str, meaning: str) -> None:
            flag(name, action=argparse.BooleanOptionalAction, help=meaning)

        flag("--host", help="address to listen on (127.0.0.1; 0.0.0.0 for every interface)")
        flag("--port", type=int, help="port to listen on (8000; 0 picks a free one)")
        flag("--uds", metavar="PATH", help="listen on a Unix socket in place of host and port")
        flag("--root-path", metavar="PATH", help="the prefix that a proxy in front strips")
        flag("--api-key", nargs="+", metavar="KEY", help="require one of these bearer keys (VLLM_API_KEY)")
        flag("--allowed-origins", type=_json_strings, metavar="JSON", help="CORS origins, as a list (none)")
        flag("--allowed-methods", type=_json_strings, metavar="JSON", help="CORS methods, as a list (all)")
        flag("--allowed-headers", type=_json_strings, metavar="JSON", help="CORS headers, as a list (all)")
        switch("--allow-credentials", "allow credentials in cross-origin requests")
        flag("--ssl-certfile", metavar="FILE", help="serve HTTPS with this PEM certificate")
        flag("--ssl-keyfile", metavar="FILE", help="the certificate's private key")
        flag("--ssl-ca-certs", metavar="FILE", help="authorities that client certificates are checked against")
        flag("--ssl-cert-reqs", type=int, choices=(0, 1, 2), help="client certificates: 0 no, 1 optional, 2 required")
        flag("--ssl-ciphers", metavar="LIST", help="OpenSSL cipher list for TLS 1.2")
        flag("--response-role", metavar="ROLE", help="the role of a chat reply (assistant)")
        switch("--trust-request-chat-template", "let a request bring its own chat_template")
        flag("--default-chat-template-kwargs", type=_json_object, metavar="JSON", help="variables for the template")
        switch("--enable-auto-tool-choice", "let the model decide when to call a tool")
        flag("--tool-call-parser", metavar="NAME", help=f"how the model writes calls: {', '.join(TOOL_FORMATS)}")
        switch("--enable-prompt-tokens-details", "report cached prompt tokens in usage")
        switch("--enable-force-include-usage", "send usage in every event of every stream")
        switch("--enable-request-id-headers", "send X-Request-Id with every reply")
        switch("--return-tokens-as-token-ids", "name tokens token_id:N in logprobs")
        switch("--enable-tokenizer-info-endpoint", "show the chat template in /tokenizer_info")
        switch("--disable-fastapi-docs", "serve neither /docs nor /openapi.json")
        flag("--sse-keep-alive-interval", type=float, metavar="SECONDS", help="send a comment on a silent stream (off)")
        flag("--client-timeout", type=float, metavar="SECONDS", help="drop a client that stalls for this long (60)")
        flag("--drain-timeout", type=float, metavar="SECONDS", help="time for open requests after SIGTERM (25)")
        switch("--enable-log-requests", "log each request's prompt and parameters")
        flag("--max-log-len", type=int, metavar="N", help="characters or token ids of a prompt to log (all)")
        flag("--uvicorn-log-level", choices=LOG_LEVELS, help="log level of the HTTP layer (info)")
        switch("--disable-uvicorn-access-log", "log no line per HTTP request")
        return parser

    @classmethod
    def from_cli_args(cls, args: argparse.Namespace) -> Self:
        given = {each.name: value for each in fields(cls) if (value := getattr(args, each.name, None)) is not None}
        key = os.environ.get("VLLM_API_KEY")
        if key is not None and "api_key" not in given:
            if not key.strip():  # as from a secret that is missing
                raise InputError("VLLM_API_KEY is empty: give a key, or unset it to serve without one", "api_key")
            given["api_key"] = [key]
        return cls(**given)


def _json(text: str) -> object:
    try:
        return json.loads(text)
    except ValueError:
        return None


def _json_strings(text: str) -> list[str]:
    value = _json(text)
    if isinstance(value, list) and all(isinstance(item, str) for item in value):
        return value
    raise argparse.ArgumentTypeError(f"""{text!r} is not a JSON list of strings: write it like '["a", "b"]'""")


def _json_object(text: str) -> dict[str, object]:
    value = _json(text)
    if isinstance(value, dict):
        return value
    raise argparse.ArgumentTypeError(f"""{text!r} is not a JSON object: write it like '{{"name": true}}'""")
