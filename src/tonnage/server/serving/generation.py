"""What chat and completions share on the way in: a body's sampling parameters, and the call to the engine."""

import logging
from collections.abc import Mapping
from typing import Any

from tonnage.core.api.prompts import Prompt
from tonnage.core.api.sampling_params import RequestOutputKind, SamplingParams
from tonnage.core.errors import InputError
from tonnage.engine.inputs.chat_renderer import ChatPrompt
from tonnage.server.protocol.requests import GenerationRequest, SamplingFields
from tonnage.server.serving.request_context import RequestContext, SubmittedPrompt
from tonnage.server.serving.state import ServerState

logger = logging.getLogger(__name__)

_SAMPLING_FIELDS = frozenset(SamplingFields.model_fields) - {"model"}


def sampling_params(body: GenerationRequest, defaults: Mapping[str, Any], **chosen: Any) -> SamplingParams:
    """The route's choices come first, then the request's fields, then the defaults."""
    given = {name: getattr(body, name) for name in _SAMPLING_FIELDS & body.model_fields_set}
    if body.max_completion_tokens is not None:
        given["max_tokens"] = body.max_completion_tokens
    if structure := body.structure():
        given["structured_outputs"] = structure[1]
    kind = RequestOutputKind.DELTA if body.stream else RequestOutputKind.FINAL_ONLY
    return SamplingParams(**{"max_tokens": None, **defaults, **given, **chosen}, output_kind=kind)


async def submit(
    server: ServerState,
    ctx: RequestContext,
    body: GenerationRequest,
    prompt: Prompt | ChatPrompt,
    params: SamplingParams,
    add_special_tokens: bool,
) -> SubmittedPrompt:
    try:
        handle = await server.engine.submit(
            prompt,
            params,
            ctx.id,
            body.priority,
            add_special_tokens=add_special_tokens,
            truncation_side=body.truncation_side,
            lora_request=server.adapter_for(body),
        )
    except InputError as error:
        if error.param == "structured_outputs":  # the engine's one name for every grammar
            structure = body.structure()
            error.param = structure[0] if structure else "tools"
        raise
    if server.server_args.enable_log_requests:  # repr keeps a prompt from forging lines or driving the terminal
        limit = server.server_args.max_log_len
        shown = list(handle.prompt_token_ids[:limit]) if handle.prompt is None else handle.prompt[:limit]
        logger.info("Request %r: prompt %r, %r", ctx.id, shown, params)
    return ctx.add(handle)
