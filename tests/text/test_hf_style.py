import sys

import pytest

from tests.support.tiny_tokenizer import byte_level, save_tokenizer, tokens_of
from tonnage.text.chat.template import ChatTemplate
from tonnage.text.hf_style import HfStyleTokenizer


@pytest.fixture
def tokenizer(tmp_path):
    save_tokenizer(tmp_path)
    return HfStyleTokenizer(byte_level(), ChatTemplate({}, {}), str(tmp_path), 64)


@pytest.mark.slow
def test_what_it_lacks_goes_to_transformers(tokenizer):
    cut = {"add_special_tokens": False, "truncation": True, "max_length": 2}
    assert (
        tokenizer(["one two three"], **cut).input_ids
        == [tokenizer.encode("one two three", **cut)]
        == [tokens_of("one two")]
    )
    assert tokenizer.convert_tokens_to_string(["one", "Ġtwo"]) == "one two"


def test_without_transformers_the_common_part_works_and_the_rest_says_why(tokenizer, monkeypatch):
    monkeypatch.setitem(sys.modules, "transformers", None)
    assert tokenizer("one", add_special_tokens=False).input_ids == tokens_of("one")
    with pytest.raises(AttributeError, match="padding_side: this needs transformers"):
        _ = tokenizer.padding_side
