"""Chooses, from the files that a model has, how its text and its conversations become tokens."""

from pathlib import Path

import tokenizers

from tonnage.core.errors import InputError
from tonnage.core.files.model_files import ModelFiles
from tonnage.core.packages import missing_packages
from tonnage.text.chat.template import Chat, ChatTemplate
from tonnage.text.chat.template_files import read_templates
from tonnage.text.chat.template_input import FormatChoice
from tonnage.text.mistral import MistralChat, MistralTokenizer
from tonnage.text.tokenizer.base import Tokenizer
from tonnage.text.tokenizer.gguf import gguf_tokenizer
from tonnage.text.tokenizer.hf import HfTokenizer

# Newest first. A name's ending tells mistral-common the version of the chat format.
_MISTRAL_FILES = ("tekken.json", *(f"tokenizer.model.{version}" for version in ("v7m1", "v7", "v3", "v2", "v1")))
_TOKENIZER_FILES = ("tokenizer.json", "tokenizer.model", "tekken.json", "vocab.json")  # each beats a GGUF file's


def load_text(
    files: ModelFiles, mode: str = "auto", chat_template: str | None = None, content_format: FormatChoice = "auto"
) -> tuple[Tokenizer, Chat]:
    if mode != "mistral" and not any(map(files.lists, _TOKENIZER_FILES)) and files.gguf:
        tokenizer = gguf_tokenizer(files.gguf)
        origin, sources = read_templates(files, chat_template)
        return tokenizer, ChatTemplate(sources, tokenizer.special_tokens, origin, content_format)
    if (path := _mistral_file(files, mode)) is not None:
        if chat_template is not None:
            raise InputError(f"--chat-template cannot be used with {path.name}, which has a chat format of its own")
        return _load_mistral(path)
    tokenizer = HfTokenizer.load(files)
    origin, sources = read_templates(files, chat_template)
    if "[INST]" in tokenizer.special_ids_by_name and (path := _first(files, *_MISTRAL_FILES)):  # it has both kinds
        if mode == "auto" and not sources and not missing_packages("mistral"):
            return _load_mistral(path)
        if path.suffix == ".json":
            _use_tekken_pattern(tokenizer, files)
    return tokenizer, ChatTemplate(sources, tokenizer.special_tokens, origin, content_format)


def _load_mistral(path: Path) -> tuple[Tokenizer, Chat]:
    tokenizer = MistralTokenizer(path)
    return tokenizer, MistralChat(tokenizer)


def _use_tekken_pattern(tokenizer: HfTokenizer, files: ModelFiles) -> None:
    """Mistral's tokenizer.json files split words by another pattern than the one that its models were trained with."""
    try:
        pattern = tokenizers.Regex((files.json("tekken.json") or {})["config"]["pattern"])
    except Exception:  # the library raises nothing narrower
        raise InputError(f"{files.name}/tekken.json has no valid config.pattern: download it again") from None
    split = tokenizers.pre_tokenizers.Split(pattern, "isolated")
    to_bytes = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.set_pre_tokenizer(tokenizers.pre_tokenizers.Sequence([split, to_bytes]))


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
