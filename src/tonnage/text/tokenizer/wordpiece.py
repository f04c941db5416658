"""BERT's tokenizer, for a model that has only its vocab.txt."""

from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers, processors

from tonnage.core.errors import InputError
from tonnage.core.files.model_files import ModelFiles
from tonnage.core.files.text_files import read_text
from tonnage.text.tokenizer.config import TokenizerConfig

_CLASSES = ("", "BertTokenizer", "DistilBertTokenizer", "ElectraTokenizer")
_SPECIAL = ("unk", "cls", "sep", "pad", "mask")


def build_wordpiece(files: ModelFiles, config: TokenizerConfig) -> Tokenizer | None:
    """None if the model has no such vocabulary."""
    if config.class_name not in _CLASSES or (path := files.path("vocab.txt")) is None:
        return None
    vocab = {token.rstrip(" \t"): id_ for id_, token in enumerate(read_text(path).rstrip("\n").split("\n"))}
    named = {name: config.named_tokens.setdefault(f"{name}_token", f"[{name.upper()}]") for name in _SPECIAL}
    unknown, first, separator = named["unk"], named["cls"], named["sep"]
    if absent := [token for token in (unknown, first, separator) if token not in vocab]:
        raise InputError(f"{path} lacks the token {absent[0]!r:.80}: it should list one token on each line")
    settings = config.values
    backend = Tokenizer(models.WordPiece(vocab, unk_token=unknown))
    backend.normalizer = normalizers.BertNormalizer(
        handle_chinese_chars=bool(settings.get("tokenize_chinese_chars", True)),
        strip_accents=bool(settings["strip_accents"]) if "strip_accents" in settings else None,
        lowercase=bool(settings.get("do_lower_case", True)),
    )
    backend.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    backend.post_processor = processors.BertProcessing((separator, vocab[separator]), (first, vocab[first]))
    backend.decoder = decoders.WordPiece()
    backend.add_special_tokens([token for token in named.values() if token in vocab])
    return backend
