"""Finds a model's config, in config.json, Mistral's params.json or a GGUF file, and applies the user's overrides."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from tonnage.core.errors import InputError
from tonnage.core.files.gguf_model import GgufModel
from tonnage.core.files.hub import UnreachableError
from tonnage.core.files.model_files import ModelFiles
from tonnage.core.options import FloatType, Options
from tonnage.core.terminal import model_word, shell_word
from tonnage.models.common.config import Config
from tonnage.models.common.mistral_format import translate_params
from tonnage.models.gguf.config import adapt_config, translate_metadata

_ADAPTER_CONFIG = "adapter_config.json"
_DTYPES = {"bfloat16": "bf16", "float16": "fp16", "float32": "fp32"}


def config_filename(files: ModelFiles, options: Options) -> str:
    if options.config_format != "auto":
        return "params.json" if options.config_format == "mistral" else "config.json"
    if not files.lists("config.json") and files.lists("params.json"):
        return "params.json"
    return "params.json" if files.path("config.json") is None and files.path("params.json") else "config.json"


def load_config(files: ModelFiles, options: Options) -> Config:
    """In the keys of config.json, whichever file it comes from."""
    if files.gguf:
        return _gguf_config(files.gguf, files.config_files, options)
    _refuse_stray_adapter(files, options)
    return _read_config(files.config_files or files, options)


def _gguf_config(model: GgufModel, original: ModelFiles | None, options: Options) -> Config:
    if original:
        config = _read_config(original, options)
        return replace(config, values=adapt_config(model, config.values))
    if options.config_format == "mistral":
        raise InputError(f"{model.name} is in GGUF, which holds its config: leave out --config-format", "config_format")
    return Config(_merged(translate_metadata(model), options.hf_overrides), f"the metadata of {model.name}")


def _read_config(files: ModelFiles, options: Options) -> Config:
    filename = config_filename(files, options)
    values = files.json(filename)
    if values is None:
        kind = "the Hugging Face" if filename == "config.json" else "Mistral's"
        advice = "" if options.config_format == "auto" else "; leave out --config-format"
        raise InputError(f"{files.name} has no {filename}, so it is not a model in {kind} format{advice}", "model")
    config = Config(_merged(values, options.hf_overrides), f"{filename} of {files.name}", overridable=True)
    if filename == "config.json":
        if config.values.get("transformers_weights") not in (None, "model.safetensors", "model.safetensors.index.json"):
            config.refuse("transformers_weights", "Tonnage reads model.safetensors or its index: rename the file")
        return config
    # params.json often leaves out the context, which a config.json beside it states.
    try:
        beside = files.json("config.json") or {}
    except UnreachableError:
        if files.lists("config.json") and not config.has("max_position_embeddings"):
            raise
        beside = {}
    return translate_params(config, Config(beside, f"config.json of {files.name}"))


def stated_dtype(config: Config) -> FloatType | None:
    for section in (config, config.get_section("text_config")):
        key = section.first_key("dtype", "torch_dtype")
        if section.has(key):
            stated: FloatType = section.get_choice(key, _DTYPES)
            return stated
    return None


def _refuse_stray_adapter(files: ModelFiles, options: Options) -> None:
    """transformers applies an adapter that lies in the model's folder, and vLLM ignores it. Here it must be named."""
    if not files.lists(_ADAPTER_CONFIG):
        return
    has_weights = files.has_weights("model")
    if has_weights and options.max_loras:
        return
    base = files.name if has_weights else (files.json(_ADAPTER_CONFIG) or {}).get("base_model_name_or_path")
    module = shell_word(f"adapter={files.name}")
    command = f"tonnage serve {model_word(str(base or 'BASE_MODEL'))} --lora-modules {module}"
    raise InputError(
        f"{files.name} holds a LoRA adapter ({_ADAPTER_CONFIG}), which is served beside its base model: run "
        f'`{command}`, and ask for the model "adapter"',
        "model",
    )


def _merged(values: Mapping[str, Any], overrides: Mapping[str, Any]) -> dict[str, Any]:
    """As in vLLM, an override replaces its key's whole value, but reaches into a nested config.

    In a model with an image tower, one that names nothing at the top is meant for the text model.
    """
    merged = dict(values)
    for key, value in overrides.items():
        nested = key.endswith("_config") and isinstance(value, Mapping) and isinstance(merged.get(key), Mapping)
        merged[key] = _merged(merged[key], value) if nested else value
        text = merged.get("text_config")
        if isinstance(text, Mapping) and not nested and (key in text or key not in values):
            merged["text_config"] = {**text, key: value}
    return merged
