"""Chooses, from the files that a model has, how its text and its conversations become tokens."""

from pathlib import Path

from tonnage.core.errors import InputError
from tonnage.core.model_files import ModelFiles
from tonnage.text.chat_template import Chat, ChatTemplate, FormatChoice
from tonnage.text.hf_tokenizer import HfTokenizer
from tonnage.text.mistral import MistralChat, MistralTokenizer
from tonnage.text.tokenizer import Tokenizer

# Newest first. A name's ending tells mistral-common the version of the chat format.
_MISTRAL_FILES = ("tekken.json", *(f"tokenizer.model.{version}" for version in ("v7m1", "v7", "v3", "v2", "v1")))


def load_text(
    files: ModelFiles, mode: str = "auto", chat_template: str | None = None, content_format: FormatChoice = "auto"
) -> tuple[Tokenizer, Chat]:
    if (path := _mistral_file(files, mode)) is not None:
        if chat_template is not None:
            raise InputError(f"--chat-template cannot be used with {path.name}, which has a chat format of its own")
        mistral = MistralTokenizer(path)
        return mistral, MistralChat(mistral)
    tokenizer = HfTokenizer.load(files)
    return tokenizer, ChatTemplate.load(files, tokenizer.special_tokens, chat_template, content_format)


def _mistral_file(files: ModelFiles, mode: str) -> Path | None:
    if mode == "mistral":
        if (path := _first(files, *_MISTRAL_FILES, "tokenizer.model")) is None:
            raise InputError(f"{files.name} has no tekken.json or tokenizer.model: leave out --tokenizer-mode mistral")
        return path
    if mode != "auto" or files.path("tokenizer.json"):
        return None
    if files.path("tokenizer_config.json") and _first(files, "tokenizer.model", "vocab.json"):
        return None
    # Mistral's first models name their file as everyone else does.
    return _first(files, *_MISTRAL_FILES) or (files.path("params.json") and files.path("tokenizer.model"))


def _first(files: ModelFiles, *names: str) -> Path | None:
    return next(filter(None, map(files.path, names)), None)
