"""The settings beside a tokenizer.json, against transformers."""

import json

import pytest
import transformers
from tokenizers import Tokenizer, models, normalizers, pre_tokenizers, processors

from tests.support.tiny_tokenizer import byte_level, sentencepiece
from tonnage.core.errors import InputError
from tonnage.core.files.model_files import ModelFiles
from tonnage.text.tokenizer.hf import HfTokenizer

TEXTS = ["The café one", "one </s> two", " a</s>b <|start|> c", "the [SEP] 日本"]
TRAITS = {"lstrip": True, "rstrip": True, "normalized": False, "single_word": False, "special": True}
STRIPPING = {id_: {"content": text, **TRAITS} for id_, text in enumerate(["<s>", "</s>", "<|start|>"])}


def wordpiece():
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "The", "the", "café", "cafe", "日", "本", "##本", "[", "]"]
    backend = Tokenizer(models.WordPiece({word: id_ for id_, word in enumerate(words)}, unk_token="[UNK]"))
    backend.add_special_tokens(words[:5])
    backend.normalizer, backend.pre_tokenizer = normalizers.BertNormalizer(), pre_tokenizers.BertPreTokenizer()
    backend.post_processor = processors.BertProcessing(("[SEP]", 3), ("[CLS]", 2))
    return HfTokenizer(backend, {})


def load(folder, kind, model_type, **settings):
    kind().backend.save(str(folder / "tokenizer.json"))
    (folder / "config.json").write_text(json.dumps({"model_type": model_type}))
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    return HfTokenizer.load(ModelFiles.open(str(folder)))


@pytest.mark.parametrize(
    ("kind", "model_type", "class_name", "settings"),
    [
        (wordpiece, "bert", "BertTokenizer", {"do_lower_case": False}),
        (wordpiece, "bert", None, {"strip_accents": False, "tokenize_chinese_chars": False}),
        (wordpiece, "bert", "BertTokenizerFast", {"split_special_tokens": True}),
        (wordpiece, "bert", "PreTrainedTokenizerFast", {"do_lower_case": False}),
        (byte_level, "llama", "GPT2Tokenizer", {"add_prefix_space": True}),
        (byte_level, "llama", "PreTrainedTokenizerFast", {"add_prefix_space": True, "add_bos_token": False}),
        (byte_level, "llama", "PreTrainedTokenizerFast", {"split_special_tokens": True}),
        (byte_level, "llama", "GPT2Tokenizer", {"added_tokens_decoder": STRIPPING}),
        (sentencepiece, "llama", "LlamaTokenizer", {"legacy": False}),
        (sentencepiece, "llama", "LlamaTokenizerFast", {"legacy": True}),
        (sentencepiece, "llama", "LlamaTokenizer", {"add_prefix_space": False}),
        (sentencepiece, "phi3", "LlamaTokenizer", {"legacy": False}),
        (sentencepiece, "mistral", "LlamaTokenizer", {"legacy": False}),
    ],
)
def test_tokens_are_those_of_transformers(tmp_path, kind, model_type, class_name, settings):
    ours = load(tmp_path, kind, model_type, tokenizer_class=class_name, **settings)
    theirs = transformers.AutoTokenizer.from_pretrained(tmp_path)
    assert [ours.encode(text).tolist() for text in TEXTS] == theirs(TEXTS).input_ids


@pytest.mark.parametrize("settings", [{}, {"added_tokens_decoder": {}}])
def test_the_older_token_map_wins_where_it_does_in_transformers(tmp_path, settings):
    (tmp_path / "special_tokens_map.json").write_text('{"eos_token": "<|start|>"}')
    settings |= {"eos_token": "</s>", "extra_special_tokens": {"image_token": "<s>"}}
    ours = load(tmp_path, byte_level, "llama", tokenizer_class="PreTrainedTokenizerFast", **settings)
    assert ours.special_tokens == transformers.AutoTokenizer.from_pretrained(tmp_path).special_tokens_map


@pytest.mark.parametrize("settings", [{"fast_tokenizer_files": ["tokenizer.4.json"]}, {"truncation_side": "middle"}])
def test_what_cannot_be_honoured_is_refused_by_name(tmp_path, settings):
    with pytest.raises(InputError, match=f"tokenizer_config.json .*{min(settings)}"):
        load(tmp_path, byte_level, "llama", **settings)


def test_mistrals_word_pattern_is_corrected_if_the_config_asks(tmp_path):
    backend = Tokenizer(models.WordLevel({"[INST]": 0, "camel": 1, "Case": 2, "camelCase": 3}, "[INST]"))
    backend.pre_tokenizer = pre_tokenizers.Sequence([pre_tokenizers.Whitespace()])
    backend.save(str(tmp_path / "tokenizer.json"))
    for fixes, expected in ((False, [3]), (True, [1, 2])):
        (tmp_path / "tokenizer_config.json").write_text(json.dumps({"fix_mistral_regex": fixes}))
        assert HfTokenizer.load(ModelFiles.open(str(tmp_path))).encode("camelCase").tolist() == expected
