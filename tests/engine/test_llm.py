import pickle

import numpy as np
import pytest

from tests.support.fake_core import FakeCore, fake_model, says
from tests.support.tiny_tokenizer import BOS, EOS, tokens_of
from tonnage import LLM, EngineDeadError, InputError, LLMEngine, RequestOutputKind, SamplingParams, TokensPrompt
from tonnage.core.errors import SpillError


def repeats_the_prompt(job):
    return [token for token in job.prompt if token != BOS]


@pytest.fixture
def llm_on(monkeypatch):
    def build(core, **keywords):
        monkeypatch.setattr(LLMEngine, "from_engine_args", lambda args: LLMEngine(fake_model(core, **keywords)))
        return LLM("fake")

    return build


def texts(outputs):
    return [output.outputs[0].text for output in outputs]


def test_results_come_in_input_order_for_every_form_of_prompt(llm_on):
    llm, ids = llm_on(FakeCore(repeats_the_prompt)), tokens_of("one two")
    prompts = ["one two three four", {"prompt": "one"}, TokensPrompt(prompt_token_ids=np.array(ids)), ids]
    outputs = llm.generate(prompts)
    assert texts(outputs) == ["one two three four", "one", "one two", "one two"]
    assert [output.prompt for output in outputs] == ["one two three four", "one", None, None]
    assert outputs[1].prompt_token_ids == [BOS, ids[0]]
    assert texts(llm.generate("one") + llm.generate(ids) + llm.generate(prompt_token_ids=[ids])) == [
        "one",
        *["one two"] * 2,
    ]
    assert llm.generate([]) == []


def test_each_prompt_may_have_its_own_parameters_which_are_not_changed(llm_on):
    llm = llm_on(FakeCore())
    params = [SamplingParams(temperature=0, max_tokens=count, output_kind=RequestOutputKind.DELTA) for count in (2, 1)]
    assert texts(llm.generate(["a", "b"], params)) == [" two three", " two"]
    assert params[0].output_kind is RequestOutputKind.DELTA
    with pytest.raises(ValueError, match="3 prompts but 2"):
        llm.generate(["a", "b", "c"], params)


def test_the_generation_config_applies_only_without_parameters(llm_on):
    core = FakeCore()
    llm = llm_on(core, defaults={"temperature": 0.25})
    llm.generate("a")
    llm.generate("a", SamplingParams(bad_words=["two"]))
    assert [job.sampling.temperature for job in core.added] == [0.25, 1.0]
    assert core.added[1].sampling.bad_words == [tokens_of("two"), tokens_of(" two")]


def test_more_prompts_than_the_queue_holds_feed_in_as_room_frees(llm_on):
    llm = llm_on(FakeCore(repeats_the_prompt), max_num_queued_reqs=50)
    prompts = [str(number) for number in range(2000)]
    assert texts(llm.generate(prompts)) == prompts and llm.llm_engine.reserve.used_bytes == 0


def test_a_bad_prompt_leaves_nothing_for_the_next_batch(llm_on):
    llm = llm_on(FakeCore(repeats_the_prompt))
    with pytest.raises(ValueError, match="maximum context length is 1024 tokens"):
        llm.generate(["one", " two" * 2000])
    assert texts(llm.generate("a")) == ["a"] and llm.llm_engine.reserve.used_bytes == 0


def test_chat_has_one_bos_and_matches_the_tokenizers_own_template(llm_on):
    llm, messages = llm_on(FakeCore(says("Hello"))), [{"role": "user", "content": "one"}]
    tokenizer = llm.get_tokenizer()
    (output,) = llm.chat(messages)
    assert output.prompt_token_ids == tokenizer.apply_chat_template(messages, add_generation_prompt=True)
    assert output.prompt_token_ids.count(BOS) == 1 and output.prompt == tokenizer.decode(output.prompt_token_ids)
    assert texts(llm.chat([messages, messages])) == ["Hello"] * 2
    assert (tokenizer.eos_token_id, tokenizer("one").input_ids) == (EOS, [BOS, tokenizer.convert_tokens_to_ids("one")])


def test_outputs_can_be_saved_and_annotated(llm_on):
    (output,) = llm_on(FakeCore()).generate("one", SamplingParams(logprobs=2, prompt_logprobs=2))
    output.outputs[0].delta_text = "a wrapper's own"
    copy = pickle.loads(pickle.dumps(output))
    assert type(copy.prompt_logprobs) is list and repr(copy) == repr(output)


def test_unknown_keywords_and_unplanned_adapters_are_refused(llm_on):
    with pytest.raises(TypeError, match="did you mean 'max_model_len'"):
        LLM("fake", max_model_length=5)
    with pytest.raises(InputError, match="--enable-lora"):
        llm_on(FakeCore()).generate("a", lora_request=object())


def test_stepping_by_hand_gives_cumulative_outputs():
    engine = LLMEngine(fake_model())
    for request_id in "ab":
        engine.add_request(request_id, "one", SamplingParams(temperature=0, max_tokens=2))
    with pytest.raises(ValueError, match="already in use"):
        engine.add_request("a", "one", SamplingParams())
    assert texts(engine.step()) == [" two", " two"]
    engine.abort_request("a")
    assert [(output.request_id, output.finished, *texts([output])) for output in engine.step()] == [
        ("b", True, " two three")
    ]
    assert not engine.has_unfinished_requests() and engine.step() == []


def test_a_failed_job_raises_once_and_a_failed_step_for_ever():
    core = FakeCore(lambda job: [SpillError("the disk is full")] if len(job.prompt) == 1 else says("one two")(job))
    engine = LLMEngine(fake_model(core))
    engine.add_request("good", "one", SamplingParams())
    engine.add_request("bad", [7], SamplingParams())
    with pytest.raises(SpillError):
        engine.step()
    assert texts(engine.step()) == ["one two"]
    core.failure = RuntimeError("a kernel failed")
    for call in (engine.step, engine.step, lambda: engine.add_request("r", "one", SamplingParams())):
        with pytest.raises(EngineDeadError, match="a kernel failed"):
            call()
    assert core.closed and not engine.has_unfinished_requests()
