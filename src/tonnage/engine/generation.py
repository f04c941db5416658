"""What a model says about generating from it: sampling defaults, and the tokens that end a reply."""

import os
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from tonnage.core.errors import InputError
from tonnage.core.model_files import ModelFiles
from tonnage.core.sampling_params import SamplingParams
from tonnage.engine.args import EngineArgs

_FILENAME = "generation_config.json"
_DEFAULTS = ("temperature", "top_p", "top_k", "min_p", "repetition_penalty", "max_new_tokens")


@dataclass(frozen=True)
class Generation:
    defaults: Mapping[str, Any]  # keywords of SamplingParams
    eos_token_ids: frozenset[int]
    max_tokens_cap: int | None  # the operator's max_new_tokens binds every request; the model's is only a default


def load_generation(args: EngineArgs, files: ModelFiles, config: Mapping[str, Any], eos_id: int | None) -> Generation:
    """`config` is the model's and `eos_id` the tokenizer's. The three often disagree, and any of them ends a reply."""
    own = files.json(_FILENAME) or {}
    operators = _read_folder(args.generation_config) | (args.override_generation_config or {})
    values = (own if args.generation_config == "auto" else {}) | operators
    defaults = {name.replace("_new", ""): _number(values[name]) for name in _DEFAULTS if values.get(name) is not None}
    try:
        SamplingParams(**defaults)
    except InputError as error:
        raise InputError(f"in the generation config, {error}; correct it with --override-generation-config") from None
    sources = (own, operators, config, config.get("text_config"))
    listed = [eos_id, *(source.get("eos_token_id") for source in sources if isinstance(source, Mapping))]
    flat = (token for each in listed for token in (each if isinstance(each, list) else [each]))
    eos_token_ids = frozenset(_eos_id(token, files.name) for token in flat if token is not None)
    return Generation(defaults, eos_token_ids, _number(operators.get("max_new_tokens")))


def _number(value: Any) -> Any:
    """People quote numbers, and programs write 20 as 20.0. Anything else is left for its check to refuse."""
    try:
        number = float(value) if isinstance(value, str) else value
    except ValueError:
        return value
    return int(number) if isinstance(number, float) and number.is_integer() else number


def _eos_id(value: object, model: str) -> int:
    if not isinstance(token := _number(value), int):
        raise InputError(f"{model}: eos_token_id should hold token ids, not {value!r}")
    return token


def _read_folder(choice: str) -> dict[str, Any]:
    if choice in ("auto", "vllm"):
        return {}
    values = ModelFiles.open(choice).json(_FILENAME) if os.path.exists(os.path.expanduser(choice)) else None
    if values is None:
        raise InputError(f"--generation-config {choice}: give auto, vllm, or a folder that holds {_FILENAME}")
    return values
