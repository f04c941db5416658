import json
import random
from contextlib import nullcontext

import pytest

from tests.support.tiny_tokenizer import BOS, EOS, byte_level, save_tokenizer, sentencepiece
from tonnage.core.errors import InputError
from tonnage.core.files.model_files import ModelFiles
from tonnage.text.tokenizer.hf import HfTokenizer
from tonnage.text.tokenizer.long_text import PIECE_CHARS, encode_in_pieces, measure


def test_special_tokens_come_from_both_config_files(tmp_path):
    size = byte_level().vocab_size
    added = {str(size): {"content": "<tool>", "special": True}}
    save_tokenizer(tmp_path, eos_token={"content": "</s>"}, add_bos_token=True, added_tokens_decoder=added)
    (tmp_path / "special_tokens_map.json").write_text('{"pad_token": "<tool>"}')
    tokenizer = HfTokenizer.load(ModelFiles.open(str(tmp_path)))
    assert [tokenizer.special_id(name) for name in ("eos_token", "pad_token", "unk_token")] == [EOS, size, None]
    assert tokenizer.encode("<tool>").tolist() == [BOS, size] and size in tokenizer.special_ids


def test_truncation_saved_in_the_file_is_not_applied(tmp_path):
    save_tokenizer(tmp_path)
    saved = json.loads((tmp_path / "tokenizer.json").read_text())
    saved["truncation"] = {"direction": "Right", "max_length": 4, "strategy": "LongestFirst", "stride": 0}
    (tmp_path / "tokenizer.json").write_text(json.dumps(saved))
    assert len(HfTokenizer.load(ModelFiles.open(str(tmp_path))).encode(" two" * 20)) == 21


def test_a_missing_or_broken_file_is_explained(tmp_path):
    with pytest.raises(InputError, match="--tokenizer"):
        HfTokenizer.load(ModelFiles.open(str(tmp_path)))
    (tmp_path / "tokenizer.json").write_text('{"model": ')
    with pytest.raises(InputError, match=r"tokenizer\.json is not a tokenizer"):
        HfTokenizer.load(ModelFiles.open(str(tmp_path)))


def test_a_lone_surrogate_is_an_input_error():
    with pytest.raises(InputError, match=r"U\+D83D"):
        byte_level().encode("a \ud83d")


@pytest.mark.parametrize("kind", [byte_level, sentencepiece])
def test_the_bytes_of_single_tokens_join_up_to_the_text(kind):
    tokens = kind().encode("a b日 🙂\n", add_special_tokens=False)
    assert b"".join(map(kind().token_bytes, tokens)).decode().removeprefix(" ") == "a b日 🙂\n"


@pytest.mark.parametrize("kind", [byte_level, sentencepiece])
@pytest.mark.parametrize("unit", ["one two three ", "日本語", "seven", " "])
@pytest.mark.parametrize("from_end", [False, True])
def test_a_count_in_pieces_brackets_the_true_count(kind, unit, from_end):
    text = unit * (3 * PIECE_CHARS // len(unit) + 7)
    size = measure(kind(), text, 10**9, from_end=from_end)
    assert (size.chars, size.utf8_bytes) == (len(text), len(text.encode()))
    assert size.fewest_tokens <= len(kind().encode(text, add_special_tokens=False)) <= size.tokens


@pytest.mark.parametrize("kind", [byte_level, sentencepiece])
@pytest.mark.parametrize("add_special_tokens", [True, False])
def test_encoding_in_pieces_is_exact_and_asks_for_room_only_where_there_is_no_seam(kind, add_special_tokens):
    parts = [" three", "seven", " ", "\n\n", "日本。", "🙂", "123", "<|start|>", "</s>", "it's", "?\n"]
    prose = "".join(random.Random(0).choices(parts, k=8000))
    for text, stretches in (("", 0), (prose, 0), (prose + "z" * 9000 + prose, 1)):
        asked = []
        tokens = encode_in_pieces(kind(), text, add_special_tokens, lambda n, log=asked: nullcontext(log.append(n)))
        assert tokens == kind().encode(text, add_special_tokens=add_special_tokens) and len(asked) == stretches
