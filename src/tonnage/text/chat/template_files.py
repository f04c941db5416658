"""Finds a model's chat templates in its files, or in those that --chat-template names."""

import os
from pathlib import Path
from typing import Any

from tonnage.core.errors import InputError
from tonnage.core.files.model_files import ModelFiles
from tonnage.core.files.text_files import read_json_object, read_text
from tonnage.text.chat.template import is_inline


def read_templates(files: ModelFiles, override: str | None) -> tuple[str, dict[str, str]]:
    """Where the templates come from, and their sources by name.

    `override` is --chat-template: a file, the name of one of the model's templates, or a template itself.
    """
    if override is not None and (is_inline(override) or os.path.isfile(os.path.expanduser(override))):
        return _read_override(override)
    origin, sources = _read_model_templates(files)
    if override is None:
        return origin, sources
    if override not in sources:
        raise InputError(f"--chat-template {override}: there is no such file", "chat_template")
    return origin, {"default": sources[override]}


def _read_override(override: str) -> tuple[str, dict[str, str]]:
    if is_inline(override):
        return "--chat-template", {"default": override}
    path = Path(override).expanduser()
    if path.suffix == ".json":
        sources = _by_name(read_json_object(path).get("chat_template"), override)
    else:
        sources = {"default": read_text(path)}
    if not any(map(is_inline, sources.values())):
        raise InputError(f"--chat-template {override} holds no Jinja template", "chat_template")
    return override, sources


def _read_model_templates(files: ModelFiles) -> tuple[str, dict[str, str]]:
    if (source := files.text("chat_template.jinja")) is not None:
        for_tools = files.text("additional_chat_templates/tool_use.jinja")
        return f"{files.name}/chat_template.jinja", {"default": source} | ({"tool_use": for_tools} if for_tools else {})
    for filename in ("chat_template.json", "tokenizer_config.json"):  # the first is the one that knows images
        origin = f"chat_template in {files.name}/{filename}"
        if sources := _by_name((files.json(filename) or {}).get("chat_template"), origin):
            return origin, sources
    return files.name, _in_metadata(files.gguf.metadata) if files.gguf else {}


def _in_metadata(metadata: dict[str, Any]) -> dict[str, str]:
    """A GGUF file has a key for each template, which ends in its name."""
    stem = "tokenizer.chat_template"
    templates = {key: text for key, text in metadata.items() if key.startswith(stem) and isinstance(text, str) and text}
    return {key.removeprefix(stem).lstrip(".") or "default": text for key, text in templates.items()}


def _by_name(value: Any, origin: str) -> dict[str, str]:
    """A config holds one template, or a list of named ones."""
    if not value or isinstance(value, str):
        return {"default": value} if value else {}
    try:
        return {str(entry["name"]): str(entry["template"]) for entry in value}
    except (KeyError, TypeError):
        raise InputError(f"{origin} should be a template, or a list of names and templates") from None
