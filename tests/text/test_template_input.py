"""Whatever form a client gives its messages and tools, they reach the prompt, in the form that the template reads."""

import pytest

from tonnage.core.errors import InputError
from tonnage.text.chat.messages import REASONING_KEYS, ChatInput
from tonnage.text.chat.template import ChatTemplate

TURNS = "{% for m in messages %}[{{ m.role }}]{{ m.content }}{% endfor %}"
KNOWN_ROLES = (
    "{% for m in messages if m.role in ('system', 'user', 'assistant') %}[{{ m.role }}]{{ m.content }}{% endfor %}"
)
FIRST_SYSTEM = (
    "{% if messages[0].role == 'system' %}[system]{{ messages[0].content }}{% endif %}"
    "{% for m in messages if m.role != 'system' %}[{{ m.role }}]{{ m.content }}{% endfor %}"
)
NO_SYSTEM = "{% for m in messages %}{{ raise_exception('no') if m.role == 'system' else m.content }}{% endfor %}"
CALLS = (
    "{% for m in messages %}{{ m.content }}"
    "{% for c in m.tool_calls or [] %}{{ c.function.name }}ARGS{% endfor %}{% endfor %}"
)
TOOL = {"type": "function", "function": {"name": "tide", "parameters": {"type": "object"}}}


def said(role, content, **more):
    return {"role": role, "content": content, **more}


def parts(*texts):
    return [{"type": "text", "text": text} for text in texts]


def called(arguments):
    return said("assistant", None, tool_calls=[{"id": "a", "function": {"name": "tide", "arguments": arguments}}])


def render(source, *messages, **options):
    return ChatTemplate({"default": source}, {}).render(ChatInput(messages, **options))


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        (KNOWN_ROLES, "[system]One.\n\nTwo.[user]Hi"),
        (FIRST_SYSTEM, "[system]One.\n\nTwo.[user]Hi"),
        (KNOWN_ROLES.replace("'user'", "'user', 'developer'"), "[system]One.[user]Hi[developer]Two."),
    ],
)
def test_a_developer_is_the_system_unless_the_template_names_it(source, expected):
    assert render(source, said("system", "One."), said("user", "Hi"), said("developer", parts("Two."))) == expected


def test_a_later_system_message_moves_only_if_the_template_would_drop_it():
    messages = (said("system", "One."), said("user", "Hi"), said("system", "Two."))
    assert render(FIRST_SYSTEM, *messages) == "[system]One.\n\nTwo.[user]Hi"
    assert render(TURNS, *messages) == "[system]One.[user]Hi[system]Two."


@pytest.mark.parametrize("arguments", ['{"port": "Bre', "", None, "[1]", "null", "[" * 5000])
def test_arguments_that_are_no_object_become_an_empty_one(arguments):
    assert render(CALLS.replace("ARGS", "{{ c.function.arguments | tojson }}"), called(arguments)) == "tide{}"


@pytest.mark.parametrize(
    "use", ["{{ '' + c.function.arguments }}", "{{ c.function.arguments }}", "{{ c.function.arguments | tojson }}"]
)
@pytest.mark.parametrize("arguments", ['{"port": "Brest"}', {"port": "Brest"}])
def test_arguments_come_as_text_or_as_an_object_whichever_gives_json(use, arguments):
    assert render(CALLS.replace("ARGS", use), called(arguments)) == 'tide{"port": "Brest"}'


@pytest.mark.parametrize("sent", REASONING_KEYS)
@pytest.mark.parametrize("read", REASONING_KEYS)
def test_past_reasoning_stands_under_each_of_its_names(sent, read):
    assert render(f"{{{{ messages[0].{read} }}}}", said("assistant", "4", **{sent: "Add."})) == "Add."


def test_each_part_that_holds_text_is_taken():
    content = [
        {"type": "thinking", "thinking": "a"},
        {"type": "refusal", "refusal": "b"},
        {"type": "input_text", "text": "c"},
        {"type": "output_text", "text": "d"},
        {"type": "tool_reference", "name": "e"},
        {"type": "text", "text": None},
        "f",
    ]
    assert render(TURNS, said("assistant", content)) == "[assistant]a\nb\nc\nd\ne\nf"
    with pytest.raises(InputError, match="'input_audio'"):
        render(TURNS, said("user", [{"type": "input_audio", "input_audio": {}}]))


@pytest.mark.parametrize("role", ["system", "assistant", "tool"])
def test_parts_are_joined_for_a_role_whose_content_the_template_prints(role):
    source = (
        "{% for m in messages %}{% if m.role != 'user' or m.content is string %}{{ m.content }}"
        "{% else %}{% for part in m.content %}<{{ part.text }}>{% endfor %}{% endif %}|{% endfor %}"
    )
    assert render(source, said(role, parts("a", "b")), said("user", parts("c", "d"))) == "a\nb|<c><d>|"


def test_a_template_that_reads_only_the_first_part_gets_all_the_text_there():
    assert render("{{ messages[0].content[0].text }}", said("user", parts("a", "b"))) == "a\nb"


def test_an_empty_list_is_no_tools():
    assert (
        render("{{ tools is none }} {{ documents is none }}", said("user", ""), tools=[], documents=[]) == "True True"
    )


def test_a_tool_with_only_a_name_is_completed_for_a_template_that_needs_more():
    bare = [{"type": "function", "function": {"name": "now"}}]
    needy = (
        "{% for t in tools or [] %}{{ t.function.description + t.function.name }}"
        "{{ t.function.parameters.properties | length }}{% endfor %}."
    )
    assert render(needy, said("user", ""), tools=bare) == "now0."
    assert render("{{ tools[0].function | tojson }}", said("user", ""), tools=bare) == '{"name": "now"}'


def test_tools_and_calls_are_written_in_for_a_template_that_reads_neither():
    history = (said("user", "Tide?"), called('{"port": 1}'), said("tool", "3 m"), said("tool", "4 m"))
    system, _, rest = render(KNOWN_ROLES, *history, tools=[TOOL], tool_parser="hermes").partition("[user]")
    assert system.startswith("[system]") and '"name": "tide"' in system and "<tool_call>" in system
    assert rest == (
        'Tide?[assistant]<tool_call>\n{"name": "tide", "arguments": {"port": 1}}\n</tool_call>'
        "[user]<tool_response>\n3 m\n</tool_response>\n<tool_response>\n4 m\n</tool_response>"
    )


def test_tools_go_after_a_system_message_or_else_before_the_first_message():
    assert render(TURNS, said("system", "Be brief."), tools=[TOOL]).startswith("[system]Be brief.\n\nYou may call")
    prompt = render(NO_SYSTEM, said("user", "Tide?"), tools=[TOOL])
    assert '"name": "tide"' in prompt and prompt.endswith("\n\nTide?")
    skips_system = "{% for m in messages if m.role != 'system' %}{{ m.content }}{% endfor %}"
    assert render(skips_system, said("system", "Be brief."), said("user", "Tide?"), tools=[TOOL]) == prompt


def test_documents_that_the_template_would_drop_are_refused():
    with pytest.raises(InputError, match="does not read documents") as caught:
        render(TURNS, said("user", "Hi"), documents=[{"text": "a"}])
    assert caught.value.param == "documents"


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        (  # it names the developer, but reads only the first of two
            "{{ messages[0].content if messages[0].role in ('system', 'developer') }}|{{ messages[-1].content }}",
            "One.\n\nTwo.|Hi",
        ),
        ("{% for m in messages if m.role == 'user' %}[{{ m.content }}]{% endfor %}", "[One.\n\nTwo.\n\nHi]"),
    ],
)
def test_no_instruction_is_dropped(source, expected):
    assert render(source, said("system", "One."), said("developer", "Two."), said("user", "Hi")) == expected


def test_calls_reach_a_template_that_writes_them_only_beside_null_content():
    source = (
        "{% for m in messages %}{% if m.content is none %}{{ '<' + m.tool_calls[0].function.arguments + '>' }}"
        "{% else %}{{ m.content }}{% endif %}{% endfor %}"
    )
    assert render(source, called('{"a": 1}'), called("{}") | {"content": "Wait."}) == '<{"a": 1}>Wait.<{}>'


def test_the_settings_of_reasoning_reach_a_template_that_has_other_names_for_them():
    switch, strength = "{{ 'off' if thinking is defined and not thinking else 'on' }}", "{{ reasoning_strength }}"
    for source, variables, expected in [
        (switch, {}, "on"),
        (switch, {"enable_thinking": False}, "off"),
        (switch, {"enable_thinking": False, "thinking": True}, "on"),
        (strength, {"reasoning_effort": "medium"}, "medium"),
        (strength, {"reasoning_effort": "none"}, "low"),
        (strength, {"reasoning_effort": "max", "reasoning_strength": "high"}, "high"),
    ]:
        assert render(source, said("user", "q"), variables=variables) == expected


def test_reasoning_keeps_its_markers_for_a_template_that_reads_only_thinking_parts():
    part = "{{ '[THINK]' + p.thinking + '[/THINK]' if p.type == 'thinking' else p.text }}"
    source = "{% for m in messages %}{% for p in m.content %}" + part + "{% endfor %};{% endfor %}"
    thought = {"type": "thinking", "thinking": "Hm."}
    messages = [said("system", [*parts("So:"), thought]), said("user", [thought])]
    messages += [said("assistant", "Yes", reasoning="Ah."), said("assistant", "No")]
    assert render(source, *messages) == "So:[THINK]Hm.[/THINK];Hm.;[THINK]Ah.[/THINK]Yes;No;"


def test_kimi_gets_ids_that_name_the_function():
    source = "{% for m in messages %}{{ m.tool_call_id }}{% for c in m.tool_calls or [] %}{{ c.id }} {% endfor %};"
    calls = [{"id": id_, "function": {"name": "f", "arguments": "{}"}} for id_ in ("functions.f:7", "call_a")]
    messages = [said("assistant", "", tool_calls=calls), said("tool", "r", tool_call_id="call_a")]
    text = render(source + "{% endfor %}", *messages, tool_parser="kimi_k2")
    assert text == "functions.f:7 functions.f:1 ;functions.f:1;"


@pytest.mark.parametrize("given", ["call_0", "", None])
def test_kimi_s_results_follow_the_order_of_calls_that_share_an_id(given):
    source = "{% for m in messages %}{{ m.tool_call_id }}{{ (m.tool_calls or []) | map(attribute='id') | join(' ') }};"
    calls = [{"id": given, "function": {"name": name, "arguments": "{}"}} for name in "fg"]
    turn = [said("assistant", "", tool_calls=calls), *[said("tool", "r", tool_call_id=given)] * 2, said("user", "q")]
    text = render(source + "{% endfor %}", *turn, *turn, tool_parser="kimi_k2")
    assert text.replace("functions.", "") == "f:0 g:1;f:0;g:1;;f:2 g:3;f:2;g:3;;"
