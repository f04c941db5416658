"""Readers for the values of flags. Each turns a command-line word or a Python value into one canonical form.

A reader accepts its own result, so arguments can be checked again after a caller has changed them.
"""

import contextlib
import json
import os
from collections.abc import Callable, Mapping
from numbers import Real
from typing import Any

from tonnage.core.api.lora_request import LoRARequest
from tonnage.core.sizes import parse_size

Reader = Callable[[Any], Any]

SWITCH_WORDS = {"true": True, "yes": True, "on": True, "1": True, "false": False, "no": False, "off": False, "0": False}
LOG_LEVELS = ("debug", "info", "warning", "error", "critical")
_KV_CACHES = (
    *("OffloadingConnector", "SimpleCPUOffloadConnector", "LMCacheConnectorV1", "LMCacheMPConnector"),
    *("MooncakeStoreConnector", "UMBPStoreConnector"),
)


def switch(value: object) -> bool:
    if (word := str(value).strip().lower()) not in SWITCH_WORDS:
        raise ValueError("write true or false")
    return SWITCH_WORDS[word]


def text(value: object) -> str:
    if not isinstance(value, str | os.PathLike):
        raise ValueError("it should be a string")
    return os.fsdecode(value)


def optional_word(value: object) -> str | None:
    """Scripts write `None` or an empty string for a flag that they leave off."""
    word = text(value).strip().lower()
    return None if word in ("", "none") else word


def optional_one_of(*choices: str) -> Reader:
    return lambda value: optional_word(value) and one_of(*choices)(value)


def names(value: object) -> list[str]:
    return [text(each) for each in (value if isinstance(value, list | tuple | set) else [value])]


def token(value: object) -> str | bool:
    """True means the token that `hf auth login` saved."""
    return value if isinstance(value, bool) else text(value)


def integer(value: object) -> int:
    try:
        return int(str(value))
    except ValueError:
        raise ValueError("it should be a whole number") from None


def size(value: object) -> int:
    """A count of bytes or tokens. Python callers often compute one as a float, like `4e9`."""
    if isinstance(value, float) and 0 <= value < 2**63:
        return int(value)
    try:
        return parse_size(str(value))
    except ValueError:
        raise ValueError("write it like 8192, 32k, 32K, 512MiB, 4GiB or 4GB") from None


def positive_size(value: object) -> int:
    if (count := size(value)) < 1:
        raise ValueError("it should be at least 1")
    return count


def context_length(value: object) -> int | str:
    return "auto" if str(value).strip().lower() in ("auto", "-1") else positive_size(value)


def count_or_all(value: object) -> int:
    return -1 if str(value) == "-1" else size(value)


def number(value: Any) -> float:
    """Finite, and not negative."""
    try:
        if isinstance(value, str | Real) and not isinstance(value, bool) and 0 <= float(value) < 1e30:
            return float(value)
    except (ValueError, OverflowError):
        pass
    raise ValueError("it should be a plain number, 0 or more")


def seconds(value: Any) -> float:
    try:
        return float(value)
    except (TypeError, ValueError):
        raise ValueError("it should be a number of seconds") from None


def fraction(value: object) -> float:
    result = number(value)
    if not 0 < result <= 1:
        raise ValueError("it should be above 0 and at most 1, like 0.9")
    return result


def json_object(value: object) -> dict[str, Any]:
    if isinstance(value, str):
        try:
            value = json.loads(value)
        except (ValueError, RecursionError) as error:
            raise ValueError(f"it is not valid JSON ({error})") from None
    if not isinstance(value, Mapping):
        raise ValueError('it should be a JSON object or a dict, like {"name": 1}')
    return dict(value)


def json_strings(value: object) -> list[str]:
    if isinstance(value, str):
        with contextlib.suppress(ValueError, RecursionError):
            value = json.loads(value)
    if not isinstance(value, list | tuple) or not all(isinstance(item, str) for item in value):
        raise ValueError("""it is not a JSON list of strings; write it like '["a", "b"]'""")
    return list(value)


def adapters(value: object) -> list[LoRARequest]:
    """Each is `name=path`, JSON with those two keys, or a wrapper's object with those two attributes."""
    modules: dict[str, LoRARequest] = {}
    for each in value if isinstance(value, list | tuple) else [value]:
        if isinstance(each, Mapping) or (isinstance(each, str) and each.lstrip().startswith("{")):
            name, path = map(json_object(each).get, ("name", "path"))
        elif isinstance(each, str):
            name, _, path = each.partition("=")
        else:
            name, path = getattr(each, "name", None), getattr(each, "path", None)
        if not (name and path):
            raise ValueError('write each like name=path, or {"name": "...", "path": "..."}')
        if (name := text(name)) in modules:
            raise ValueError(f"two are named {name!r}")
        modules[name] = LoRARequest(name, len(modules) + 1, text(path))
    return list(modules.values())


def media_limits(value: object) -> dict[str, int]:
    """JSON, where a limit may also be `{"count": 2}`, or the older `image=2,video=0`."""
    if isinstance(value, str) and "=" in value and "{" not in value:
        value = {kind.strip(): count for kind, _, count in (pair.partition("=") for pair in value.split(","))}
    limits = json_object(value)
    if not limits.keys() <= {"image", "video", "audio"}:
        raise ValueError('the kinds are image, video and audio, as in {"image": 2}')
    return {kind: size(each.get("count", 999) if isinstance(each, Mapping) else each) for kind, each in limits.items()}


def reasoning(value: object) -> dict[str, str]:
    config, keys = json_object(value), ("reasoning_start_str", "reasoning_end_str", "reasoning_parser")
    if not all(key in keys and isinstance(text, str) for key, text in config.items()):
        raise ValueError(f"it takes only {', '.join(keys)}, each a string")
    return config


def structured_outputs(value: object) -> dict[str, Any]:
    """Keeps `reasoning_parser`. The keys that are dropped choose a back end, or ask for what Tonnage always does."""
    config = {key: each for key, each in json_object(value).items() if str(each).lower() not in ("none", "false", "")}
    harmless = {"backend", "disable_fallback", "disable_any_whitespace", "disable_additional_properties"}
    if unsupported := sorted(map(str, config.keys() - harmless - {"reasoning_parser"})):
        raise ValueError(f"{unsupported[0]} is not supported; remove it")
    return {key: each for key, each in config.items() if key not in harmless}


def local_kv_connector(value: object) -> dict[str, Any]:
    """Takes a connector that only caches the server's own KV, and so changes no result."""
    config = json_object(value)
    if config and not _is_kv_cache(config):
        raise ValueError(
            "Tonnage exchanges no KV cache with other servers; remove the flag, or offload with --kv-host-bytes"
        )
    return config


def _is_kv_cache(config: dict[str, Any]) -> bool:
    if config.get("kv_role") != "kv_both":
        return False
    if config.get("kv_connector") != "MultiConnector":
        return config.get("kv_connector") in _KV_CACHES
    parts = json_object(config.get("kv_connector_extra_config") or {}).get("connectors")
    return isinstance(parts, list) and all(_is_kv_cache(json_object(part)) for part in parts)


def media_options_without_images(value: object) -> dict[str, Any]:
    """Takes options for video and audio in a chat, since a request that has either is refused."""
    config = json_object(value)
    if config.get("image"):
        raise ValueError("Tonnage takes no options for decoding images; remove the key `image`")
    return config


def logging_config(value: object) -> dict[str, Any]:
    readers = {
        "log_level": one_of(*LOG_LEVELS),
        "formatter": one_of("text", "json"),
        "configure_logging": switch,
        "pylogging_config_file": text,
    }
    config = {key: each for key, each in json_object(value).items() if each is not None}
    if not config.keys() <= readers.keys():
        raise ValueError(f"its keys are {', '.join(readers)}")
    return {key: readers[key](each) for key, each in config.items()}


class OneOf:
    """A reader of one word from a list."""

    def __init__(self, words: tuple[str, ...]) -> None:
        self.words = words

    def __call__(self, value: object) -> str:
        if (word := str(value).strip().lower().removeprefix("torch.")) not in self.words:
            raise ValueError(f"Tonnage supports {', '.join(self.words)}")
        return word


def one_of(*words: str) -> Reader:
    return OneOf(words)
