"""Reads the settings of speculative decoding, from `--speculative-config` and the flags that set its keys."""

from collections.abc import Mapping
from typing import Any

from tonnage.core.errors import InputError
from tonnage.core.options import DraftModel, Speculation

METHODS = ("ngram", "draft_model")
_NGRAM_NAMES = ("ngram", "[ngram]", "ngram_gpu")
_MAX_COUNT = 256
_DEFAULT_DRAFT_TOKENS = 7  # a draft model stops sooner wherever it is unsure
_MIN_DRAFT_CONTEXT, _MAX_DRAFT_CONTEXT = 64, 1 << 24


def speculative_method(config: Mapping[str, Any], served_model: str) -> str | None:
    """None if the config asks for nothing. As in vLLM, the draft's name can imply the method."""
    if not config:
        return None
    if (method := config.get("method", config.get("model"))) is None:
        raise _mistake(
            'it names no method or model; write {"method": "ngram", "num_speculative_tokens": 7}, '
            'or {"model": "a small model with the same tokenizer"}'
        )
    if method in _NGRAM_NAMES:
        return "ngram"
    if method == "extract_hidden_states":  # the one method that is not about speed
        raise _mistake("Tonnage does not export hidden states; remove the flag")
    if "method" in config:
        return str(method)
    if any(word in str(method).lower() for word in ("eagle-", "eagle3")):  # its config may pass for a Llama's
        return "eagle"
    if method == served_model and not config.get("quantization"):  # its own layers for multi-token prediction
        return "mtp"
    return "draft_model"


def read_speculation(config: Mapping[str, Any], served_model: str) -> Speculation | DraftModel | None:
    """None for a method that Tonnage lacks, which would change only the speed. vLLM's other keys tune its machinery."""
    match speculative_method(config, served_model):
        case "ngram":
            return _read_ngram(config)
        case "draft_model":
            return _read_draft_model(config)
    return None


def _read_ngram(config: Mapping[str, Any]) -> Speculation:
    longest = config.get("prompt_lookup_max", config.get("prompt_lookup_min", 5))
    given = {"prompt_lookup_max": longest, "prompt_lookup_min": longest, **config}
    counts = {key: _count(given, key) for key in ("num_speculative_tokens", "prompt_lookup_max", "prompt_lookup_min")}
    if counts["prompt_lookup_min"] > counts["prompt_lookup_max"]:
        raise _mistake("prompt_lookup_min should be at most prompt_lookup_max")
    return Speculation(**counts)


def _read_draft_model(config: Mapping[str, Any]) -> DraftModel:
    given = {"num_speculative_tokens": _DEFAULT_DRAFT_TOKENS, **config}
    if not isinstance(given.get("model"), str):
        raise _mistake("model should be the draft model's Hugging Face id or folder")
    for key in ("revision", "quantization"):
        if not isinstance(given.get(key, ""), str):
            raise _mistake(f"{key} should be a string")
    has_context = "max_model_len" in given
    return DraftModel(
        model=given["model"],
        num_speculative_tokens=_count(given, "num_speculative_tokens"),
        max_model_len=_count(given, "max_model_len", _MIN_DRAFT_CONTEXT, _MAX_DRAFT_CONTEXT) if has_context else None,
        quantization=given.get("quantization") or None,
        revision=given.get("revision") or None,
    )


def _count(config: Mapping[str, Any], key: str, least: int = 1, most: int = _MAX_COUNT) -> int:
    word = str(config.get(key))
    if not (word.isdecimal() and len(word) < 10 and least <= int(word) <= most):
        raise _mistake(f"{key} should be a whole number from {least} to {most:,}")
    return int(word)


def _mistake(problem: str) -> InputError:
    return InputError(f"--speculative-config is wrong: {problem}", "speculative_config")
