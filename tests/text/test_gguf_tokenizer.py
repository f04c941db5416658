"""Tokenizers that are built from a GGUF file's metadata."""

import json

import pytest

from tests.support import tiny_tokenizer
from tests.support.gguf_files import byte_level_vocabulary, write_file
from tonnage.core.errors import InputError
from tonnage.core.files.model_files import ModelFiles
from tonnage.text.chat.template_files import read_templates
from tonnage.text.loading import load_text
from tonnage.text.tokenizer.byte_tokens import byte_level_bytes
from tonnage.text.tokenizer.gguf import end_of_turn_ids

TEXTS = ["Hello world, it is", "  déjà vu 你好 🦙\n", "<|start|>one</s> two", "if x:\n\treturn 1234"]


@pytest.fixture
def files_with(tmp_path):
    def write(metadata=None, **keys):
        metadata = (metadata or byte_level_vocabulary()) | {f"tokenizer.ggml.{key}": v for key, v in keys.items()}
        stated = {key: value for key, value in metadata.items() if value is not None}
        return ModelFiles.open(str(write_file(tmp_path / "m.gguf", {"general.architecture": "llama"} | stated, {})))

    return write


@pytest.fixture
def tokenizer_with(files_with):
    return lambda **keys: load_text(files_with(**keys))[0]


def sentencepiece_keys():
    model = json.loads(tiny_tokenizer.sentencepiece().backend.to_str())["model"]
    tokens = sorted(model["vocab"], key=model["vocab"].get)
    types = [3] * 3 + [6] * 256 + [1] * (len(tokens) - 259)
    keys = {"tokens": tokens, "token_type": types, "scores": [0.0] * len(tokens), "add_bos_token": None}
    return keys | {"model": "llama", "merges": [" ".join(pair) for pair in model["merges"]]}


@pytest.mark.parametrize("kind", ["byte_level", "sentencepiece"])
def test_it_is_the_tokenizer_that_the_file_was_made_from(tokenizer_with, kind):
    original, ours = getattr(tiny_tokenizer, kind)(), tokenizer_with(**{} if "byte" in kind else sentencepiece_keys())
    assert (ours.special_tokens, ours.special_ids) == (original.special_tokens, original.special_ids)
    for text in TEXTS:
        assert ours.encode(text) == original.encode(text)
        assert ours.decode(ours.encode(text)) == original.decode(original.encode(text))


def test_sentencepiece_merges_by_score_and_gemma_4_by_its_list(tokenizer_with):
    keys = sentencepiece_keys()
    keys["tokens"] += ["ab", "bc", "  ", "<|channel>"]
    keys["token_type"] += [1, 1, 4, 4]
    keys["scores"] += [1.0, 2.0, 0.0, 0.0]

    by_score = tokenizer_with(**keys, add_space_prefix=False)
    assert [*map(by_score.token_name, by_score.encode("abc  a b"))] == ["<s>", "a", "bc", "  ", "a", "▁b"]
    listed = tokenizer_with(**keys | {"model": "gemma4", "merges": ["a b", "b c"], "add_bos_token": False})
    assert [*map(listed.token_name, listed.encode("abc"))] == ["<s>", "ab", "c"]
    assert not by_score.added_tokens["<|channel>"] and listed.added_tokens["<|channel>"]


@pytest.mark.parametrize(
    ("pre", "words"),
    [
        ("gpt-2", "I|'|LL| 1234| cafe|\u0301|s| camelCase|'s|?|\n|/"),
        ("smollm", "I|'|LL| |1|2|3|4| cafe|\u0301|s| camelCase|'s|?|\n|/"),
        ("llama-bpe", "I|'LL| |123|4| cafe|\u0301s| camelCase|'s|?\n|/"),
        ("smaug-bpe", "I|'LL| |123|4| cafe|\u0301s| camelCase|'s|?\n|/"),
        ("qwen2", "I|'LL| |1|2|3|4| cafe|\u0301s| camelCase|'s|?\n|/"),
        ("qwen35", "I|'LL| |1|2|3|4| cafe\u0301s| camelCase|'s|?\n|/"),
        ("tekken", "I|'LL| |1|2|3|4| cafe\u0301s| camel|Case|'s|?\n/"),
        ("gpt-4o", "I'LL| |123|4| cafe\u0301s| camel|Case's|?\n/"),
    ],
)
def test_each_pre_tokenizer_splits_words_in_its_own_way(tokenizer_with, pre, words):
    split = tokenizer_with(pre=pre).backend.pre_tokenizer.pre_tokenize_str(words.replace("|", ""))
    assert "|".join(byte_level_bytes(word).decode() for word, _ in split) == words


def test_the_file_decides_the_framing_and_else_the_pre_tokenizer(tokenizer_with):
    assert tokenizer_with(pre="llama-bpe", add_bos_token=None).framing == ([0], [])
    assert tokenizer_with(pre="qwen2", add_bos_token=None).framing == ([], [])
    assert tokenizer_with(pre="llama-bpe", add_bos_token=False, add_eos_token=True).framing == ([], [1])


def with_tokens(types):
    """The byte-level vocabulary, and after it these tokens with their types."""
    metadata = byte_level_vocabulary()
    metadata["tokenizer.ggml.tokens"] += types
    metadata["tokenizer.ggml.token_type"] += types.values()
    return metadata


def test_padding_that_names_an_ordinary_token_or_none_leaves_text_alone(tokenizer_with):
    plain = tokenizer_with()
    for padding in (plain.token_id("o"), -1):
        padded = tokenizer_with(padding_token_id=padding, unknown_token_id=padding)
        assert padded.special_ids == plain.special_ids and padded.encode(TEXTS[0]) == plain.encode(TEXTS[0])
    assert tokenizer_with(padding_token_id=tiny_tokenizer.START).special_tokens["pad_token"] == "<|start|>"


@pytest.mark.parametrize(
    ("types", "ends"),
    [
        ({"<|end|>": 3, "<EOT>": 1}, {"</s>", "<|end|>"}),
        ({"<|end|>": 3, "<|return|>": 3}, {"</s>", "<|return|>"}),  # gpt-oss goes on after its reasoning's <|end|>
        ({"<|im_end|>": 1}, {"</s>", "<|im_end|>"}),
    ],
)
def test_the_ends_of_a_turn_do_not_depend_on_the_files_eos(files_with, types, ends):
    tokenizer = load_text(files_with(with_tokens(types), eos_token_id=tiny_tokenizer.START))[0]
    assert set(map(tokenizer.token_name, end_of_turn_ids(tokenizer))) == ends


@pytest.mark.parametrize("pre", [None, "default"])
def test_old_files_of_qwen_and_llama_3_need_not_name_their_pre_tokenizer(files_with, pre):
    def words(metadata):
        split = load_text(files_with(metadata, pre=pre))[0].backend.pre_tokenizer.pre_tokenize_str("1234")
        return [word for word, _ in split]

    assert words(byte_level_vocabulary() | {"general.architecture": "qwen2"}) == ["1", "2", "3", "4"]
    assert words(with_tokens({"<|begin_of_text|>": 3})) == ["123", "4"]


def test_named_templates(files_with):
    files = files_with(byte_level_vocabulary() | {"tokenizer.chat_template.tool_use": "{{ tools }}"})
    assert read_templates(files, None)[1] == {"default": tiny_tokenizer.CHAT_TEMPLATE, "tool_use": "{{ tools }}"}


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"model": "t5"}, "model is 't5'"),
        ({"pre": "kimi-k2"}, "pre is 'kimi-k2'.*--tokenizer"),
        ({"pre": None}, "pre is None"),
        ({"merges": None}, "no valid tokenizer.ggml.merges"),
        ({"merges": ["no such"]}, "which is no token"),
        ({"merges": ["z z"]}, "not a whole vocabulary"),
        ({"token_type": [1]}, "no valid tokenizer.ggml.token_type"),
        ({"tokens": ["a", "a"], "token_type": [1, 1]}, "a token twice"),
        ({"eos_token_id": 10**6}, "eos_token_id is 1000000"),
    ],
)
def test_a_tokenizer_that_cannot_be_rebuilt_is_refused(tokenizer_with, keys, message):
    with pytest.raises(InputError, match=message):
        tokenizer_with(**keys)
