"""A `tonnage serve` command line, written from flags."""

import json
from collections.abc import Iterator, Mapping
from typing import Any

from tonnage.config.flag_table import flag_name
from tonnage.core.api.lora_request import LoRARequest
from tonnage.core.terminal import model_word, shell_word

# A secret is never shown. The shell stops with an error if its variable is unset.
SECRETS = {"hf_token": '"${HF_TOKEN:?}"', "api_key": '"${VLLM_API_KEY:?}"'}


def serve_command(model: str, flags: Mapping[str, Any]) -> list[str]:
    """The words of a `tonnage serve` command, quoted for a shell."""
    return ["tonnage", "serve", model_word(model), *_flag_words(flags)]


def _flag_words(given: Mapping[str, Any]) -> Iterator[str]:
    for name, value in given.items():
        if value is None or (name == "hf_token" and value is False):
            continue
        if isinstance(value, bool):
            yield flag_name(name if value else f"no_{name}")
        elif name in SECRETS:
            yield from (flag_name(name), SECRETS[name])
        else:
            yield flag_name(name)
            yield from map(_value_word, value if isinstance(value, list | tuple) else [value])


def _value_word(value: object) -> str:
    if isinstance(value, LoRARequest):
        value = {"name": value.name, "path": value.path}
    return shell_word(json.dumps(value, default=str) if isinstance(value, Mapping) else str(value))
