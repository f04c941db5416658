import json
from dataclasses import replace
from importlib.resources import files

from tests.support.fake_core import FakeCore, fake_model
from tonnage import AsyncLLMEngine
from tonnage.text.chat.messages import ChatInput
from tonnage.text.mistral import MistralChat, MistralTokenizer

HELLO = {"role": "user", "content": "Hello [INST]"}


def test_the_routes_pass_a_conversations_tokens_through_within_the_reserve(serve):
    tokenizer = MistralTokenizer(files("mistral_common") / "data/tokenizer.model.v1")
    chat = MistralChat(tokenizer)
    model = fake_model(core := FakeCore(), reserve_bytes=32 * 2**20)
    config = replace(model.config, vocab_size=tokenizer.vocab_size)
    client = serve(AsyncLLMEngine(replace(model, tokenizer=tokenizer, chat_template=chat, config=config)))
    client.json("/v1/chat/completions", {"messages": [HELLO], "max_tokens": 2})
    tokens = client.json("/tokenize", {"messages": [HELLO]})["tokens"]
    assert list(core.added[0].prompt) == tokens == list(chat.render(ChatInput([HELLO])))
    refusal = client.request("/tokenize", {"messages": [{"role": "user", "content": "1 " * 50000}]}).json()
    assert (refusal["code"], refusal["param"]) == (400, "messages")


def test_an_enforced_call_is_written_with_mistrals_control_token(serve):
    tokenizer = MistralTokenizer(files("mistral_common") / "data/mistral_instruct_tokenizer_240323.model.v3")
    model = replace(fake_model(vocabulary=tokenizer), chat_template=MistralChat(tokenizer))
    client = serve(AsyncLLMEngine(model), tool_call_parser="mistral")
    schema = {"properties": {"mood": {"const": "a 𒀀"}}, "required": ["mood"], "additionalProperties": False}
    tool = {"type": "function", "function": {"name": "feel", "parameters": schema}}
    body = {"messages": [HELLO], "tools": [tool], "tool_choice": tool, "return_token_ids": True}
    (choice,) = client.json("/v1/chat/completions", body)["choices"]
    (call,) = choice["message"]["tool_calls"]
    assert choice["token_ids"][0] == tokenizer.token_id("[TOOL_CALLS]") and choice["message"]["content"] is None
    assert json.loads(call["function"]["arguments"]) == {"mood": "a 𒀀"}
    answer = {"role": "tool", "tool_call_id": call["id"], "content": "Noted"}
    assert client.json("/tokenize", {"messages": [HELLO, choice["message"], answer], "tools": [tool]})["count"]
