"""Readers of the two agent protocols' streams. Each checks the order of the events, and joins them into a reply."""

from collections.abc import Iterator, Mapping
from http.client import HTTPResponse
from typing import Any

from pydantic_core import from_json

from tests.support.http_client import Client, strict_json


def read_named_events(response: HTTPResponse) -> Iterator[dict[str, Any]]:
    assert response.status == 200, response.read()
    for line in response:
        event = strict_json(response.readline().removeprefix(b"data: "))
        assert (line, response.readline()) == (f"event: {event['type']}\n".encode(), b"\n")
        yield event


def named_events(client: Client, path: str, body: Mapping[str, object]) -> list[dict[str, Any]]:
    connection = client.send(path, {**body, "stream": True})
    try:
        return list(read_named_events(connection.getresponse()))
    finally:
        connection.close()


def without_ids(value: Any) -> Any:
    """Nor times. What is left is the same each time that a model says the same."""
    if isinstance(value, dict):
        varying = ("id", "call_id", "created_at", "completed_at")
        return {key: without_ids(each) for key, each in value.items() if key not in varying}
    return [*map(without_ids, value)] if isinstance(value, list) else value


def joined_message(events: list[dict[str, Any]]) -> dict[str, Any]:
    start, *middle, ending, stop = (event for event in events if event["type"] != "ping")
    assert (start["type"], ending["type"], stop["type"]) == ("message_start", "message_delta", "message_stop")
    blocks, block, arguments = [], None, ""
    for event in middle:
        assert event["index"] == len(blocks) and (block is None) == (event["type"] == "content_block_start")
        if block is None:
            block, arguments = event["content_block"], ""
        elif event["type"] == "content_block_stop":
            blocks.append(block | ({"input": from_json(arguments, allow_partial=True)} if arguments else {}))
            block = None
        elif event["delta"]["type"] == "input_json_delta":
            arguments += event["delta"]["partial_json"]
        else:
            key = event["delta"]["type"].removesuffix("_delta")
            block[key] += event["delta"][key]
    assert block is None
    return start["message"] | ending["delta"] | {"content": blocks, "usage": ending["usage"]}


def joined_response(events: list[dict[str, Any]]) -> dict[str, Any]:
    assert [event["sequence_number"] for event in events] == list(range(len(events)))
    created, *middle, last = (event for event in events if event["type"] != "response.in_progress")
    assert (created["type"], last["type"]) == ("response.created", f"response.{last['response']['status']}")
    items, item, text = [], None, ""
    for event in middle:
        kind = event["type"].removeprefix("response.")
        assert event["output_index"] == len(items) and (item is None) == (kind == "output_item.added")
        if item is None:
            item, text = event["item"], ""
            continue
        key = {"function_call": "arguments", "custom_tool_call": "input"}.get(item["type"], "text")
        holder = item["content"][-1] if item.get("content") else item
        if kind == "output_item.done":
            assert event["item"] == item | {"status": event["item"]["status"]}
            items.append(event["item"])
            item = None
            continue
        assert event["item_id"] == item["id"]
        if kind == "content_part.added":
            item["content"].append(event["part"])
        elif kind == "content_part.done":
            assert event["part"] == holder
        elif kind.endswith(".delta"):
            text = holder[key] = holder[key] + event["delta"]
        else:
            assert event[key] == text
    assert item is None and last["response"]["output"] == items and last["response"]["id"] == created["response"]["id"]
    return last["response"]
