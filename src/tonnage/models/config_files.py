"""Finds a model's config, in config.json or in Mistral's params.json, and applies the user's overrides."""

import contextlib
from collections.abc import Mapping
from typing import Any

from tonnage.core.errors import InputError
from tonnage.core.model_files import ModelFiles
from tonnage.core.options import FloatType, Options
from tonnage.models.config import Config
from tonnage.models.mistral_format import translate_params

_DTYPES = {"bfloat16": "bf16", "float16": "fp16", "float32": "fp32"}


def config_filename(files: ModelFiles, options: Options) -> str:
    if options.config_format != "auto":
        return "params.json" if options.config_format == "mistral" else "config.json"
    return next((name for name in ("config.json", "params.json") if _has(files, name)), "config.json")


def load_config(files: ModelFiles, options: Options) -> Config:
    """In the keys of config.json, whichever file it comes from."""
    filename = config_filename(files, options)
    values = files.json(filename)
    if values is None:
        kind = "the Hugging Face" if filename == "config.json" else "Mistral's"
        advice = "" if options.config_format == "auto" else "; leave out --config-format"
        raise InputError(f"{files.name} has no {filename}, so it is not a model in {kind} format{advice}", "model")
    config = Config(_merged(values, options.hf_overrides), f"{filename} of {files.name}", overridable=True)
    if filename == "config.json":
        return config
    # params.json often leaves out the context, which a config.json beside it states.
    beside = (files.json("config.json") if _has(files, "config.json") else None) or {}
    return translate_params(config, Config(beside, f"config.json of {files.name}"))


def stated_dtype(config: Config) -> FloatType | None:
    for section in (config, config.section("text_config")):
        if section.has(key := section.spelling("dtype", "torch_dtype")):
            stated: FloatType = section.choice(key, _DTYPES)
            return stated
    return None


def _has(files: ModelFiles, filename: str) -> bool:
    with contextlib.suppress(InputError):  # if neither file can be had, reading config.json says why
        return files.path(filename) is not None
    return False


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
