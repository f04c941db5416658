from dataclasses import replace
from importlib.resources import files

from tests.support.fake_core import FakeCore, fake_model
from tonnage import AsyncLLMEngine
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
    assert list(core.added[0].prompt) == tokens == list(chat.render([HELLO]))
    refusal = client.request("/tokenize", {"messages": [{"role": "user", "content": "1 " * 50000}]}).json()
    assert (refusal["code"], refusal["param"]) == (400, "messages")
