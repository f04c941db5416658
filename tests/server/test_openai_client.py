"""The unmodified `openai` client against the real engine and a real model."""

import math

import openai
import pytest

from tests.support.server_process import ServerProcess

pytestmark = pytest.mark.slow

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
QUESTION = {
    "model": MODEL,
    "messages": [{"role": "user", "content": "What is the capital of France?"}],
    "temperature": 0,
    "max_tokens": 24,
}


@pytest.fixture(scope="module")
def api():
    with ServerProcess(MODEL, "--api-key", "sesame", "--kv-cache-memory-bytes", "256MiB") as server:
        yield openai.OpenAI(base_url=f"http://127.0.0.1:{server.client().port}/v1", api_key="sesame", max_retries=0)


def test_the_model_is_listed(api):
    assert [(model.id, model.max_model_len) for model in api.models.list()] == [(MODEL, 8192)]


def test_chat_answers_and_the_stream_agrees(api):
    whole = api.chat.completions.create(**QUESTION)
    assert "Paris" in whole.choices[0].message.content
    with api.chat.completions.stream(**QUESTION, stream_options={"include_usage": True}) as stream:
        list(stream)
        streamed = stream.current_completion_snapshot
    assert streamed.choices[0].message.content == whole.choices[0].message.content
    assert (streamed.choices[0].finish_reason, streamed.usage) == (whole.choices[0].finish_reason, whole.usage)


def test_greedy_chat_logprobs_pick_the_likeliest(api):
    choice = api.chat.completions.create(**QUESTION | {"max_tokens": 4}, logprobs=True, top_logprobs=3).choices[0]
    assert "".join(entry.token for entry in choice.logprobs.content) == choice.message.content
    for entry in choice.logprobs.content:
        assert entry.logprob == entry.top_logprobs[0].logprob
        assert 0.1 < sum(math.exp(top.logprob) for top in entry.top_logprobs) <= 1.001


def test_echo_scores_a_true_sentence_above_a_false_one(api):
    prompts = ["The capital of France is Paris", "The capital of France is Berlin"]
    reply = api.completions.create(model=MODEL, prompt=prompts, max_tokens=0, echo=True, logprobs=1)
    true, false = (choice.logprobs.token_logprobs[-1] for choice in reply.choices)
    assert [choice.text for choice in reply.choices] == prompts and true > false + 2


def test_a_stop_string_ends_a_streamed_completion(api):
    body = {"model": MODEL, "prompt": "1, 2, 3, 4,", "temperature": 0, "max_tokens": 20}
    events = list(api.completions.create(**body, stop=[", 7"], stream=True))
    assert "".join(event.choices[0].text for event in events) == " 5, 6"
    assert events[-1].choices[0].finish_reason == "stop"


def test_errors_become_the_clients_exceptions(api):
    with pytest.raises(openai.AuthenticationError):
        api.with_options(api_key="wrong").models.list()
    with pytest.raises(openai.NotFoundError):
        api.chat.completions.create(**QUESTION | {"model": "another"})
    with pytest.raises(openai.BadRequestError, match=r"maximum context length is 8192 tokens.*9000") as raised:
        api.completions.create(model=MODEL, prompt=[5] * 9000)
    assert raised.value.param == "input_tokens"
