"""The table of reasoning formats, under vLLM's names for their parsers, and where a prompt leaves the reasoning."""

from collections.abc import Sequence

from tonnage.text.parsers.syntax import ReasoningFormat, Thinking, maybe, words
from tonnage.text.tokenizer.base import Tokenizer

THINK = ReasoningFormat()

_GLM = ReasoningFormat(opening=(maybe("\n"), "<think>"))

REASONING_FORMATS: dict[str, ReasoningFormat] = {
    "qwen3": THINK,
    # DeepSeek-R1 always reasons, may leave out the opening mark, and drafts calls that it does not mean to make.
    "deepseek_r1": ReasoningFormat(default="inside", ends_at_call=False),
    "deepseek_v3": ReasoningFormat(ends_at_call=False),
    "gemma4": ReasoningFormat(("<|channel>",), ("<channel|>",), label="thought", reopens=True),
    "openai_gptoss": ReasoningFormat(
        ("<|channel|>", "analysis", "<|message|>"),
        ("<|end|>", "<|start|>", "assistant"),
        ends_at_call=False,
        reopens=True,
        tool_parser="openai",
        efforts=("low", "medium", "high"),
    ),
    "mistral": ReasoningFormat(("[THINK]",), ("[/THINK]",)),
    "glm45": _GLM,
    "glm47": _GLM,
    "minimax_m2": ReasoningFormat(default="inside"),
    "minimax_m2_append_think": ReasoningFormat(default="inside", stays_in_content=True),
    "kimi_k2": THINK,
    "nemotron_v3": ReasoningFormat(
        template_phrase="truncate_history_thinking", fallback_variable="force_nonempty_content"
    ),
    "muse_glimmer": ReasoningFormat(
        (" to=", "self", "<|message|>"),
        ("<|eom|>", "<|start|>", "assistant"),
        ends_at_call=False,
        reopens=True,
        tool_parser="muse_glimmer",
    ),
}

_TAIL_TOKENS, _TAIL_CHARS = 32, 128  # of a prompt: enough for the marks and the white space after them


def parser_of_messages(template_source: str) -> str | None:
    """The reasoning parser of a chat template whose replies are series of messages, as gpt-oss's are."""
    for name, form in REASONING_FORMATS.items():
        if form.tool_parser and all(word in template_source for word in words((*form.opening, *form.closing))):
            return name
    return None


def prompt_tail(prompt: str | Sequence[int], tokenizer: Tokenizer) -> str:
    """The end of a prompt, without its white space."""
    text = prompt[-_TAIL_CHARS:] if isinstance(prompt, str) else tokenizer.decode(list(prompt[-_TAIL_TOKENS:]))
    return "".join(text.split())


def thinking_after_prompt(form: ReasoningFormat, tail: str) -> Thinking:
    """A template may open the reasoning itself, or close it to turn thinking off."""
    opening, closing = "".join(words(form.opening)), "".join(words(form.closing))
    if tail.endswith((opening, opening + form.label)):
        return "inside"
    if form.tool_parser:  # reasoning is a message, so it may come where a message begins
        return form.default if tail.endswith(closing.removeprefix(form.close_marker)) else "over"
    return "over" if tail.endswith(closing) else form.default


def thinking_in_message(form: ReasoningFormat, text: str) -> Thinking:
    """At the end of a message that the model is to continue."""
    is_open = not form.tool_parser and text.rfind(form.open_marker) > text.rfind(form.close_marker)
    return "inside" if is_open else "over"
