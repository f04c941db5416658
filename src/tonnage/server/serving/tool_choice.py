"""A chat request's `tools` and `tool_choice`: which tools the prompt shows, and which the reply may call."""

from typing import Any

from tonnage.core.errors import InputError
from tonnage.server.protocol.requests import ChatRequest
from tonnage.text.reply_plan import ToolChoice

Tool = dict[str, Any]

MAX_NAME_CHARS = 256


def nested(tool: Tool) -> Tool:
    """Some clients write a function's fields at the top of its tool, as the Responses API does."""
    if "function" in tool or "name" not in tool or tool.get("type", "function") != "function":
        return tool
    return {"type": "function", "function": {key: value for key, value in tool.items() if key != "type"}}


def choose_tools(body: ChatRequest, allows_auto: bool) -> tuple[list[Tool], ToolChoice]:
    tools, choice = [*map(nested, body.tools or ())], "auto" if body.tool_choice is None else body.tool_choice
    if choice == "none" or (choice == "auto" and not tools):
        return tools, ToolChoice()
    if not tools:
        raise InputError("tool_choice needs tools: list the functions that may be called", "tool_choice")
    functions = [_function(tool, f"tools[{index}]", "tools") for index, tool in enumerate(tools)]
    schemas = {function["name"]: function.get("parameters") for function in functions}
    if isinstance(choice, str):
        mode, names, several = choice, list(schemas), body.parallel_tool_calls
    elif choice.get("type") == "allowed_tools":
        mode, names = _allowed_tools(choice.get("allowed_tools", choice))
        several = body.parallel_tool_calls
    else:
        mode, names, several = "required", [_function(nested(choice), "tool_choice", "tool_choice")["name"]], False
    for name in names:
        if name not in schemas:
            raise InputError(f"tool_choice names {name!r}, which is not among the tools", "tool_choice")
    allowed = {name: schemas[name] for name in names}
    if mode == "required":
        return tools, ToolChoice(allowed, True, several)
    if not allows_auto:
        raise InputError(
            'tool_choice "auto" needs a server started with --enable-auto-tool-choice and --tool-call-parser; '
            '"required", "none" and a named function work without them',
            "tool_choice",
        )
    # No grammar holds the model to the allowed tools, so it is shown no others.
    return [tool for tool in tools if tool["function"]["name"] in allowed], ToolChoice(allowed, False, several)


def _allowed_tools(given: object) -> tuple[Any, list[str]]:
    """The mode, and the functions' names."""
    mode, tools = (given.get("mode", "auto"), given.get("tools")) if isinstance(given, dict) else (None, None)
    are_tools = isinstance(tools, list) and tools and all(isinstance(tool, dict) for tool in tools)
    if mode not in ("auto", "required") or not are_tools:
        shape = '{"mode": "auto" or "required", "tools": [one or more]}'
        raise InputError(f"tool_choice.allowed_tools must look like {shape}", "tool_choice")
    return mode, [_function(nested(tool), "an allowed tool", "tool_choice")["name"] for tool in tools or ()]


def _function(tool: Tool, place: str, param: str) -> dict[str, Any]:
    function = tool.get("function")
    if tool.get("type", "function") != "function" or not isinstance(function, dict):
        raise InputError(f'{place} must look like {{"type": "function", "function": {{"name": ...}}}}', param)
    name = function.get("name")
    if not isinstance(name, str) or not 0 < len(name) <= MAX_NAME_CHARS:
        raise InputError(f"{place}.function.name must be a string of 1 to {MAX_NAME_CHARS} characters", param)
    if not isinstance(function.get("parameters"), dict | None):
        raise InputError(f"{place}.function.parameters must be a JSON schema, in braces", param)
    return function
