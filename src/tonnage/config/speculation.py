"""Reads the settings of speculative decoding, from `--speculative-config` and the flags that set its keys."""

from collections.abc import Mapping
from typing import Any

from tonnage.core.errors import InputError
from tonnage.core.options import Speculation

_NGRAM_NAMES = ("ngram", "[ngram]", "ngram_gpu")
_MAX_COUNT = 256


def speculative_method(config: Mapping[str, Any]) -> str | None:
    """None if the config asks for nothing."""
    if not config:
        return None
    if (method := config.get("method", config.get("model"))) is None:
        raise _mistake('it names no method; write {"method": "ngram", "num_speculative_tokens": 7}')
    if method in _NGRAM_NAMES:
        return "ngram"
    if method == "extract_hidden_states":  # the one method that is not about speed
        raise _mistake("Tonnage does not export hidden states; remove the flag")
    return str(config.get("method", "draft_model"))


def read_speculation(config: Mapping[str, Any]) -> Speculation | None:
    """None for a method other than ngram, which would change only the speed. vLLM's other keys tune its machinery."""
    if speculative_method(config) != "ngram":
        return None
    longest = config.get("prompt_lookup_max", config.get("prompt_lookup_min", 5))
    given = {"prompt_lookup_max": longest, "prompt_lookup_min": longest, **config}
    counts = {}
    for key in ("num_speculative_tokens", "prompt_lookup_max", "prompt_lookup_min"):
        if not (word := str(given.get(key))).isdecimal() or not 1 <= int(word) <= _MAX_COUNT:
            raise _mistake(f"{key} should be a whole number from 1 to {_MAX_COUNT}")
        counts[key] = int(word)
    if counts["prompt_lookup_min"] > counts["prompt_lookup_max"]:
        raise _mistake("prompt_lookup_min should be at most prompt_lookup_max")
    return Speculation(**counts)


def _mistake(problem: str) -> InputError:
    return InputError(f"--speculative-config is wrong: {problem}", "speculative_config")
