import asyncio
import dataclasses
import gc
import pickle
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.fake_core import WORDS, FakeCore, fake_engine, fake_model, says
from tests.support.tiny_tokenizer import BOS, EOS, tokens_of
from tonnage import EngineDeadError, InputError, LLMEngine, RequestOutputKind, SamplingParams
from tonnage.core.errors import SpillError

DELTA, FINAL = RequestOutputKind.DELTA, RequestOutputKind.FINAL_ONLY


async def collect(engine, prompt="one", request_id="r", **fields):
    params = SamplingParams(**{"temperature": 0, **fields})
    return [output async for output in engine.generate(prompt, params, request_id)]


def outputs_of(engine, prompt="one", **fields):
    return asyncio.run(collect(engine, prompt, **fields))


def reply(script, **fields):
    return outputs_of(fake_engine(FakeCore(script)), **fields)[-1].outputs[0]


def eventually(condition):
    deadline = time.monotonic() + 10
    while not condition() and time.monotonic() < deadline:
        time.sleep(0.002)
    return condition()


def is_idle(engine):
    return (engine.stats().running, engine.stats().waiting, engine.reserve.used_bytes) == (0, 0, 0)


@pytest.mark.slow
@pytest.mark.parametrize("stop", [None, "本 w", ["\n", "🙂x"], "never"])
def test_every_output_kind_gives_the_same_reply_at_every_length(stop):
    engine = fake_engine(FakeCore(says("Hello 日本 world 🙂?\n two"), step_seconds=0.0002))
    for max_tokens in range(1, 20):
        (whole,) = outputs_of(engine, max_tokens=max_tokens, stop=stop, output_kind=FINAL)
        deltas = [
            output.outputs[0] for output in outputs_of(engine, max_tokens=max_tokens, stop=stop, output_kind=DELTA)
        ]
        growing = [output.outputs[0] for output in outputs_of(engine, max_tokens=max_tokens, stop=stop)]
        assert growing[-1] == whole.outputs[0] and all(growing[-1].text.startswith(each.text) for each in growing)
        assert "".join(delta.text for delta in deltas) == growing[-1].text
        assert [token for delta in deltas for token in delta.token_ids] == growing[-1].token_ids
        assert [delta.finish_reason for delta in deltas] == [None] * (len(deltas) - 1) + [growing[-1].finish_reason]


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({}, ("one two three", "stop", None)),
        ({"max_tokens": 2}, ("one two", "length", None)),
        ({"stop": "o th"}, ("one tw", "stop", "o th")),
        ({"stop": "o th", "include_stop_str_in_output": True}, ("one two th", "stop", "o th")),
        ({"stop": "two!", "max_tokens": 2}, ("one two", "length", None)),
        ({"stop": "two", "max_tokens": 2}, ("one ", "stop", "two")),
        ({"stop": "e", "min_tokens": 2}, ("one two thr", "stop", "e")),
        ({"stop_token_ids": tokens_of(" two")}, ("one", "stop", tokens_of(" two")[0])),
        ({"ignore_eos": True, "max_tokens": 5, "skip_special_tokens": False}, ("one two three</s>one", "length", None)),
        ({"detokenize": False}, ("", "stop", None)),
    ],
)
def test_how_a_reply_ends(fields, expected):
    output = reply(says("one two three"), **fields)
    assert (output.text, output.finish_reason, output.stop_reason) == expected


def test_a_long_cumulative_output_builds_its_list_of_tokens_only_when_it_is_read():
    engine = LLMEngine(fake_model())
    engine.add_request("r", "one", SamplingParams(max_tokens=100))
    outputs = [engine.step()[0].outputs[0] for _ in range(100)]
    assert "token_ids" not in vars(outputs[90])
    assert pickle.loads(pickle.dumps(outputs[90])) == outputs[90]
    assert dataclasses.asdict(outputs[80])["token_ids"] == outputs[-1].token_ids[:81]
    assert [output.token_ids for output in outputs] == [outputs[-1].token_ids[:count] for count in range(1, 101)]


def test_a_stop_string_ends_the_sequence_before_the_next_step_with_nobody_reading():
    core = FakeCore()
    engine = fake_engine(core)
    handle = asyncio.run(engine.submit("one", SamplingParams(temperature=0, stop="four", max_tokens=500), "r"))
    assert eventually(lambda: handle.metrics.finished_time) and core.steps == 3
    handle.close()


def test_choices_finish_once_each_and_differ():
    outputs = outputs_of(fake_engine(), n=4, temperature=1, seed=1, stop="ten", max_tokens=200, output_kind=DELTA)
    deltas = [delta for output in outputs for delta in output.outputs]
    assert sorted(delta.index for delta in deltas if delta.finish_reason) == [0, 1, 2, 3]
    assert len({"".join(delta.text for delta in deltas if delta.index == index) for index in range(4)}) == 4
    assert [output.finished for output in outputs] == [False] * (len(outputs) - 1) + [True]


def test_seeds_repeat_and_absent_seeds_follow_the_engines_seed():
    def texts(engine, seeds):
        return [outputs_of(engine, temperature=1, seed=seed)[-1].outputs[0].text for seed in seeds]

    first, again, other = texts(fake_engine(), [0, 0, 1])
    unseeded = texts(fake_engine(seed=0), [None] * 3)
    assert first == again != other and len(set(unseeded)) == 3
    assert unseeded == texts(fake_engine(seed=0), [None] * 3) != texts(fake_engine(seed=1), [None] * 3)
    assert texts(fake_engine(), [None] * 3) != texts(fake_engine(), [None] * 3)


def test_logprobs_read_as_a_list_of_dicts():
    core = FakeCore(chunk_tokens=2, cached_tokens=1)
    output = outputs_of(fake_engine(core), "one two three four", n=2, max_tokens=3, logprobs=2, prompt_logprobs=0)[-1]
    two = tokens_of(" two")[0]
    assert output.prompt_logprobs[0] is None and output.num_cached_tokens == 1
    assert [list(position) for position in output.prompt_logprobs[1:]] == [[id_] for id_ in output.prompt_token_ids[1:]]
    assert [seq_input.sampling.prompt_logprobs for seq_input in core.added] == [0, None]
    choice = output.outputs[1]
    assert [(id_, each.logprob, each.rank) for id_, each in choice.logprobs[0].items()] == [
        (two, -0.5, 1),
        (two + 1, -1.5, 2),
    ]
    assert (choice.logprobs[0][two].decoded_token, len(choice.logprobs), choice.cumulative_logprob) == (" two", 3, -1.5)


def test_a_full_context_can_be_scored_and_a_reply_is_cut_to_the_context():
    engine = fake_engine(max_model_len=16)
    (scored,) = outputs_of(engine, [5] * 16, max_tokens=0, prompt_logprobs=1)
    assert (len(scored.prompt_logprobs), scored.outputs[0].token_ids, scored.finished) == (16, [], True)
    for max_tokens in (None, 1000):
        assert len(outputs_of(engine, [5] * 10, max_tokens=max_tokens)[-1].outputs[0].token_ids) == 6


def test_the_times_are_in_order():
    times = outputs_of(fake_engine(FakeCore(step_seconds=0.001)))[-1].metrics
    assert times.arrival_time <= times.first_scheduled_time < times.first_token_time < times.finished_time


@pytest.mark.parametrize(
    ("prompt", "fields", "param"),
    [
        ([], {}, "prompt"),
        ([10**7], {}, "prompt"),
        ([-1], {}, "prompt"),
        ([2**70], {}, "prompt"),
        (["a"], {}, "prompt"),
        (b"abcd", {}, "prompt"),
        (None, {}, "prompt"),
        ("\ud800", {}, "prompt"),
        ({"prompt": "a", "multi_modal_data": {"image": 1}}, {}, "multi_modal_data"),
        ([5] * 1024, {}, "input_tokens"),
        ("a", {"n": 10**9}, "n"),
        ("a", {"logprobs": 21}, "logprobs"),
        ("a", {"prompt_logprobs": -1}, "prompt_logprobs"),
        ("a", {"logit_bias": {10**6: 1}}, "logit_bias"),
        ("a", {"stop_token_ids": [10**6]}, "stop_token_ids"),
        ("a", {"allowed_token_ids": [EOS], "min_tokens": 1}, "allowed_token_ids"),
        ("a", {"stop": "\ud800"}, "stop"),
    ],
)
def test_a_bad_request_names_its_field_and_harms_nothing(prompt, fields, param):
    engine = fake_engine()
    with pytest.raises(InputError) as caught:
        outputs_of(engine, prompt, **fields)
    assert caught.value.param == param and is_idle(engine)
    assert outputs_of(engine, max_tokens=9)[-1].outputs[0].text == WORDS


def test_parameters_are_checked_again_and_copied_when_used():
    async def run():
        engine, params = fake_engine(), SamplingParams(temperature=0, bad_words=["one"])
        params.stop = "four"
        handle = await engine.submit("one", params, "r")
        params.stop, params.top_p = "two", 7
        with pytest.raises(ValueError, match="top_p"):
            await engine.submit("one", params, "s")
        return [output async for output in handle][-1].outputs[0].text

    assert asyncio.run(run()) == " two three "


def test_priority_needs_its_policy():
    with pytest.raises(InputError, match="--scheduling-policy priority"):
        asyncio.run(fake_engine().submit("one", SamplingParams(), "r", 3))
    core = FakeCore()
    engine = fake_engine(core, scheduling_policy="priority")
    handle = asyncio.run(engine.submit("one", SamplingParams(), "r", 3))
    assert eventually(lambda: core.added) and core.added[0].priority == 3 and handle.prompt_token_ids[0] == BOS


@pytest.mark.parametrize("how", ["cancel", "close", "drop", "abort"])
def test_a_consumer_that_leaves_ends_the_request(how):
    core = FakeCore(step_seconds=0.001)
    engine, params = fake_engine(core, max_model_len=10**5), SamplingParams(n=2, max_tokens=None)

    async def run():
        if how == "drop":
            await anext(await engine.submit("one", params, "r"))
            return
        stream = engine.generate("one", params, "r")
        await anext(stream)
        if how == "close":
            await stream.aclose()
        elif how == "abort":
            await engine.abort("r")
            last = [output async for output in stream][-1]
            assert last.finished and [choice.finish_reason for choice in last.outputs] == ["abort", "abort"]
        else:
            core.gate.clear()
            with pytest.raises(TimeoutError):
                async with asyncio.timeout(0.02):
                    async for _ in stream:
                        pass

    asyncio.run(run())
    assert eventually(lambda: is_idle(engine)) and len(core.aborted) == 2


def test_a_submit_that_is_cancelled_leaves_nothing():
    engine = fake_engine(FakeCore(step_seconds=0.001), max_model_len=10**5)

    async def run():
        for delay in (0, 0.0001, 0.001, 0.005):
            task = asyncio.create_task(collect(engine, " two" * 5000, max_tokens=None))
            await asyncio.sleep(delay)
            task.cancel()
            await asyncio.wait([task])
        await engine.tokenize("the worker has caught up")

    asyncio.run(run())
    assert eventually(lambda: is_idle(engine))


def test_a_stalled_reader_blocks_nobody_and_catches_up_in_small_steps():
    async def run():
        engine = fake_engine()
        stalled = await engine.submit("one", SamplingParams(temperature=0, max_tokens=900, output_kind=DELTA), "slow")
        await collect(engine, max_tokens=901)
        return [output.outputs[0] async for output in stalled]

    deltas = asyncio.run(run())
    assert "".join(delta.text for delta in deltas) == WORDS * 100 and max(len(each.token_ids) for each in deltas) == 64


def test_one_engine_serves_several_event_loops():
    with ThreadPoolExecutor(4) as pool:
        engine = pool.submit(fake_engine).result()
        texts = pool.map(lambda _: outputs_of(engine, max_tokens=90)[-1].outputs[0].text, range(12))
        assert set(texts) == {WORDS * 10}


def test_a_sequence_that_fails_takes_only_its_own_request():
    core = FakeCore(
        lambda seq_input: [5, SpillError("the disk is full")] if len(seq_input.prompt) == 1 else says("one")(seq_input)
    )
    engine = fake_engine(core)

    async def run():
        return await asyncio.gather(collect(engine, [7], n=2), collect(engine), return_exceptions=True)

    failed, served = asyncio.run(run())
    assert isinstance(failed, SpillError) and served[-1].outputs[0].text == "one"
    assert eventually(lambda: is_idle(engine)) and not engine.errored


@pytest.mark.parametrize("cause", ["failure", "shutdown"])
def test_a_dead_engine_fails_every_request_and_stays_dead(cause):
    core = FakeCore()
    core.gate.clear()
    engine = fake_engine(core)

    async def run():
        handles = [await engine.submit("one", SamplingParams(output_kind=kind), "r") for kind in RequestOutputKind]
        reads = [asyncio.create_task(anext(handle)) for handle in handles]
        await asyncio.sleep(0.01)
        if cause == "failure":
            core.failure = RuntimeError("a kernel failed")
        else:
            engine.shutdown()
        for call in (*reads, engine.check_health(), collect(engine)):
            with pytest.raises(EngineDeadError, match="a kernel failed" if cause == "failure" else "shut down"):
                await call

    asyncio.run(run())
    assert eventually(lambda: core.closed and engine.reserve.used_bytes == 0) and engine.errored


@pytest.mark.slow
def test_a_forgotten_engine_frees_its_model_and_threads():
    core, before = FakeCore(), set(threading.enumerate())
    outputs_of(fake_engine(core))
    assert eventually(lambda: gc.collect() >= 0 and core.closed and set(threading.enumerate()) <= before)
