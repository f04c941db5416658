"""Reads generation_config.json and its overrides: the sampling defaults, and the EOS and suppressed tokens."""

import os
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from tonnage.config.engine_args import EngineArgs
from tonnage.core.api.sampling_params import SamplingParams
from tonnage.core.errors import InputError
from tonnage.core.files.model_files import ModelFiles
from tonnage.models.common.config import Config
from tonnage.models.gguf.config import generation_settings

_FILENAME = "generation_config.json"
# The keys that set a default, each with its name in SamplingParams.
_DEFAULTS = {
    **{key: key for key in ("temperature", "top_p", "top_k", "min_p", "skip_special_tokens")},
    **{key: key for key in ("repetition_penalty", "presence_penalty", "frequency_penalty")},
    "max_new_tokens": "max_tokens",
    "stop_strings": "stop",
}
# What else changes the tokens that transformers generates, each with the value at which it does nothing.
UNIMPLEMENTED: Mapping[str, object] = {
    **dict.fromkeys(("num_beams", "num_beam_groups", "typical_p", "guidance_scale", "encoder_repetition_penalty"), 1),
    **dict.fromkeys(("min_length", "min_new_tokens", "no_repeat_ngram_size", "encoder_no_repeat_ngram_size"), 0),
    **dict.fromkeys(("epsilon_cutoff", "eta_cutoff", "penalty_alpha", "token_healing"), 0),
    **dict.fromkeys(("bad_words_ids", "force_words_ids", "constraints", "sequence_bias", "dola_layers", "top_h")),
    **dict.fromkeys(("begin_suppress_tokens", "forced_bos_token_id", "forced_eos_token_id")),
    **dict.fromkeys(("exponential_decay_length_penalty", "watermarking_config")),
}
_UNIMPLEMENTED_IN_GGUF = {"mirostat": 0, "xtc_probability": 0}  # llama.cpp's samplers
# transformers 4 wrote these defaults of its own into many a config.json.
_LIBRARY_DEFAULTS = {"do_sample": False, "top_k": 50, "temperature": 1.0, "top_p": 1.0, "repetition_penalty": 1.0}
WAIVE = "Tonnage does not implement it: to do without it, set it to null with --override-generation-config"


@dataclass(frozen=True)
class GenerationConfig:
    """A model's sampling defaults and EOS tokens, with the operator's overrides applied."""

    defaults: Mapping[str, Any]  # keywords of SamplingParams
    eos_token_ids: frozenset[int]
    max_tokens_cap: int | None  # the operator's max_new_tokens binds every request; the model's is only a default
    suppress_tokens: frozenset[int] = frozenset()  # never generated


def load_generation(
    args: EngineArgs, files: ModelFiles, config: Mapping[str, Any], *eos_ids: int | None
) -> GenerationConfig:
    """Merges the model's generation config with the operator's.

    `config` is the model's and `eos_ids` the tokenizer's. The three often disagree, and any of them ends a reply.
    """
    own, operators = model_settings(files, config), operator_settings(args)
    settings = Config((own if args.generation_config == "auto" else {}) | operators, origin_of(files))
    require_implemented(settings)
    settings.require_usual(_UNIMPLEMENTED_IN_GGUF, WAIVE)
    defaults = {name: settings.values[key] for key, name in _DEFAULTS.items() if settings.has(key)}
    defaults = {name: value if name == "stop" else _number(value) for name, value in defaults.items()}
    if not settings.get_bool("do_sample", True) and ("do_sample" in operators or "temperature" not in operators):
        defaults["temperature"] = 0
    try:
        SamplingParams(**defaults)
    except InputError as error:
        raise InputError(f"in the generation config, {error}; correct it with --override-generation-config") from None
    sources = (own, operators, config, config.get("text_config"))
    listed = [*eos_ids, *(source.get("eos_token_id") for source in sources if isinstance(source, Mapping))]
    flat = (token for each in listed for token in (each if isinstance(each, list) else [each]))
    eos_token_ids = frozenset(_token_id(token, "eos_token_id", files.name) for token in flat if token is not None)
    suppressed = settings.get_list("suppress_tokens").values.values()
    suppress_tokens = frozenset(_token_id(token, "suppress_tokens", files.name) for token in suppressed)
    return GenerationConfig(defaults, eos_token_ids, _number(operators.get("max_new_tokens")), suppress_tokens)


def model_settings(files: ModelFiles, config: Mapping[str, Any]) -> dict[str, Any]:
    """As in transformers, a model with no generation config has its settings in `config`."""
    for source in filter(None, (files.config_files, files)):
        if (own := source.json(_FILENAME)) is not None:
            return own
    if files.gguf:
        return generation_settings(files.gguf)
    return {key: value for key, value in config.items() if _LIBRARY_DEFAULTS.get(key) != value}


def operator_settings(args: EngineArgs) -> dict[str, Any]:
    return _read_folder(args.generation_config) | (args.override_generation_config or {})


def origin_of(files: ModelFiles) -> str:
    return f"the generation config of {files.name}"


def require_implemented(settings: Config, *honoured: str) -> None:
    settings.require_usual({key: value for key, value in UNIMPLEMENTED.items() if key not in honoured}, WAIVE)


def _number(value: Any) -> Any:
    """People quote numbers, and programs write 20 as 20.0. Anything else is left for its check to refuse."""
    try:
        number = float(value) if isinstance(value, str) else value
    except ValueError:
        return value
    return int(number) if isinstance(number, float) and number.is_integer() else number


def _token_id(value: object, key: str, model: str) -> int:
    token = _number(value)
    if not isinstance(token, int):
        raise InputError(f"{model}: {key} should hold token ids, not {value!r}")
    return token


def _read_folder(choice: str) -> dict[str, Any]:
    if choice in ("auto", "vllm"):
        return {}
    values = ModelFiles.open(choice).json(_FILENAME) if os.path.exists(os.path.expanduser(choice)) else None
    if values is None:
        raise InputError(f"--generation-config {choice}: give auto, vllm, or a folder that holds {_FILENAME}")
    return values
