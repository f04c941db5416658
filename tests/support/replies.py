"""Parses a reply as a client would see it."""

import itertools

from tonnage.text.parsers.events import ReasoningEvent, TextEvent, ToolCallEvent
from tonnage.text.reply_parser import ReplyParser


def read_reply(plan, text, cuts=(), finish_reason="stop"):
    """(reasoning, content, calls, whether the calls are whole), joined from the events of the text's pieces."""
    parser = ReplyParser(plan)
    spans = itertools.pairwise([0, *sorted(cuts), None])
    *events, finish = (
        event
        for start, stop in spans
        for event in parser.push(text[start:stop], finish_reason if stop is None else None)
    )
    calls = []
    for call in (event for event in events if isinstance(event, ToolCallEvent)):
        assert (call.id is None) == (call.name is None)
        if call.name is not None:
            calls.append((call.name, ""))
        assert call.index == len(calls) - 1
        calls[-1] = (calls[-1][0], calls[-1][1] + call.arguments)
    reasoning = "".join(event.text for event in events if isinstance(event, ReasoningEvent))
    content = "".join(event.text for event in events if isinstance(event, TextEvent))
    return reasoning, content, calls, finish.reason == "tool_calls"
