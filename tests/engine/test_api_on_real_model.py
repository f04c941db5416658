"""A vLLM user's script, on real weights."""

import asyncio
import json
import subprocess
import sys

import jsonschema
import pytest

from tests.support.schemas import SCHEMAS
from tonnage import LLM, AsyncEngineArgs, AsyncLLMEngine, RequestOutputKind, SamplingParams, StructuredOutputsParams

pytestmark = pytest.mark.slow

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
FLAGS = {"max_model_len": 512, "kv_cache_memory_bytes": "64MiB"}
COUNTING = "one, two, three, four,"
QUESTION = "What is the capital of France?"


@pytest.fixture(scope="module")
def llm():
    llm = LLM(model=MODEL, tensor_parallel_size=1, enforce_eager=True, trust_remote_code=True, **FLAGS)
    yield llm
    llm.shutdown()


def test_generate_stops_at_a_string_and_scores_its_tokens(llm):
    params = SamplingParams(temperature=0, stop=" seven", logprobs=3, prompt_logprobs=1)
    (output,) = llm.generate(COUNTING, params)
    reply = output.outputs[0]
    assert (reply.text, reply.finish_reason, reply.stop_reason) == (" five, six,", "stop", " seven")
    chosen = [position[token] for position, token in zip(reply.logprobs, reply.token_ids, strict=True)]
    assert "".join(each.decoded_token for each in chosen) == " five, six, seven" and {each.rank for each in chosen} == {
        1
    }
    assert reply.cumulative_logprob == pytest.approx(sum(each.logprob for each in chosen))
    assert len(output.prompt_logprobs) == len(output.prompt_token_ids)


def test_chat_ends_at_the_models_own_end_of_turn(llm):
    (output,) = llm.chat([{"role": "user", "content": QUESTION}], SamplingParams(temperature=0, max_tokens=200))
    reply = output.outputs[0]
    assert "Paris" in reply.text and "<|" not in reply.text and reply.token_ids[-1] == llm.get_tokenizer().eos_token_id


def test_constrained_replies_are_valid_and_leave_a_free_one_in_their_batch_alone(llm):
    names = list(SCHEMAS)[:4]
    free = SamplingParams(temperature=0, max_tokens=4)
    bound = [
        SamplingParams(seed=1, max_tokens=300, structured_outputs=StructuredOutputsParams(SCHEMAS[n])) for n in names
    ]
    *outputs, last = llm.generate([*(f"JSON for {name}: " for name in names), COUNTING], [*bound, free])
    for name, output in zip(names, outputs, strict=True):
        jsonschema.validate(json.loads(output.outputs[0].text), SCHEMAS[name])
    assert last.outputs[0].text == " five, six,"


def test_a_bad_word_is_not_said(llm):
    (output,) = llm.generate(COUNTING, SamplingParams(temperature=0, max_tokens=4, bad_words=["five"]))
    assert " five" not in output.outputs[0].text


def test_the_async_stream_equals_the_whole_reply(llm):
    prompt = "日本語 🙂 " * 4
    params = SamplingParams(temperature=0, max_tokens=15, ignore_eos=True, output_kind=RequestOutputKind.DELTA)
    engine = AsyncLLMEngine.from_engine_args(AsyncEngineArgs(model=MODEL, **FLAGS))

    async def stream():
        return [output.outputs[0].text async for output in engine.generate(prompt, params, "r")]

    try:
        pieces = asyncio.run(stream())
    finally:
        engine.shutdown()
    assert "".join(pieces) == llm.generate(prompt, params)[0].outputs[0].text and "\ufffd" not in "".join(pieces[:-1])


def test_the_chat_command_answers_a_pipe():
    command = [sys.executable, "-m", "tonnage", "chat", MODEL, "--temperature", "0", "--max-tokens", "12"]
    done = subprocess.run(command, input=QUESTION + "\n", capture_output=True, text=True, check=True)
    assert "Paris" in done.stdout and "KV cache" in done.stderr
