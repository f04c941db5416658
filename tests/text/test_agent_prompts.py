"""An agent's history, through templates that treat later system messages in different ways."""

import pytest

from tonnage.text.chat.messages import ChatInput
from tonnage.text.chat.template import ChatTemplate

TURN = "{{ m.role }}:{{ '' + m.content }}{{ '!' if m.tool_calls }} "
OPENING = "{{ 'assistant:' if add_generation_prompt }}"
CALL = {"id": "1", "type": "function", "function": {"name": "f", "arguments": "{}"}}
HISTORY = [
    {"role": "system", "content": "S"},
    {"role": "user", "content": "Q"},
    {"role": "system", "content": "A"},
    {"role": "assistant", "tool_calls": [CALL]},
    {"role": "tool", "tool_call_id": "1", "content": "R"},
    {"role": "system", "content": "B"},
]
AS_USERS = "system:S user:Q\n\nA assistant:! tool:R user:B assistant:"


def loop(over="messages", check=""):
    return f"{{% for m in {over} %}}{check}{TURN}{{% endfor %}}"


def refusing(condition):
    return loop(check=f"{{{{ raise_exception('no') if {condition} }}}}") + OPENING


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        (loop() + OPENING, "system:S user:Q system:A assistant:! tool:R system:B assistant:"),
        (refusing("m.role == 'system' and not loop.first"), AS_USERS),
        (loop("messages if m.role == 'system'") + loop("messages if m.role != 'system'") + OPENING, AS_USERS),
        (loop() + "{{ 'assistant:' if messages[-1].role != 'system' }}", AS_USERS),
        (
            refusing("not loop.first and (m.role == 'system' or m.role == 'user' and loop.previtem.role == 'tool')"),
            "system:S user:Q\n\nA assistant:! tool:R\n\nB assistant:",
        ),
    ],
    ids=["keeps", "refuses", "moves", "cannot answer", "wants the model after a result"],
)
def test_later_instructions_stay_in_their_place(source, expected):
    assert ChatTemplate({"default": source}, {}).render(ChatInput(HISTORY, is_agent=True)) == expected
