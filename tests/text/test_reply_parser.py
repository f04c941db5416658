"""Reasoning and tool calls are found in a reply, and are the same wherever the text is cut."""

import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support.replies import read_reply
from tests.support.tiny_tokenizer import byte_level, tokens_of
from tonnage.text.parsers.events import FinishEvent, ReasoningEvent, TextEvent, ToolCallEvent
from tonnage.text.parsers.reasoning import REASONING_FORMATS, prompt_tail, thinking_after_prompt
from tonnage.text.parsers.tool_formats import TOOL_FORMATS
from tonnage.text.reply_parser import ReplyParser
from tonnage.text.reply_plan import ReplyPlan

NEXT = "\n<|from|> assistant\n<|recipient|> "
WRITERS = {
    "hermes": lambda calls: "\n".join(
        f'<tool_call>\n{{"name": "{n}", "arguments": {a}}}\n</tool_call>' for n, a in calls
    ),
    "llama3_json": lambda calls: (
        "<|python_tag|>" + "; ".join(f'{{"name": "{n}", "parameters": {a}}}' for n, a in calls)
    ),
    "mistral": lambda calls: "[TOOL_CALLS] [" + ", ".join(f'{{"name":"{n}","arguments":{a}}}' for n, a in calls) + "]",
    "mistral 11": lambda calls: "".join(f"[TOOL_CALLS]{n}[CALL_ID]a1b2c3d4e[ARGS]{a}" for n, a in calls),
    "functionary_v2": lambda calls: NEXT.join(f"{n}\n<|content|> {a}" for n, a in calls) + "<|stop|>",
}
FORMS = ["hermes", "llama3_json", "mistral", "functionary_v2"]  # test_tool_formats.py has the others
MARKERS = [marker for form in FORMS for marker in TOOL_FORMATS[form].markers] + ["<think>", "</think>"]
FRAGMENTS = [*MARKERS, *'{}[]",:;\\ \n<fé', '{"name": "f"', ', "arguments": ', '{"a": 1}', "all", "null", "}"]
JSON = st.recursive(
    st.none() | st.integers() | st.lists(st.sampled_from(FRAGMENTS), max_size=3).map("".join),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.sampled_from(["name", "}"]), inner),
    max_leaves=4,
)
CALLS = st.lists(
    st.tuples(st.sampled_from(["f", "get-it.now"]), st.dictionaries(st.text("ab", max_size=1), JSON).map(json.dumps)),
    min_size=1,
    max_size=3,
)
CUTS = st.lists(st.integers(0, 250), max_size=12)


def parse(text, form=None, thinking="over", cuts=(), is_forced=False):
    return read_reply(
        ReplyPlan(thinking, form and TOOL_FORMATS[form.split()[0]], frozenset("f"), is_forced), text, cuts
    )


@pytest.mark.slow
@pytest.mark.parametrize("form", WRITERS)
@settings(derandomize=True, deadline=None, max_examples=40)
@given(calls=CALLS, cuts=CUTS)
def test_written_calls_are_read_back_however_they_are_cut(form, calls, cuts):
    text = "<think>\nWhy <tool_call>?\n</think>\n\n" + WRITERS[form](calls)
    for each in ((), cuts, range(len(text) + 1)):
        assert parse(text, form, "possible", each) == ("Why <tool_call>?", "", calls, True)


@pytest.mark.slow
@pytest.mark.parametrize("form", [None, *FORMS])
@settings(derandomize=True, deadline=None, max_examples=150)
@given(
    start=st.sampled_from(["", "<tool_call>", '[TOOL_CALLS][{"name": "f"', '{"name": "f"', "f\n<|content|>"]),
    fragments=st.lists(st.sampled_from(FRAGMENTS), max_size=20),
    thinking=st.sampled_from(["over", "over", "possible", "inside"]),
    cuts=CUTS,
)
def test_any_text_streams_to_what_it_gives_whole(form, start, fragments, thinking, cuts):
    text = start + "".join(fragments)
    whole = parse(text, form, thinking)
    assert parse(text, form, thinking, cuts) == whole == parse(text, form, thinking, range(len(text) + 1))


@pytest.mark.parametrize(
    ("form", "text", "content", "calls"),
    [
        ("hermes", 'One.\n<tool_call>{"name": "f"}</tool_call>\nTwo.\n', "One.\n\nTwo.", [("f", "{}")]),
        ("hermes", '<tool_call>{"arguments": {"a": 1}, "name": "g"}', "", [("g", '{"a": 1}')]),
        ("hermes", '<tool_call>{"name": "f", "arguments": "{\\"a\\": 1}"}</tool_call>', "", [("f", '{"a": 1}')]),
        ("hermes", '<tool_call>{"name": "f", "arguments": null}</tool_call>', "", [("f", "{}")]),
        ("llama3_json", '{"type": "function", "name": "f", "parameters": {}}\nDone.', "\nDone.", [("f", "{}")]),
        ("mistral", 'So[TOOL_CALLS][{"name": "f", "arguments": {}, "id": "x"}]', "So", [("f", "{}")]),
        ("mistral", '[TOOL_CALLS]f{"a": 1}', "", [("f", '{"a": 1}')]),
        ("functionary_v2", f" all\n<|content|> Wait.{NEXT}python\n<|content|> 1 + 1\n", "Wait.", [("python", "1 + 1")]),
        ("functionary_v2", f"f\n<|content|>{NEXT}g\n<|content|> <|stop|>", "", [("f", "{}"), ("g", "{}")]),
        ("functionary_v2", "all\n<|content|>Hello", "Hello", []),
    ],
)
def test_the_ways_in_which_models_stray_from_the_format(form, text, content, calls):
    assert parse(text, form) == ("", content, calls, bool(calls))


@pytest.mark.parametrize("form", [None, *TOOL_FORMATS])
@pytest.mark.parametrize(
    "text",
    [
        " a < b [TOOL\n",
        '{"name": "Ada"}',
        '{"name": "f", "age": 36}',
        "Write <tool_call> or [TOOL_CALLS] first.",
        'A <tool_call>{"name": "\\ud800"}</tool_call>',
        'A <tool_call>{"name": "f", "argu',
    ],
)
def test_what_is_no_call_stays_content(form, text):
    assert parse(text, form, "possible") == ("", text, [], False)


@pytest.mark.parametrize("form", WRITERS)
def test_a_call_that_breaks_off_is_not_whole(form):
    text = WRITERS[form]([("f", '{"a": "long"}')]).partition("ng")[0]
    assert parse(text, form) == ("", "", [("f", '{"a": "lo')], False)


@pytest.mark.parametrize(
    ("parser", "prompt", "text", "expected"),
    [
        ("deepseek_r1", "assistant", "Hm.</think>Yes", ("Hm.", "Yes")),
        ("deepseek_r1", "assistant", "<think>\nHm. </thi", ("Hm. </thi", "")),
        ("qwen3", "assistant\n", "Yes </think>", ("", "Yes </think>")),
        ("qwen3", "assistant\n<think>\n", "Hm.\n</think>\n\nYes", ("Hm.", "Yes")),
        ("deepseek_r1", "<think>\n\n</think>\n\n", "Yes", ("", "Yes")),
    ],
)
def test_the_prompt_says_whether_a_reply_begins_in_its_reasoning(parser, prompt, text, expected):
    for given_as in (prompt, tokens_of(prompt)):
        thinking = thinking_after_prompt(REASONING_FORMATS[parser], prompt_tail(given_as, byte_level()))
        assert parse(text, thinking=thinking)[:2] == expected


@pytest.mark.parametrize("form", WRITERS)
def test_a_forced_call_leaves_no_markup_in_the_content_wherever_it_is_cut(form):
    text = WRITERS[form]([("f", '{"a": 1}')])
    assert {parse(text[:stop], form, is_forced=True)[1] for stop in range(len(text))} == {""}


def test_events_come_in_the_order_in_which_the_model_wrote_them():
    parser = ReplyParser(ReplyPlan("inside", TOOL_FORMATS["hermes"], frozenset("f")))
    events = parser.push('Hm.</think>One <tool_call>{"name": "f", "arguments": {}}</tool_call> two', "length")
    call = ToolCallEvent(0, "{}", "f", events[2].id)
    assert events == [ReasoningEvent("Hm."), TextEvent("One"), call, TextEvent("  two"), FinishEvent("length")]


def test_reasoning_that_stays_in_the_content_gets_the_marker_that_the_prompt_held():
    form = REASONING_FORMATS["minimax_m2_append_think"]
    plan = ReplyPlan("inside", TOOL_FORMATS["minimax_m2"], frozenset("f"), reasoning=form)
    text = 'Hm.\n</think>\n\nOne.\n<minimax:tool_call>\n<invoke name="f">\n</invoke>\n</minimax:tool_call>'
    for cuts in ((), range(len(text) + 1)):
        assert read_reply(plan, text, cuts) == ("", "<think>Hm.\n</think>\n\nOne.", [("f", "{}")], True)
