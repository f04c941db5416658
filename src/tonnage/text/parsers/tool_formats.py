"""The table of tool-call formats, under vLLM's names for their parsers."""

from dataclasses import replace

from tonnage.text.parsers.syntax import (
    CallSyntax,
    JsonCall,
    JsonObject,
    Literals,
    Messages,
    Slot,
    Tags,
    ToolFormat,
    maybe,
    usually,
)

NAME = Slot.NAME

_HERMES = ToolFormat((CallSyntax(("<tool_call>\n",), JsonCall("arguments"), ("\n</tool_call>",), "\n"),))

_LLAMA3_JSON = ToolFormat(
    (CallSyntax((), JsonCall("parameters"), separator="; ", starts_reply=True),), prefix="<|python_tag|>"
)

_MISTRAL = ToolFormat(
    (
        CallSyntax(
            ("[TOOL_CALLS]", NAME, maybe("[CALL_ID]", Slot.ID), usually("[ARGS]")), JsonObject(), needs_token="[ARGS]"
        ),
        CallSyntax((), JsonCall("arguments"), separator=", ", begin=("[TOOL_CALLS]", maybe(" "), "["), end=("]",)),
    ),
    call_ids="short",  # its templates refuse any other kind
    reasoning_parser="mistral",
)

_QWEN3_CALL = CallSyntax(
    ("<tool_call>\n", "<function=", NAME, ">\n"),
    Tags(("<parameter=",), (">",), "</parameter>", ("\n",), padding="\n", may_omit_closing=True),
    ("</function>", "\n</tool_call>"),
    "\n",
)
_QWEN3_CODER = ToolFormat((_QWEN3_CALL, replace(_QWEN3_CALL, head=_QWEN3_CALL.head[1:], is_lapse=True)))

_GEMMA4_ARGUMENTS = Literals("{", "}", ":", ",", raw_quote='<|"|>', sorts_keys=True)
_GEMMA4_CALL = CallSyntax(("<|tool_call>", usually("call"), ":", NAME), _GEMMA4_ARGUMENTS, ("<tool_call|>",))
_GEMMA4 = ToolFormat(
    (
        _GEMMA4_CALL,
        replace(_GEMMA4_CALL, arguments=replace(_GEMMA4_ARGUMENTS, opening="(", closing=")"), is_lapse=True),
    ),
    stop_markers=("<|tool_response>",),
    reasoning_parser="gemma4",
)

_LINE = maybe("\n")  # GLM-4.5 and 4.6 write each tag on a line of its own, and later models do not
_GLM = ToolFormat(
    (
        CallSyntax(
            (_LINE, "<tool_call>", NAME, _LINE),
            Tags(("<arg_key>",), ("</arg_key>", _LINE, "<arg_value>"), "</arg_value>", (_LINE,)),
            ("</tool_call>",),
        ),
    ),
    stop_markers=("<|observation|>",),
    reasoning_parser="glm45",
)

_MINIMAX_M2 = ToolFormat(
    (
        CallSyntax(
            ('<invoke name="', NAME, '">\n'),
            Tags(('<parameter name="',), ('">',), "</parameter>", ("\n",)),
            ("</invoke>\n",),
            begin=(_LINE, "<minimax:tool_call>\n"),
            end=("</minimax:tool_call>",),
        ),
    ),
    reasoning_parser="minimax_m2",
)

_KIMI_K2 = ToolFormat(
    (
        CallSyntax(
            ("<|tool_call_begin|>", usually("functions."), Slot.NUMBERED_NAME, "<|tool_call_argument_begin|>"),
            JsonObject(),
            ("<|tool_call_end|>",),
            begin=("<|tool_calls_section_begin|>",),
            end=("<|tool_calls_section_end|>",),
        ),
    ),
    call_ids="numbered",  # its templates write a call's id in place of its name
    reasoning_parser="kimi_k2",
)


def _deepseek(word: str) -> str:
    """Its markers have full-width bars, and a low block between words."""
    return "<\uff5c" + word.replace(" ", "\u2581") + "\uff5c>"


_DEEPSEEK_V31_CALL = CallSyntax(
    (_deepseek("tool call begin"), NAME, _deepseek("tool sep")),
    JsonObject(),
    (_deepseek("tool call end"),),
    begin=(_deepseek("tool calls begin"),),
    end=(_deepseek("tool calls end"),),
)
_DEEPSEEK_V3_CALL = replace(
    _DEEPSEEK_V31_CALL,
    head=(_deepseek("tool call begin"), "function", _deepseek("tool sep"), NAME, "\n```json\n"),
    tail=("\n```", _deepseek("tool call end")),
    separator="\n",
)

_PYTHON_CALL = CallSyntax((NAME,), Literals("(", ")", "=", ", "), separator=", ", begin=("[",), end=("]",))
_PYTHONIC = ToolFormat((replace(_PYTHON_CALL, starts_reply=True),), prefix="<|python_tag|>")
_LFM2 = ToolFormat(
    (replace(_PYTHON_CALL, begin=("<|tool_call_start|>", "["), end=("]", "<|tool_call_end|>")),),
    template_phrase="List of tools: ",
    has_tool_role=True,
)

_BODY_IS_JSON = (CallSyntax((), JsonObject()),)

_FUNCTIONARY_V2 = ToolFormat(
    _BODY_IS_JSON,
    Messages(
        fields={"<|from|>": "role", "<|recipient|>": "recipient"},
        body="<|content|>",
        endings=("<|stop|>",),
        next_message=("\n<|from|>", maybe(" "), "assistant\n", "<|recipient|>"),
        content_header=(maybe(" "), "all", "\n<|content|>", maybe(" ")),
        call_headers=((maybe(" "), NAME, "\n<|content|>", maybe(" ")),),
        bare_field="recipient",
        content_recipients=("all",),
        trims_body=True,
    ),
    stop_markers=("<|stop|>",),
)

_AS_JSON = (maybe(" ", maybe("<|constrain|>", maybe(" ")), "json"), "<|message|>")
_HARMONY = ToolFormat(
    _BODY_IS_JSON,
    Messages(
        fields={"<|start|>": "role", "to=": "recipient", "<|channel|>": "channel", "<|constrain|>": "content_type"},
        body="<|message|>",
        endings=("<|end|>", "<|call|>", "<|return|>"),
        next_message=("<|end|>", "<|start|>", "assistant"),
        content_header=("<|channel|>", "final", *_AS_JSON),
        call_headers=(
            (" to=functions.", NAME, "<|channel|>", "commentary", *_AS_JSON),
            ("<|channel|>", "commentary", " to=functions.", NAME, *_AS_JSON),
        ),
        content_recipients=("assistant", "user", "all"),
        channels=("analysis", "commentary", "final"),
        reasoning_channel="analysis",
        reasoning_recipients=("python", "browser", "container"),  # its built-in tools, which no client has offered
        function_prefix="functions.",
    ),
    stop_markers=("<|call|>", "<|return|>"),
    reasoning_parser="openai_gptoss",
)

_MUSE_GLIMMER = ToolFormat(
    (
        CallSyntax(
            ('<atem:invoke name="', NAME, '">\n'),
            Tags(('<atem:parameter name="',), ('">',), "</atem:parameter>", ("\n",)),
            ("</atem:invoke>\n",),
            begin=("<atem:function_calls>\n",),
            end=("</atem:function_calls>",),
        ),
    ),
    Messages(
        fields={"<|start|>": "role", "to=": "recipient"},
        body="<|message|>",
        endings=("<|eom|>", "<|eot|>"),
        next_message=("<|eom|>", "<|start|>", "assistant"),
        content_header=(" to=", "user", "<|message|>"),
        call_headers=((" to=", NAME, "<|message|>"),),
        content_recipients=("user",),
        reasoning_recipients=("self",),
    ),
    stop_markers=("<|eot|>",),
    reasoning_parser="muse_glimmer",
)

TOOL_FORMATS: dict[str, ToolFormat] = {
    "hermes": _HERMES,
    "llama3_json": _LLAMA3_JSON,
    "mistral": _MISTRAL,
    "qwen3_coder": _QWEN3_CODER,
    "qwen3_xml": _QWEN3_CODER,
    "gemma4": _GEMMA4,
    "openai": _HARMONY,
    "glm45": _GLM,
    "glm47": _GLM,
    "minimax_m2": _MINIMAX_M2,
    "kimi_k2": _KIMI_K2,
    "deepseek_v3": ToolFormat((_DEEPSEEK_V3_CALL,), reasoning_parser="deepseek_v3"),
    "deepseek_v31": ToolFormat((_DEEPSEEK_V31_CALL,), reasoning_parser="deepseek_v3"),
    "lfm2": _LFM2,
    "pythonic": _PYTHONIC,
    "muse_glimmer": _MUSE_GLIMMER,
    "functionary_v2": _FUNCTIONARY_V2,
}


def tool_format(parser: str | None) -> ToolFormat:
    """With no parser, calls are bare JSON, which any model can be made to write."""
    return TOOL_FORMATS[parser or "llama3_json"]
