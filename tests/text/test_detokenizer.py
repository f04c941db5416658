import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support.tiny_tokenizer import EOS, byte_level, sentencepiece
from tonnage.text.stop_strings import StopStrings
from tonnage.text.tokenizer.detokenizer import Detokenizer

both_kinds = pytest.mark.parametrize("kind", [byte_level, sentencepiece])
seeded = settings(derandomize=True, deadline=None, max_examples=200, database=None)


def pieces(tokenizer, tokens, prompt=(), **options):
    detokenizer = Detokenizer(tokenizer, prompt, **options)
    return [*map(detokenizer.push, tokens), detokenizer.flush()]


@pytest.mark.slow
@both_kinds
@seeded
@given(st.text("ab  \n日é🙂", min_size=1), st.text("ab  \n日é🙂"))
def test_the_pieces_continue_the_prompt_and_hold_only_whole_characters(kind, prompt, reply):
    tokenizer = kind()
    head, whole = tokenizer.encode(prompt + "."), tokenizer.encode(prompt + "." + reply)
    assert whole[: len(head)] == head
    assert "".join(pieces(tokenizer, whole[len(head) :], head)) == reply


@seeded
@given(st.lists(st.integers(0, byte_level().vocab_size + 5), max_size=60))
def test_any_tokens_give_the_text_of_one_whole_decode(tokens):
    assert "".join(pieces(byte_level(), tokens)) == byte_level().decode(tokens, skip_special_tokens=True)


@both_kinds
def test_a_cut_character_appears_only_at_the_end(kind):
    *streamed, last = pieces(kind(), kind().encode("a🙂🙂")[:-1])
    assert "".join(streamed) == "a🙂" and set(last) == {"\ufffd"}


def test_a_skipped_special_token_does_not_eat_the_next_space():
    _, a, b = sentencepiece().encode("a b")
    assert "".join(pieces(sentencepiece(), [a, EOS, b])) == "a b"
    assert "".join(pieces(sentencepiece(), [a, EOS, b], skip_special_tokens=False)) == "a</s> b"


def test_a_run_of_broken_bytes_is_not_held_for_ever():
    lead_byte = byte_level().encode("日")[1]
    assert len("".join(pieces(byte_level(), [lead_byte] * 1000)[:-1])) > 900


@seeded
@given(
    st.lists(st.text("abc", max_size=3)), st.lists(st.text("abc", min_size=1, max_size=4), min_size=1), st.booleans()
)
def test_text_passes_up_to_the_first_stop_string_however_it_is_split(chunks, stops, include):
    whole = "".join(chunks)
    scanner = StopStrings(stops, include_match=include)
    for chunk in chunks:
        scanner.push(chunk)
    end = next((end for end in range(len(whole) + 1) if whole[:end].endswith(tuple(stops))), None)
    match = None if end is None else max((stop for stop in stops if whole[:end].endswith(stop)), key=len)
    assert scanner.match == match
    if match is None:
        starts = (start for start in range(len(whole) + 1) if any(stop.startswith(whole[start:]) for stop in stops))
        assert scanner.safe_chars == next(starts)
    else:
        assert scanner.safe_chars == (end if include else end - len(match))


def test_each_character_takes_two_searches_at_most_however_long_the_stop_strings(monkeypatch):
    searched, begins_a_stop = [], StopStrings._begins_a_stop
    monkeypatch.setattr(StopStrings, "_begins_a_stop", lambda *task: searched.append(1) or begins_a_stop(*task))
    scanner = StopStrings(["a" * 500 + f"{number}." + "a" * 500 for number in range(256)])
    for char in ("a" * 1500 + "b") * 2:
        scanner.push(char)
    assert scanner.safe_chars == 3002 and len(searched) <= 2 * 3002
