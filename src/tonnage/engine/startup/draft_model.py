"""Reads the config of a draft model, and checks that it can draft for the served model."""

import logging
from dataclasses import replace
from typing import TYPE_CHECKING

from tonnage.core.errors import InputError
from tonnage.core.files.model_files import ModelFiles
from tonnage.core.options import DraftModel, Options
from tonnage.core.process import return_free_memory
from tonnage.core.terminal import printable
from tonnage.models.common.config import UnknownArchitectureError
from tonnage.models.registry import load_spec
from tonnage.spec.draft import DraftSpec
from tonnage.spec.model import ModelSpec

if TYPE_CHECKING:
    from tonnage.text.tokenizer.base import Tokenizer

logger = logging.getLogger("tonnage")

_PARAM = "speculative_config"
_MAX_PADDING_TOKENS = 1024  # the models of one family may pad one vocabulary to different sizes, as Qwen2.5's do


def with_draft_model(spec: ModelSpec, files: ModelFiles, options: Options) -> ModelSpec:
    """The served model's spec, with the draft model that the options name."""
    settings = options.speculation
    if not isinstance(settings, DraftModel):
        return spec
    if spec.pooler:
        logger.warning("Going on without speculative decoding, as a pooling model generates no tokens")
        return spec
    own = Options(quantization=settings.quantization, dummy_weights=options.dummy_weights, language_model_only=True)
    try:
        draft_files = ModelFiles.open(
            settings.model, revision=settings.revision, download_dir=settings.download_dir, token=settings.hf_token
        )
        draft = load_spec(draft_files, own)
    except UnknownArchitectureError:  # such as an EAGLE or Medusa head
        logger.warning(
            "Going on without speculative decoding, as Tonnage lacks the architecture of the draft model %s; "
            "only the speed differs",
            printable(settings.model),
        )
        return spec
    except InputError as error:
        raise InputError(f"the draft model of --speculative-config cannot be read: {error}", _PARAM) from None
    if draft.pooler:
        raise InputError(f"the draft model {settings.model} does not generate text: name one that does", _PARAM)
    if difference := _vocabulary_difference(spec, files, draft, draft_files):
        raise InputError(
            f"the draft model {settings.model} has another vocabulary than {files.name}: {difference}. "
            "Name a smaller model with the same tokenizer in --speculative-config, or use its method ngram",
            _PARAM,
        )
    return_free_memory()
    return replace(spec, draft=DraftSpec(draft, draft_files))


def _vocabulary_difference(spec: ModelSpec, files: ModelFiles, draft: ModelSpec, draft_files: ModelFiles) -> str | None:
    """Added tokens may differ, as fine-tunes rename them. Without both tokenizers, only the sizes can be compared."""
    sizes = f"it has {draft.vocab_size:,} tokens, not {spec.vocab_size:,}"
    if abs(draft.vocab_size - spec.vocab_size) > _MAX_PADDING_TOKENS:
        return sizes
    ours, theirs = _tokenizer(files), _tokenizer(draft_files)
    if not (ours and theirs):
        return None if draft.vocab_size == spec.vocab_size else sizes
    added = {*ours.added_tokens, *theirs.added_tokens, ""}
    for token in range(min(ours.vocab_size, theirs.vocab_size)):
        our_name, their_name = ours.token_name(token), theirs.token_name(token)
        if our_name == their_name or our_name in added or their_name in added:
            continue
        if ours.token_bytes(token) != theirs.token_bytes(token):  # two libraries may spell one token differently
            return f"its token {token} is {their_name!r:.40}, not {our_name!r:.40}"
    return None


def _tokenizer(files: ModelFiles) -> "Tokenizer | None":
    from tonnage.text.loading import load_text  # a plan without a draft model does not need the library

    try:
        return load_text(files)[0]
    except InputError:
        return None
