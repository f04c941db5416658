import asyncio
import tracemalloc

import pytest

from tests.support.fake_core import FakeCore, fake_engine, fake_model, says
from tests.support.tiny_tokenizer import byte_level
from tonnage import InputError, LLMEngine, OverloadedError, RequestOutputKind, SamplingParams
from tonnage.core.budget import Reserve
from tonnage.core.sizes import KIB, MIB
from tonnage.text.tokenizer.long_text import PIECE_CHARS


def smallest_engine(context, core=None, **flags):
    """With the least reserve that a plan may have."""
    return LLMEngine(fake_model(core, max_model_len=context, reserve_bytes=32 * MIB + context * KIB, **flags))


def drain(engine):
    outputs = []
    while engine.has_unfinished_requests():
        outputs += [output for output in engine.step() if output.finished]
    return outputs


def test_a_lease_is_refused_for_now_or_for_good():
    reserve = Reserve(100)
    with reserve.lease(60) as held:
        with pytest.raises(OverloadedError):
            reserve.lease(41)
        with pytest.raises(InputError, match="body is too large"):
            held.resize(101, "body")
        held.resize(100)
        assert reserve.used_bytes == 100
    held.release()
    assert reserve.used_bytes == 0


@pytest.mark.slow
@pytest.mark.parametrize("context", [2048, 131072])
def test_the_smallest_reserve_scores_a_full_context_of_text(context):
    engine = smallest_engine(context, FakeCore(chunk_tokens=8192))
    engine.add_request("r", " three" * (context - 2), SamplingParams(prompt_logprobs=20))
    assert len(drain(engine)[0].prompt_logprobs) == context - 1


@pytest.mark.slow
@pytest.mark.parametrize("context", [8192, 131072])
def test_the_smallest_reserve_serves_256_open_ended_chats(context):
    engine = smallest_engine(context, FakeCore(says("Hello world")))
    for number in range(256):
        engine.add_request(str(number), " two" * 1000, SamplingParams(max_tokens=None))
    engine.step()
    assert engine.stats().running + engine.stats().waiting == 256
    assert [output.outputs[0].text for output in drain(engine)] == ["Hello world"] * 256
    assert engine.reserve.used_bytes == 0


def test_held_requests_keep_their_order_when_others_among_them_are_aborted():
    engine = smallest_engine(4096, FakeCore(max_running=1), scheduling_policy="priority")
    for number in range(30):
        engine.add_request(str(number), "one", SamplingParams(max_tokens=1), priority=-(number % 2))
    engine.abort_request(str(number) for number in range(0, 30, 3))
    assert engine.stats().waiting == 20
    started = [int(output.request_id) for _ in range(20) for output in engine.step()]
    assert started == [number for number in (*range(1, 30, 2), *range(0, 30, 2)) if number % 3]


def test_a_held_request_starts_when_another_is_closed_and_can_itself_be_aborted():
    async def run():
        core = FakeCore(step_seconds=0.001)
        engine = fake_engine(core, max_model_len=2**20, reserve_bytes=40 * MIB)
        first, second, third = [await engine.submit("one", SamplingParams(max_tokens=None), name) for name in "abc"]
        await anext(first)
        await engine.abort("b")
        assert (await anext(second)).outputs[0].finish_reason == "abort"
        assert (engine.stats().waiting, len(core.added)) == (1, 1)
        first.close()
        assert (await anext(third)).outputs[0].token_ids

    asyncio.run(run())


@pytest.mark.parametrize(
    ("flags", "fields", "accepted"),
    [
        ({"max_num_queued_reqs": 5}, {"n": 2}, 2),
        ({"max_num_queued_tokens": 250}, {}, 2),
        ({"max_num_queued_tokens": 50}, {}, 1),
        ({}, {"logprobs": 20, "max_tokens": 8000, "n": 5}, 2),
    ],
)
def test_past_a_bound_requests_are_refused_until_there_is_room(flags, fields, accepted):
    engine, params = smallest_engine(8192, FakeCore(says("one")), **flags), SamplingParams(**fields)
    for _ in range(2):
        for number in range(accepted):
            engine.add_request(str(number), [5] * 100, params)
        with pytest.raises(OverloadedError):
            engine.add_request("one too many", [5] * 100, params)
        assert len(drain(engine)) == accepted


@pytest.mark.parametrize(
    ("fields", "param"),
    [({"n": 100, "logprobs": 20, "max_tokens": 8000}, "logprobs"), ({"n": 1000, "max_tokens": 8000}, "max_tokens")],
)
def test_a_request_that_could_never_fit_names_its_field(fields, param):
    with pytest.raises(InputError, match="of request memory") as caught:
        smallest_engine(8192).add_request("r", "one", SamplingParams(**fields))
    assert caught.value.param == param


@pytest.mark.parametrize("fields", [{}, {"stop": ["xx", "yy"], "n": 3}, {"logprobs": 20, "prompt_logprobs": 20}])
def test_unread_requests_take_no_more_than_their_leases(fields):
    engine = smallest_engine(8192)
    params = SamplingParams(max_tokens=100, output_kind=RequestOutputKind.FINAL_ONLY, **fields)
    tracemalloc.start()
    try:
        for number in range(20):
            engine.add_request(str(number), [300] * 100, params)
        for _ in range(99):
            engine.step()
        taken_bytes = tracemalloc.get_traced_memory()[0]
    finally:
        tracemalloc.stop()
    leased_bytes = engine.reserve.used_bytes + engine._processor.admission.output.used_bytes
    assert 0.3 * leased_bytes < taken_bytes < leased_bytes


@pytest.fixture
def encoded_lengths(monkeypatch):
    lengths, encode = [], byte_level().encode
    monkeypatch.setattr(byte_level(), "encode", lambda text, **how: lengths.append(len(text)) or encode(text, **how))
    return lengths


@pytest.mark.parametrize(("words", "stated"), [(9000, "has 9000 tokens"), (10**7, "has about 10000000 tokens")])
def test_an_overlong_text_is_refused_without_being_encoded_whole(encoded_lengths, words, stated):
    with pytest.raises(InputError, match=f"maximum context length is 8192 tokens.*{stated}"):
        smallest_engine(8192).add_request("r", " two" * words, SamplingParams())
    assert max(encoded_lengths) <= PIECE_CHARS and sum(encoded_lengths) < 400_000


@pytest.mark.parametrize("side", ["left", "right"])
def test_truncation_encodes_only_the_end_that_it_keeps(encoded_lengths, side):
    text = "one" + " two three four" * 10**5 + " ten"
    params = SamplingParams(truncate_prompt_tokens=-1, max_tokens=24)
    handle = asyncio.run(fake_engine().submit(text, params, "r", truncation_side=side))
    assert max(encoded_lengths) < 4 * PIECE_CHARS
    expected = (
        byte_level().encode(text[-15_004:])[-1000:] if side == "left" else byte_level().encode(text[:15_000])[:1000]
    )
    assert handle.prompt_token_ids == expected


def test_tokenize_goes_past_the_context_but_not_past_the_reserve():
    engine = fake_engine(reserve_bytes=33 * MIB)
    tokens = asyncio.run(engine.tokenize(" two" * 5000))
    assert asyncio.run(engine.detokenize(tokens)) == "<s>" + " two" * 5000
    with pytest.raises(InputError, match="prompt is too large"):
        asyncio.run(engine.tokenize(" two" * 10**6))
    assert engine.reserve.used_bytes == 0
