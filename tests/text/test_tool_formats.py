"""The formats whose calls are not plain JSON in tags: what each reads, wherever the reply is cut or goes wrong."""

import dataclasses
import json
import random
import sys
import tracemalloc

import pytest

from tests.support.replies import read_reply
from tonnage.text.parsers.markers import flagged
from tonnage.text.parsers.reasoning import REASONING_FORMATS, THINK
from tonnage.text.parsers.syntax import words
from tonnage.text.parsers.tool_formats import TOOL_FORMATS
from tonnage.text.parsers.value_types import parameter_types
from tonnage.text.parsers.writer import write_calls
from tonnage.text.reply_parser import ReplyParser
from tonnage.text.reply_plan import ReplyPlan

SCHEMA = {
    "properties": {
        "s": {"type": "string"},
        "n": {"$ref": "#/$defs/count"},
        "b": {"type": "boolean"},
        "o": {"type": "object"},
        "maybe": {"anyOf": [{"type": "string"}, {"type": "null"}]},
        "any": {"description": "anything"},
    },
    "$defs": {"count": {"type": "integer"}},
}
Q = '<|"|>'
NEXT = "<|end|><|start|>assistant"
BAR, LOW = "\uff5c", "\u2581"
FORMATS = sorted({id(form): name for name, form in TOOL_FORMATS.items()}.values())


def deepseek(text):
    return text.replace("|", BAR).replace("_", LOW)


def plan_of(name, thinking="possible", **settings):
    form = TOOL_FORMATS[name]
    reasoning = REASONING_FORMATS[form.reasoning_parser] if form.reasoning_parser else THINK
    plan = ReplyPlan(thinking, form, frozenset("fg"), reasoning=reasoning, types={"f": parameter_types(SCHEMA)})
    return dataclasses.replace(plan, **settings)


def read(name, text, finish_reason="stop", **settings):
    """The reply, which must be the same a character at a time."""
    plan = plan_of(name, **settings)
    whole = read_reply(plan, text, (), finish_reason)
    assert read_reply(plan, text, range(len(text) + 1), finish_reason) == whole
    return whole


def loaded(calls):
    return [(name, json.loads(arguments)) for name, arguments in calls]


def qwen(*parameters, name="f"):
    tags = "".join(f"<parameter={key}>\n{text}\n</parameter>\n" for key, text in parameters)
    return f"<tool_call>\n<function={name}>\n{tags}</function>\n</tool_call>"


def glm(line):
    pairs = (("s", "7"), ("n", "7"))
    tags = "".join(f"<arg_key>{key}</arg_key>{line}<arg_value>{text}</arg_value>{line}" for key, text in pairs)
    return f"{line}<think>Hm.</think>So.{line}<tool_call>f{line}{tags}</tool_call>{line}<tool_call>g{line}</tool_call>"


SEVEN = '{"s": "7", "n": 7}'
# Each reasons "Hm.", says "So.", and calls f(s="7", n=7) and g().
SAMPLES = [
    ("qwen3_coder", f"<think>\nHm.\n</think>\n\nSo.\n\n{qwen(('s', 7), ('n', 7))}\n{qwen(name='g')}"),
    (
        "gemma4",
        f"<|channel>thought\nHm.\n<channel|>So.<|tool_call>call:f{{s:{Q}7{Q},n:7}}<tool_call|>"
        "<|tool_call>call:g{}<tool_call|>",
    ),
    (
        "openai",
        f"<|channel|>analysis<|message|>Hm.{NEXT}<|channel|>commentary<|message|>So.{NEXT}"
        f"<|channel|>commentary to=functions.f <|constrain|>json<|message|>{SEVEN}<|call|><|start|>assistant"
        " to=functions.g<|channel|>commentary json<|message|>{}",
    ),
    ("glm45", glm("\n")),
    ("glm47", glm("")),
    (
        "minimax_m2",
        '<think>Hm.</think>So.\n<minimax:tool_call>\n<invoke name="f">\n<parameter name="s">7</parameter>\n'
        '<parameter name="n">7</parameter>\n</invoke>\n<invoke name="g">\n</invoke>\n</minimax:tool_call>',
    ),
    (
        "kimi_k2",
        "<think>Hm.</think>So.<|tool_calls_section_begin|><|tool_call_begin|>functions.f:4<|tool_call_argument_begin|>"
        f"{SEVEN}<|tool_call_end|><|tool_call_begin|>g:5<|tool_call_argument_begin|>{{}}<|tool_call_end|>"
        "<|tool_calls_section_end|>",
    ),
    (
        "deepseek_v3",
        deepseek(
            f"<think>Hm.</think>So.<|tool_calls_begin|><|tool_call_begin|>function<|tool_sep|>f\n```json\n{SEVEN}\n```"
            "<|tool_call_end|>\n<|tool_call_begin|>function<|tool_sep|>g\n```json\n{}\n```<|tool_call_end|>"
            "<|tool_calls_end|>"
        ),
    ),
    (
        "deepseek_v31",
        deepseek(
            f"<think>Hm.</think>So.<|tool_calls_begin|><|tool_call_begin|>f<|tool_sep|>{SEVEN}<|tool_call_end|>"
            "<|tool_call_begin|>g<|tool_sep|>{}<|tool_call_end|><|tool_calls_end|>"
        ),
    ),
    ("lfm2", "<think>Hm.</think>So.<|tool_call_start|>[f(s='7', n=7), g()]<|tool_call_end|>"),
    ("pythonic", '<think>Hm.</think>[f(s="7", n=7), g()]So.'),
    (
        "muse_glimmer",
        " to=self<|message|>Hm.<|eom|><|start|>assistant to=user<|message|>So.<|eom|><|start|>assistant to=f<|message|>"
        '<atem:function_calls>\n<atem:invoke name="f">\n<atem:parameter name="s">7</atem:parameter>\n'
        '<atem:parameter name="n">7</atem:parameter>\n</atem:invoke>\n</atem:function_calls><|eom|><|start|>assistant'
        ' to=g<|message|><atem:function_calls>\n<atem:invoke name="g">\n</atem:invoke>\n</atem:function_calls>',
    ),
]
EACH_SAMPLE = pytest.mark.parametrize(("name", "text"), SAMPLES, ids=[name for name, _ in SAMPLES])


@EACH_SAMPLE
def test_a_reply_is_the_same_wherever_it_is_split(name, text):
    expected = ("Hm.", "So.", [("f", SEVEN), ("g", "{}")], True)
    assert read(name, text) == expected
    assert all(read_reply(plan_of(name), text, [cut]) == expected for cut in range(len(text)))


@EACH_SAMPLE
def test_a_reply_that_is_cut_off_keeps_the_text_so_far(name, text):
    text = text.replace("7", "7§", 1)
    for stop in range(len(text)):
        reasoning, content, calls, is_whole = read_reply(plan_of(name), text[:stop], (), "length")
        assert not is_whole
        assert ("Hm." in reasoning, "So." in content) == ("Hm." in text[:stop], "So." in text[:stop])
        assert any("§" in arguments for _, arguments in calls) == ("§" in text[:stop])


@pytest.mark.parametrize("name", FORMATS)
@pytest.mark.parametrize(
    "arguments",
    [
        {"s": "", "o": {}, "maybe": None, "b": False},
        {"s": 'é😀\n  "two" \\ it\'s\n\n', "n": -12, "maybe": "12", "any": [1, {"a": None}]},
        {"s": "a </parameter> b </arg_value> <tool_call> c </think> <tool_call|> }", "b": True},
        {"o": {"k": [1.5e-07, [], {"z": "x, y}]"}], "two words": True}, "s": "null", "unlisted": "[1]"},
    ],
)
def test_awkward_arguments_are_read_as_they_were_written(name, arguments):
    _, content, calls, is_whole = read(name, write_calls(TOOL_FORMATS[name], [("f", json.dumps(arguments))] * 2))
    assert (content, loaded(calls), is_whole) == ("", [("f", arguments)] * 2, True)


@pytest.mark.parametrize(
    ("key", "text", "value"),
    [
        ("s", "true", "true"),
        ("n", " 12 ", 12),
        ("n", "1.5", 1.5),
        ("n", "twelve", "twelve"),
        ("n", "NaN", "NaN"),
        ("b", "True", True),
        ("b", "0", False),
        ("maybe", "None", None),
        ("maybe", "none", "none"),
        ("maybe", "null" + " " * 70, "null" + " " * 70),
        ("o", "{'a': [True, None, 'it\\'s']}", {"a": [True, None, "it's"]}),
        ("o", '{"a": NaN', '{"a": NaN'),
        ("o", '{"a": "</parameter></function>"}', {"a": "</parameter></function>"}),
        ("any", "[1] or so", "[1] or so"),
        ("unlisted", "1", "1"),
    ],
)
def test_the_schema_types_a_value_and_what_does_not_fit_stays_text(key, text, value):
    assert loaded(read("qwen3_xml", qwen((key, text)))[2]) == [("f", {key: value})]


@pytest.mark.parametrize("key", ["s", "maybe"])
def test_a_long_string_streams_before_it_ends(key):
    events = ReplyParser(plan_of("qwen3_coder")).push(f"<tool_call>\n<function=f>\n<parameter={key}>\n" + "ab\n" * 40)
    assert events[0].arguments == f'{{"{key}": "' + "ab\\n" * 39 + "ab"


@pytest.mark.parametrize(
    ("name", "text", "content", "calls"),
    [
        ("qwen3_coder", "<function=f>\n<parameter=n>1</parameter></function>", "", [("f", {"n": 1})]),
        ("qwen3_coder", "Write <function=h></function>", "Write <function=h></function>", []),
        ("qwen3_coder", qwen(("s", "a"), ("n", 1)).replace("\n</parameter>", ""), "", [("f", {"s": "a", "n": 1})]),
        ("qwen3_coder", qwen(("s", "a\n<parameter=s>\nb")), "", [("f", {"s": "a\n<parameter=s>\nb"})]),
        ("qwen3_coder", qwen(("n", 1)).partition("</function>")[0], "", [("f", {"n": 1})]),
        ("qwen3_coder", qwen().replace("</tool_call>", qwen(name="g")), "", [("f", {}), ("g", {})]),
        ("qwen3_coder", "<tool_call><function=f" + qwen(name="g"), "<tool_call><function=f", [("g", {})]),
        ("qwen3_coder", qwen().replace("</tool_call>", "Oh.</tool_call>"), "\nOh.", [("f", {})]),
        ("hermes", '<tool_call>{"name": "f", "arguments": {}}}\nOh.</tool_call>', "}\nOh.", [("f", {})]),
        ("gemma4", f"<|tool_call>:f{{ s : 12, n:{Q}3{Q},}}<tool_call|>", "", [("f", {"s": "12", "n": 3})]),
        ("gemma4", '<|tool_call>call:f(s:"a\\n", b:yes)<tool_call|>', "", [("f", {"s": "a\n", "b": "yes"})]),
        ("gemma4", f"<|tool_call>call:f{{o:{{{Q}a:b{Q}:[1<tool_call|>", "", [("f", {"o": {"a:b": [1]}})]),
        ("gemma4", "<|tool_call>call:f<tool_call|>", "<|tool_call>call:f<tool_call|>", []),
        ("pythonic", "[f(s='''a'b\\x41\\d''', any=(1, None))]", "", [("f", {"s": "a'bA\\d", "any": [1, None]})]),
        ("pythonic", "[sin(x=1)] or [f()]", "[sin(x=1)] or [f()]", []),
        ("openai", "<|channel|>analysis to=g code<|message|>", "", [("g", {})]),
        ("openai", "<|channel|>final Hello there", "Hello there", []),
        ("openai", "<|channel|>Hello there<|end|>", "Hello there", []),
        ("openai", "Hello<|end|> there", "Hello\n there", []),
        ("openai", "<|channel|>commentary to=assistant<|message|>A<|channel|>final<|message|> B", "A\n B", []),
    ],
)
def test_the_mistakes_that_models_make_lose_no_text(name, text, content, calls):
    _, said, made, is_whole = read(name, text)
    assert (said, loaded(made), is_whole) == (content, calls, bool(calls))


def test_a_call_with_a_mistake_in_its_arguments_is_not_whole():
    assert read("pythonic", "[f(n=1, 2)]") == ("", "2)]", [("f", '{"n": 1')], False)


@pytest.mark.parametrize("finish_reason", ["stop", "length"])
def test_harmonys_markers_never_reach_the_content(finish_reason):
    text = SAMPLES[2][1]
    plan = plan_of("openai", token_markers=frozenset(TOOL_FORMATS["openai"].markers))
    for marker in plan.token_markers:
        text = text.replace(marker, flagged(marker))
    inside_markers = {at + 1 + offset for at, char in enumerate(text) if not char.isascii() for offset in range(12)}
    stops = [at for at in range(len(text)) if at not in inside_markers or text[at - 1] == ">"]
    assert not any("|" in read_reply(plan, text[:stop], (), finish_reason)[1] for stop in stops)
    if finish_reason == "length":
        assert {read_reply(plan, text[:stop], (), "length")[1] for stop in stops} <= {"", "S", "So", "So."}


def test_a_message_to_a_built_in_tool_is_reasoning_and_one_to_no_tool_on_offer_is_content():
    text = f"<|channel|>analysis<|message|>Hm.{NEXT}<|channel|>commentary to=browser.open<|message|>[1]{NEXT}"
    text += " to=functions.f<|channel|>commentary<|message|>{}"
    assert read("openai", text, names=frozenset()) == ("Hm.\n[1]", "{}", [], False)


def test_a_call_ends_the_reasoning_if_it_is_to_a_tool_on_offer_and_no_grammar_waits():
    text = f"Maybe <tool_call> or {qwen(name='h')}\n{qwen()}\n</think>So."
    reasoning = f"Maybe <tool_call> or {qwen(name='h')}"
    assert read("qwen3_coder", text, thinking="inside") == (reasoning, "\nSo.", [("f", "{}")], True)
    for settings in ({"has_grammar": True}, {"reasoning": REASONING_FORMATS["deepseek_r1"]}):
        assert read("qwen3_coder", text, thinking="inside", **settings)[1:] == ("So.", [], False)


@pytest.mark.parametrize(
    ("thinking", "text", "expected"),
    [
        ("possible", "thought\nHm.<channel|>So.", ("Hm.", "So.")),
        ("possible", "thoughts vary", ("", "thoughts vary")),
        ("inside", "<|channel>thought\nHm.<channel|><channel|>So.", ("Hm.", "So.")),
        ("over", "A <|channel>thought\nHm.<channel|>B<channel|><|channel>thought\nAh.", ("Hm.\nAh.", "A B")),
    ],
)
def test_gemma_may_reason_anywhere(thinking, text, expected):
    assert read("gemma4", text, thinking=thinking)[:2] == expected


def test_kimis_calls_keep_the_ids_that_its_template_needs():
    events = ReplyParser(plan_of("kimi_k2")).push(SAMPLES[6][1], "stop")
    assert [event.id for event in events[2:4]] == ["functions.f:4", "functions.g:5"]


def fragments_of(name):
    form, plan = TOOL_FORMATS[name], plan_of(name)
    markups = [each for syntax in form.syntaxes for each in syntax.markups]
    found = {word for markup in markups for word in words(markup)} | {*form.markers, *plan.reasoning.markers}
    return [*sorted(found), *"{}[]()'\"\\,:= \n1fs", "to=", "final", "null"]


@pytest.mark.slow
@pytest.mark.parametrize("name", FORMATS)
def test_a_damaged_reply_streams_to_what_it_gives_whole_and_its_whole_calls_are_json(name):
    draws, fragments, form = random.Random(name), fragments_of(name), TOOL_FORMATS[name]
    written = write_calls(form, [("f", '{"s": "a", "n": 1, "o": {"k": [true, "b"]}}'), ("g", "{}")])
    makes_json = '"s": "a"' not in written
    for _ in range(150):
        text = written
        for _ in range(draws.randint(1, 4)):
            at = draws.randrange(len(text))
            text = text[:at] + draws.choice(fragments) + text[at + draws.choice([0, 0, 1, 9]) :]
        _, _, calls, is_whole = read(name, text, draws.choice(["stop", "length"]))
        if is_whole and makes_json:
            assert all(isinstance(arguments, dict) for _, arguments in loaded(calls))


def calls_made(action):
    count = 0

    def profile(frame, event, argument):
        nonlocal count
        count += 1

    sys.setprofile(profile)
    try:
        action()
    finally:
        sys.setprofile(None)
    return count


@pytest.mark.parametrize(
    ("name", "start", "unit"),
    [
        ("hermes", "", '<tool_call>{"arguments": {"a": "'),
        ("mistral", "", '[TOOL_CALLS][{"name": "f"}, {"arguments": {'),
        ("qwen3_coder", "<tool_call><function=f><parameter=o>", "\n</parameter> \n<parameter=x"),
        ("gemma4", "<|tool_call>call:f{o:", "[{a:"),
        ("openai", "", "word <|start|>"),
    ],
)
def test_the_work_is_linear_in_the_reply(name, start, unit):
    short, long = (calls_made(lambda n=n: read_reply(plan_of(name), start + unit * n)) for n in (100, 200))
    assert long < 2.4 * short


@pytest.mark.parametrize(
    ("name", "start", "token"),
    [
        ("hermes", '<tool_call>{"arguments": {"a": "', "ab"),
        ("qwen3_coder", "<tool_call><function=f><parameter=o>[", "1,"),
        ("qwen3_coder", "<think>Hm.", " \n"),
        ("gemma4", "<|tool_call>call:f{o:", "[["),
    ],
)
def test_a_parser_holds_no_more_than_its_lease_and_the_text(name, start, token):
    plan = plan_of(name)
    read_reply(plan, start + token)  # fills the caches
    tracemalloc.start()
    parser = ReplyParser(plan)
    parser.push(start)
    for _ in range(2000):
        parser.push("".join(token))
    held_bytes, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert held_bytes < plan.parser_bytes(1) + 1.2 * 2000 * len(token)


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("qwen3_coder", qwen(("n", 7)).replace("<parameter=", "<parameter=s\n<parameter=")),
        ("glm47", "<tool_call>f<arg_key>s</arg_key>?<arg_key>n</arg_key><arg_value>7</arg_value></tool_call>"),
    ],
)
def test_text_inside_a_call_follows_its_arguments(name, text):
    """Responses and Messages cannot go back to a call once another block has begun."""
    call, said, _ = ReplyParser(plan_of(name)).push(text, "stop")
    assert call.arguments == '{"n": 7}' and "s" in said.text and said.text == read(name, text)[1]
