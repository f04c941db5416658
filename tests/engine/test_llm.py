import asyncio
import itertools
import os
import pickle
import signal
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from tests.support.fake_core import EMBEDDER, FakeCore, fake_engine, fake_model, says
from tests.support.tiny_tokenizer import BOS, EOS, tokens_of
from tonnage import LLM, EngineDeadError, InputError, LLMEngine, RequestOutputKind, SamplingParams, TokensPrompt
from tonnage.core.errors import SpillError


def repeats_the_prompt(seq_input):
    return [token for token in seq_input.prompt if token != BOS]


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
    assert [seq_input.sampling.temperature for seq_input in core.added] == [0.25, 1.0]
    assert core.added[1].sampling.bad_words == [tokens_of("two"), tokens_of(" two")]


def test_suppressed_tokens_are_banned_whatever_a_request_asks(llm_on):
    core = FakeCore()
    llm = llm_on(core, suppress_tokens=frozenset([5, 10**9]))
    llm.generate(["a", "b"], [SamplingParams(), SamplingParams(logit_bias={5: 100, 6: 1})])
    assert [seq_input.sampling.logit_bias for seq_input in core.added] == [{5: -np.inf}, {5: -np.inf, 6: 1}]
    with pytest.raises(ValueError, match="suppress_tokens rule out"):
        llm.generate("a", SamplingParams(allowed_token_ids=[5]))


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


def test_a_failed_sequence_raises_once_and_a_failed_step_for_ever():
    core = FakeCore(
        lambda seq_input: [SpillError("the disk is full")] if len(seq_input.prompt) == 1 else says("one two")(seq_input)
    )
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


def test_an_error_names_the_index_of_the_prompt_that_caused_it(llm_on):
    long = " two" * 2000
    llm = llm_on(
        FakeCore(
            lambda seq_input: [SpillError("the disk is full")] if len(seq_input.prompt) == 1 else says("one")(seq_input)
        )
    )
    with pytest.raises(InputError, match=r"^the prompt at index 2: .*maximum context length") as raised:
        llm.generate(["a", "b", long, "c"])
    assert raised.value.param == "input_tokens"
    with pytest.raises(SpillError, match=r"^the prompt at index 1: the disk is full"):
        llm.generate(["a", [7], "c"])
    for bad in ({"role": "user", "content": long}, {"content": "no role"}):
        with pytest.raises(InputError, match=r"^the prompt at index 1: "):
            llm.chat([[{"role": "user", "content": "a"}], [bad]])
    with pytest.raises(InputError, match=r"^the prompt at index 1: "):
        llm_on(FakeCore(), pooler=EMBEDDER).embed(["a", long])


@pytest.fixture
def ctrl_c():
    """`ctrl_c(n, call)` sends SIGINT at the nth line of Tonnage that the call runs, and says whether it got there."""

    def run(line, call):
        lines = itertools.count()

        def trace(frame, event, _):
            if event == "line" and next(lines) == line:
                signal.raise_signal(signal.SIGINT)
            return trace if frame.f_globals["__name__"].startswith("tonnage.") else None

        tracer = sys.gettrace()
        sys.settrace(trace)
        try:
            call()
        except KeyboardInterrupt:
            return True
        finally:
            sys.settrace(tracer)
        assert next(lines) <= line, "the signal was lost"
        return False

    handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield run
    signal.signal(signal.SIGINT, handler)


@pytest.mark.slow
def test_the_next_batch_runs_wherever_ctrl_c_lands(llm_on, ctrl_c):
    llm = llm_on(FakeCore(repeats_the_prompt))
    for line in itertools.count(0, 13):
        if not ctrl_c(line, lambda: llm.generate(["one two", "one"])):
            break
        assert texts(llm.generate("a")) == ["a"] and llm.llm_engine.reserve.used_bytes == 0
    assert line > 500


def test_ctrl_c_in_a_step_loses_no_output(ctrl_c):
    engine = LLMEngine(fake_model())
    engine.add_request("a", "one", SamplingParams(temperature=0, max_tokens=2, output_kind=RequestOutputKind.DELTA))
    assert ctrl_c(80, engine.step)
    assert texts(engine.step()) == [" two", " three"]


def test_a_step_that_is_cut_short_stops_the_engine():
    core = FakeCore()
    engine, core.failure = LLMEngine(fake_model(core)), SystemExit()
    engine.add_request("a", "one", SamplingParams())
    with pytest.raises(SystemExit):
        engine.step()
    with pytest.raises(EngineDeadError, match="SystemExit in the middle of a step"):
        engine.check_health()


def test_each_thread_gets_its_own_results(llm_on):
    llm = llm_on(FakeCore(repeats_the_prompt))
    batches = [[f"{thread} {number}" for number in range(20)] for thread in range(8)]
    with ThreadPoolExecutor(4) as pool:
        assert list(map(texts, pool.map(llm.generate, batches))) == batches


def test_a_forked_child_is_told_that_the_engine_is_its_parents(llm_on):
    llm, engine, params = llm_on(FakeCore(says("one"))), fake_engine(), SamplingParams()
    calls = (lambda: llm.generate("a"), llm.llm_engine.step, lambda: asyncio.run(engine.submit("a", params, "a")))
    if (child := os.fork()) == 0:
        status = 1
        try:
            signal.signal(signal.SIGALRM, signal.SIG_DFL)
            signal.alarm(20)
            for call in calls:
                with pytest.raises(EngineDeadError, match="forked child"):
                    call()
            llm.shutdown()
            engine.shutdown()
            status = 0
        finally:
            os._exit(status)
    assert os.waitpid(child, 0)[1] == 0
    assert texts(llm.generate("a")) == ["one"] and engine.is_running


def test_without_a_seed_scripts_repeat_and_servers_do_not(llm_on):
    async def served_seed(**flags):
        core = FakeCore()
        async for _ in fake_engine(core, **flags).generate("a", SamplingParams(max_tokens=1), "a"):
            pass
        return core.added[0].sampling.seed

    core = FakeCore()
    llm_on(core).generate("a")
    assert core.added[0].sampling.seed == asyncio.run(served_seed(seed=0))
    assert asyncio.run(served_seed()) != asyncio.run(served_seed())
