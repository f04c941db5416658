"""The Python API on a pooling model."""

import asyncio

import numpy as np
import pytest

from tests.support.fake_core import CLASSIFIER, CROSS_ENCODER, EMBEDDER, FakeCore, fake_engine, fake_model, states_of
from tests.support.tiny_tokenizer import BOS, byte_level, tokens_of
from tonnage import LLM, EngineArgs, InputError, LLMEngine, PoolingParams, SamplingParams, TonnageError

TEXTS = ["one two three", "Hello world", "the lazy dog"]


@pytest.fixture
def llm_of(monkeypatch):
    def make(pooler, core=None, **flags):
        monkeypatch.setattr(
            "tonnage.engine.startup.load.prepare_model", lambda _: fake_model(core, pooler=pooler, **flags)
        )
        return LLM("fake")

    return make


def embedding(text, dimensions=None):
    mean = states_of([BOS, *tokens_of(text)]).mean(0)[:dimensions]
    return mean / np.linalg.norm(mean)


def test_embed_takes_more_prompts_than_the_queue_holds(llm_of):
    outputs = llm_of(EMBEDDER, max_num_queued_reqs=4).embed(TEXTS * 10)
    for output, text in zip(outputs, TEXTS * 10, strict=True):
        assert output.outputs.embedding == pytest.approx(embedding(text), abs=1e-6)
        assert output.prompt_token_ids == [BOS, *tokens_of(text)] and output.finished


def test_parameters_may_differ_by_prompt(llm_of):
    llm = llm_of(EMBEDDER)
    short, cut = llm.embed(
        TEXTS[:2], pooling_params=[PoolingParams(dimensions=4), PoolingParams(truncate_prompt_tokens=2)]
    )
    assert short.outputs.embedding == pytest.approx(embedding(TEXTS[0], 4), abs=1e-6)
    assert cut.outputs.embedding == pytest.approx(embedding("Hello"), abs=1e-6)
    for keywords in ({"truncate_prompt_tokens": 2}, {"tokenization_kwargs": {"truncation": True, "max_length": 2}}):
        assert llm.embed(TEXTS[1], **keywords)[0].outputs == cut.outputs
    assert llm.encode([5, 6, 7], pooling_task="token_embed")[0].outputs.data.shape == (3, 16)


def test_classify_and_score(llm_of):
    odds = np.exp(states_of([BOS, *tokens_of("Hello")]).mean(0)[:3])
    assert llm_of(CLASSIFIER).classify("Hello")[0].outputs.probs == pytest.approx(odds / odds.sum())
    cosines = [output.outputs.score for output in llm_of(EMBEDDER).score("Hello", TEXTS)]
    assert cosines == pytest.approx([embedding("Hello") @ embedding(text) for text in TEXTS], abs=1e-6)
    (output,) = llm_of(CROSS_ENCODER).score("one", "Hello", pooling_params=PoolingParams(use_activation=False))
    assert output.prompt_token_ids == byte_level().backend.encode("one", "Hello").ids
    assert output.outputs.score == pytest.approx(states_of(output.prompt_token_ids).mean(0)[0])


@pytest.mark.parametrize(
    ("pooler", "call", "kind"),
    [
        (None, lambda llm: llm.embed("a"), "LLM.embed needs an embedding model"),
        (None, lambda llm: llm.encode("a"), "--runner pooling"),
        (None, lambda llm: llm.llm_engine.add_request("0", "a", PoolingParams()), "needs an embedding or"),
        (EMBEDDER, lambda llm: llm.generate("a"), "needs a model that generates text"),
        (EMBEDDER, lambda llm: llm.chat([{"role": "user", "content": "a"}]), "needs a model that generates text"),
        (EMBEDDER, lambda llm: llm.llm_engine.add_request("0", "a", SamplingParams()), "generates text"),
        (EMBEDDER, lambda llm: llm.classify("a"), "needs a classification model"),
        (CLASSIFIER, lambda llm: llm.score("a", "b"), "needs a cross-encoder"),
    ],
)
def test_a_call_names_the_kind_of_model_that_it_needs(llm_of, pooler, call, kind):
    with pytest.raises(InputError, match=kind):
        call(llm_of(pooler))


def test_a_result_that_is_not_finite_fails_its_request_alone(monkeypatch):
    monkeypatch.setattr("tests.support.fake_core.states_of", lambda ids: states_of(ids) * (np.nan if 9 in ids else 1))
    engine = LLMEngine(fake_model(pooler=EMBEDDER))
    engine.add_request("bad", [9], PoolingParams())
    engine.add_request("good", [8], PoolingParams())
    with pytest.raises(TonnageError, match="not a finite number"):
        engine.step()
    assert [output.request_id for output in engine.step()] == ["good"] and not engine.reserve.used_bytes


def test_async_encode_yields_one_output_or_none_if_aborted():
    engine = fake_engine(core := FakeCore(), pooler=EMBEDDER)

    async def outputs(request_id):
        return [output async for output in engine.encode("Hello", PoolingParams(), request_id)]

    async def main():
        (output,) = await outputs("whole")
        assert output.outputs.data == pytest.approx(embedding("Hello"), abs=1e-6)
        assert await engine.get_supported_tasks() == ("embed", "token_embed", "score")
        core.gate.clear()
        task = asyncio.create_task(outputs("dropped"))
        await asyncio.sleep(0)
        await engine.abort("dropped")
        assert await task == []

    asyncio.run(main())
    engine.shutdown()


def test_the_old_and_new_flags_mean_the_same_and_may_not_disagree():
    def task(**flags):
        return EngineArgs("m", **flags).to_options().task

    assert task(task="embedding") == task(convert="embed") == task(runner="pooling", convert="embed") == "embed"
    assert (task(convert="none"), task(runner="pooling", convert="none")) == ("auto", "pool")
    with pytest.raises(InputError, match="--runner generate and --convert embed"):
        task(runner="generate", convert="embed")
