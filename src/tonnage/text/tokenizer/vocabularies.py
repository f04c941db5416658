"""For a model with no tokenizer.json: the same tokenizer, built from the vocabulary file that it does have.

Such a file does not say how text is split into words. The class named in tokenizer_config.json does, in code that is
never run here, so only the classes below are accepted.
"""

import base64
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors

from tonnage.core.errors import InputError
from tonnage.core.files.model_files import ModelFiles
from tonnage.core.files.text_files import read_bytes, read_json_object, read_text
from tonnage.text.tokenizer.byte_tokens import SPACE_MARK, byte_level_name
from tonnage.text.tokenizer.config import TokenizerConfig, sentencepiece_decoder
from tonnage.text.tokenizer.word_patterns import KIMI_WORDS, LLAMA3_WORDS, QWEN2_WORDS

_GLM_PREFIX = ("[gMASK]", "<sop>")
_KIMI_RESERVED_TOKENS = 256  # after the file's

_KIMI = "TikTokenTokenizer"
_GLM = "ChatGLM4Tokenizer"
_QWEN = "Qwen2Tokenizer"
_WITH_MERGES = (_QWEN, "GPT2Tokenizer")
_SENTENCEPIECE = ("", "LlamaTokenizer", "CodeLlamaTokenizer", "GemmaTokenizer")


def build_backend(files: ModelFiles, config: TokenizerConfig) -> Tokenizer:
    if config.class_name == _KIMI and (ranks := files.path("tiktoken.model")):
        return _kimi(ranks, config)
    if (model := files.path("tokenizer.model")) is not None:
        if config.class_name == _GLM:
            return _glm(model, config)
        if config.class_name in _SENTENCEPIECE:
            return _sentencepiece(model, config)
    if (vocab := files.path("vocab.json")) and (merges := files.path("merges.txt")):
        if config.class_name in _WITH_MERGES:
            return _with_merges(vocab, merges, config)
    elif model is None:
        raise InputError(
            f"{files.name} has no tokenizer.json, tokenizer.model, tekken.json, Kimi's tiktoken.model, "
            "or vocab.json with merges.txt: name a model that has a tokenizer with --tokenizer"
        )
    known = ", ".join(filter(None, (_GLM, *_SENTENCEPIECE) if model else _WITH_MERGES))
    raise InputError(
        f"{files.name} has no tokenizer.json, and the tokenizer_class in its tokenizer_config.json is "
        f"{config.class_name!r:.80}; Tonnage runs no code of a model's, and knows {known} for these files: "
        "name a model that has a tokenizer.json with --tokenizer"
    )


def _glm(path: Path, config: TokenizerConfig) -> Tokenizer:
    backend = _tiktoken(path, _read_ranks(path), config.added_ids, LLAMA3_WORDS)
    frame(backend, path, _GLM_PREFIX, ())
    return backend


def _kimi(path: Path, config: TokenizerConfig) -> Tokenizer:
    """It adds no BOS. The reserved ids that the config does not name are special tokens too."""
    ranks, added = _read_ranks(path), config.added_ids
    unnamed = sorted(set(range(len(ranks), len(ranks) + _KIMI_RESERVED_TOKENS)).difference(added.values()))
    reserved = {f"<|reserved_token_{id_}|>": id_ for id_ in unnamed}
    backend = _tiktoken(path, ranks, added | reserved, KIMI_WORDS)
    backend.add_special_tokens(list(reserved))
    return backend


def _tiktoken(path: Path, ranks: dict[str, int], added: dict[str, int], words: str) -> Tokenizer:
    merges = implied_merges(sorted(ranks, key=ranks.__getitem__), ranks)
    return byte_level(bpe_model(path, ranks | added, merges, ignore_merges=True), words)


def _read_ranks(path: Path) -> dict[str, int]:
    """tiktoken's file: one token a line, in base64, and its rank, which is also its id."""
    ranks = {}
    for number, line in enumerate(read_text(path).split("\n"), 1):
        if line.strip():
            try:
                token, rank = line.split()
                ranks[byte_level_name(base64.b64decode(token, validate=True))] = int(rank)
            except ValueError:
                raise InputError(f"{path}, line {number}: not a token in base64 and its rank") from None
    return ranks


def _with_merges(vocab: Path, merges: Path, config: TokenizerConfig) -> Tokenizer:
    pairs = []
    for number, line in enumerate(read_text(merges).split("\n"), 1):
        words = line.split()
        if len(words) == 2 and not (number == 1 and words[0] == "#version:"):
            pairs.append((words[0], words[1]))
        elif words and not line.startswith("#version"):
            raise InputError(f"{merges}, line {number}: not two tokens with a space between them")
    model = bpe_model(vocab, read_json_object(vocab) | config.added_ids, pairs)
    is_qwen = config.class_name == _QWEN
    backend = byte_level(model, QWEN2_WORDS if is_qwen else None, bool(config.values.get("add_prefix_space")))
    if is_qwen:
        backend.normalizer = normalizers.NFC()
    _frame_as_configured(backend, vocab, config, adds_bos=False)
    return backend


def byte_level(model: models.Model, words: str | None, adds_space: bool = False) -> Tokenizer:
    """With no pattern for `words`, GPT-2's is used."""
    backend = Tokenizer(model)
    split = [] if words is None else [pre_tokenizers.Split(Regex(words), "isolated")]
    spell = pre_tokenizers.ByteLevel(add_prefix_space=adds_space, use_regex=words is None)
    backend.pre_tokenizer = pre_tokenizers.Sequence([*split, spell])
    backend.decoder = decoders.ByteLevel()
    return backend


def _sentencepiece(path: Path, config: TokenizerConfig) -> Tokenizer:
    """If `config` names no BOS or EOS token, it is given the file's."""
    proto = _read_proto(path)
    pieces, kinds, training = proto.pieces, proto.SentencePiece, proto.trainer_spec
    ordinary = {piece.piece: piece.score for piece in pieces if piece.type == kinds.NORMAL}
    merges = implied_merges(sorted(ordinary, key=ordinary.__getitem__, reverse=True), ordinary)
    renamed = set(config.added_ids.values())  # fine-tunes put their own tokens in place of unused ones
    vocab = {piece.piece: id_ for id_, piece in enumerate(pieces) if id_ not in renamed or piece.type == kinds.NORMAL}
    unknown = {"unk_token": training.unk_piece, "fuse_unk": True, "byte_fallback": training.byte_fallback}
    backend = Tokenizer(bpe_model(path, vocab | config.added_ids, merges, **unknown))

    adds_space = proto.normalizer_spec.add_dummy_prefix and config.values.get("add_prefix_space") is not False
    steps = _normalizers(proto.normalizer_spec)
    if adds_space and config.values.get("legacy"):  # a space after every special token too
        steps.append(normalizers.Prepend(SPACE_MARK))
    elif adds_space:
        backend.pre_tokenizer = pre_tokenizers.Metaspace(SPACE_MARK, "first", split=False)
    backend.normalizer = normalizers.Sequence(steps)
    backend.decoder = sentencepiece_decoder(adds_space)

    for id_, piece in enumerate(pieces):
        is_special = piece.type in (kinds.CONTROL, kinds.UNKNOWN)
        if (is_special or piece.type == kinds.USER_DEFINED) and id_ not in renamed:
            is_spaces = SPACE_MARK in piece.piece and not adds_space  # as in Gemma, whose indents are such pieces
            backend.add_tokens([AddedToken(piece.piece, normalized=is_spaces, special=is_special)])
    for name, text in (("bos_token", training.bos_piece), ("eos_token", training.eos_piece)):
        if text in vocab:
            config.named_tokens.setdefault(name, text)
    _frame_as_configured(backend, path, config, adds_bos="bos_token" in config.named_tokens)
    return backend


def _read_proto(path: Path) -> Any:
    from google.protobuf.message import DecodeError
    from sentencepiece import sentencepiece_model_pb2

    data, proto = read_bytes(path), sentencepiece_model_pb2.ModelProto()  # type: ignore[attr-defined]
    try:
        proto.ParseFromString(data)
    except DecodeError:
        proto.Clear()
    if not proto.pieces or proto.trainer_spec.model_type != proto.trainer_spec.BPE:
        raise InputError(
            f"{path} is not a whole SentencePiece BPE model: download it again, "
            "or name a model that has a tokenizer.json with --tokenizer"
        )
    return proto


def _normalizers(spec: Any) -> list[normalizers.Normalizer]:
    steps: list[normalizers.Normalizer] = []
    if spec.precompiled_charsmap:
        steps.append(normalizers.Precompiled(spec.precompiled_charsmap))
    if spec.remove_extra_whitespaces:
        steps.append(normalizers.Replace(Regex(r"\A +| +\z| +(?= )"), ""))
    return [*steps, normalizers.Replace(" ", SPACE_MARK)]


def implied_merges(best_first: Iterable[str], tokens: Mapping[str, object]) -> list[tuple[str, str]]:
    """tiktoken and SentencePiece keep no list of merges: any two neighbours that spell a token may merge."""
    cuts = ((token[:cut], token[cut:]) for token in best_first for cut in range(1, len(token)))
    return [(left, right) for left, right in cuts if left in tokens and right in tokens]


def bpe_model(path: Path | str, vocab: dict[str, int], merges: list[tuple[str, str]], **settings: Any) -> models.Model:
    try:
        return models.BPE(vocab, merges, **settings)
    except Exception as error:  # the library raises nothing narrower
        raise InputError(f"{path} is not a whole vocabulary: {str(error).splitlines()[0]}") from None


def _frame_as_configured(backend: Tokenizer, path: Path, config: TokenizerConfig, adds_bos: bool) -> None:
    before, after = (
        [config.named_tokens.get(name, name)] if config.values.get(f"add_{name}", default) else []
        for name, default in (("bos_token", adds_bos), ("eos_token", False))
    )
    frame(backend, path, before, after)


def frame(backend: Tokenizer, path: Path | str, before: Sequence[str], after: Sequence[str]) -> None:
    """Sets what `add_special_tokens` adds."""
    ids = {text: backend.token_to_id(text) for text in (*before, *after)}
    if absent := [text for text, id_ in ids.items() if id_ is None]:
        raise InputError(f"neither {path} nor the tokenizer_config.json beside it has the token {absent[0]!r:.80}")
    backend.post_processor = processors.TemplateProcessing([*before, "$A", *after], special_tokens=list(ids.items()))
