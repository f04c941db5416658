"""The chat service: messages in, typed events out. A protocol's route only translates on the two sides of it."""

import dataclasses

from tonnage.core.errors import InputError
from tonnage.engine.inputs.chat_renderer import ChatPrompt
from tonnage.server.protocol.requests import ChatRequest
from tonnage.server.serving.generation import sampling_params, submit
from tonnage.server.serving.request_context import ChoiceDelta, RequestContext
from tonnage.server.serving.state import ServerState
from tonnage.server.serving.tool_choice import Tool, choose_tools
from tonnage.text.chat.messages import last_message_text
from tonnage.text.parsers.events import FinishEvent, ReplyEvent, TextEvent
from tonnage.text.parsers.reasoning_tracker import ReasoningCounter
from tonnage.text.parsers.tool_formats import tool_format
from tonnage.text.reply_parser import ReplyParser
from tonnage.text.reply_plan import ReplyPlan, ToolChoice


class ChatReply:
    """Turns the engine's outputs for one conversation into events. It keeps nothing of the request's body."""

    def __init__(self, role: str, plan: ReplyPlan) -> None:
        self.role = role
        self._plan = plan
        self._parsers: dict[int, ReplyParser] = {}  # of the choices that have begun and not ended

    def events(self, delta: ChoiceDelta) -> list[ReplyEvent]:
        """What this delta adds to its choice. The last delta's end with a FinishEvent."""
        events: list[ReplyEvent] = [TextEvent(delta.prompt.echo)] if delta.is_first and delta.prompt.echo else []
        if self._plan.is_plain:
            if delta.text:
                events.append(TextEvent(delta.text))
            if delta.finish_reason is not None:
                events.append(FinishEvent(delta.finish_reason, delta.stop_reason))
            return events
        parser = self._parsers.pop(delta.index, None) or ReplyParser(self._plan)
        if delta.finish_reason is None:
            self._parsers[delta.index] = parser
        return events + parser.push(delta.text, delta.finish_reason, delta.stop_reason)


class ChatService:
    """Submits conversations to the engine, for any protocol."""

    def __init__(self, server: ServerState) -> None:
        self._server, self._engine, self._server_args = server, server.engine, server.server_args
        markers = tool_format(server.server_args.tool_call_parser).stop_markers
        self._stop_token_ids = [token for token in map(server.engine.tokenizer.token_id, markers) if token is not None]

    async def start(self, ctx: RequestContext, body: ChatRequest) -> ChatReply:
        """Submit the conversation. Read the reply from `ctx.deltas`, and its usage from `ctx.usage`."""
        engine, server_args = self._engine, self._server_args
        if body.top_logprobs > engine.model_config.max_logprobs:
            allowed = f"--max-logprobs allows {engine.model_config.max_logprobs}"
            raise InputError(f"top_logprobs is {body.top_logprobs}, but {allowed}", "top_logprobs")
        params = sampling_params(
            body,
            engine.default_sampling_params,
            logprobs=body.top_logprobs if body.logprobs else None,
            stop_token_ids=[*(body.stop_token_ids or ()), *(() if body.ignore_eos else self._stop_token_ids)],
        )
        tools, tool_choice = self._tools(body)
        chat = dataclasses.replace(self._server.chat_input(body), tools=tools)
        async with engine.images.holding(body.messages, engine.reserve) as images:
            conversation = ChatPrompt(chat, images, body.cache_salt, tool_choice)
            prompt = await submit(self._server, ctx, body, conversation, params, body.add_special_tokens)
        plan = prompt.handle.reply_plan or ReplyPlan()
        ctx.hold(plan.parser_bytes(body.n), "n")
        if plan.marks:
            ctx.reasoning = ReasoningCounter(plan.marks, engine.tokenizer)
        last_role = body.messages[-1]["role"]
        role = server_args.response_role if body.add_generation_prompt else last_role[:64]
        if body.echo and last_role == role:
            ctx.set_echo(prompt, last_message_text(body.messages))
        return ChatReply(role, plan)

    async def count_tokens(self, body: ChatRequest) -> int:
        """The length of the prompt that `start` would submit."""
        return len(await self._server.tokenize_chat(body.model_copy(update={"tools": self._tools(body)[0]})))

    def _tools(self, body: ChatRequest) -> tuple[list[Tool], ToolChoice]:
        """The tools that the prompt shows, and those that the reply may call."""
        tools, tool_choice = choose_tools(body, self._server_args.enable_auto_tool_choice)
        is_hidden = body.tool_choice == "none" and self._server_args.exclude_tools_when_tool_choice_none
        return [] if is_hidden else tools, tool_choice
