"""A draft model in the whole engine, on tiny models. It changes the number of steps, and nothing else."""

import functools
import json
import math
import random
import shutil
from collections import defaultdict
from contextlib import closing

import pytest

from tests.engine.test_core import Round, assert_same, run
from tests.support.model_runs import layout, prepare, spilling
from tests.support.planning import save_config
from tests.support.server_process import ServerProcess
from tests.support.tiny_models import VOCABULARY, build
from tests.support.tiny_tokenizer import sentencepiece
from tonnage import LLM, InputError, SamplingParams, plan
from tonnage.core.options import DraftModel
from tonnage.core.sequences import Sampling, SequenceInput
from tonnage.engine.loop.core import EngineCore
from tonnage.engine.loop.draft_proposer import DraftModelProposer


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    return functools.cache(lambda name, **settings: build(name, tmp_path_factory.mktemp(name), **settings).folder)


@pytest.fixture(autouse=True)
def slow_target(monkeypatch):
    """Every step of the served model seems to take an hour, so drafts always pay, however busy the machine is."""
    record_step = DraftModelProposer.record_step
    monkeypatch.setattr(DraftModelProposer, "record_step", lambda self, step, _: record_step(self, step, 3600))


@pytest.fixture
def proposed(monkeypatch):
    """Each sequence's drafts, as (how many tokens it had generated, the draft)."""
    drafts, propose = defaultdict(list), DraftModelProposer.propose

    def spy(self, seqs):
        result = propose(self, seqs)
        for seq, draft in result.items():
            drafts[seq.input.seq_id].append((len(seq.tokens) - len(seq.input.prompt), draft.tokens))
        return result

    monkeypatch.setattr(DraftModelProposer, "propose", spy)
    return drafts


def prompt(length, seed=0):
    return random.Random(seed).choices(range(VOCABULARY), k=length)


def engine(folder, draft=None, max_model_len=None, quantization=None, **options):
    speculation = draft and DraftModel(str(draft), 5, max_model_len, quantization)
    return closing(EngineCore(*prepare(folder, speculation=speculation, **options)))


def mixed_requests(length=40):
    samplings = [
        Sampling(logprobs=0),
        Sampling(logprobs=0, temperature=0.5, top_p=0.9, seed=1),
        Sampling(logprobs=0, frequency_penalty=0.7, logit_bias={3: 2.0}, allowed_token_ids=range(300)),
        Sampling(constraint=Round()),
    ]
    return [SequenceInput(prompt(length + 9 * seed, seed), 40, each) for seed, each in enumerate(samplings)]


def compare(folder, draft, requests=mixed_requests, **options):
    """Returns the statistics with the draft model."""
    with engine(folder) as core:
        expected = run(core, *requests())
    with engine(folder, draft, **options) as core:
        assert_same(run(core, *requests()), expected)
        return core.stats()


@pytest.mark.parametrize(
    ("name", "options"),
    [("llama", {}), ("llama", {"offload_weight_bytes": 1 << 30}), ("qwen3_5", {}), ("llama", {"backend": "reference"})],
    ids=["resident", "streamed", "hybrid", "runs ahead"],
)
@pytest.mark.slow
def test_a_batch_gives_the_same_tokens_with_drafts_that_are_often_wrong(tiny, name, options):
    drafted = compare(tiny(name), tiny(name), quantization="int4", **options).drafted
    assert 20 < drafted.accepted_tokens < drafted.tokens - 20


def test_preempted_and_spilled_sequences_give_the_same_tokens(tiny):
    def requests():
        return [*mixed_requests(70), SequenceInput(prompt(400), 30)]

    stats = compare(tiny("llama"), tiny("llama"), requests, **spilling(tiny("llama")))
    assert stats.preemptions_total and stats.spill_read_bytes_total and stats.drafted.accepted_tokens > 60


@pytest.mark.parametrize("name", ["llama", "gemma2", "qwen3_5"])
def test_the_draft_model_sees_the_real_tokens_after_a_rejection_and_from_its_prefix_cache(tiny, proposed, name):
    """It is the served model itself, so a guess that follows real tokens must be their likeliest successor."""
    sampling = Sampling(temperature=0.4, logprobs=1)
    with engine(tiny(name), tiny(name)) as core:
        for turn in range(2):
            seq_input, outputs = SequenceInput(prompt(150) + prompt(9, turn + 1), 60, sampling), []
            core.add(seq_input)
            while core.has_work():
                outputs += [output for output in core.step() if output.token is not None]
            checked = 0
            for generated, tokens in proposed[seq_input.seq_id]:
                for guess, output in zip(tokens, outputs[generated:], strict=False):
                    assert guess == output.logprobs.top_tokens[0]
                    checked += 1
                    if guess != output.token:
                        break
            assert checked > 20
        assert core.stats().drafted.accepted_tokens < core.stats().drafted.tokens - 10


def test_sampling_accepts_a_draft_exactly_as_often_as_the_model_would_choose_it(tiny, proposed):
    """At temperature 1, with the probabilities that the served model reports."""
    seq_inputs = [SequenceInput(prompt(5), 60, Sampling(temperature=1.0, seed=seed, logprobs=1)) for seed in range(12)]
    outputs = defaultdict(list)
    with engine(tiny("llama"), tiny("llama")) as core:
        for seq_input in seq_inputs:
            core.add(seq_input)
        while core.has_work():
            for output in core.step():
                outputs[output.seq_id] += [output.logprobs] if output.logprobs else []
    firsts = [(outputs[seq_id][at], tokens[0]) for seq_id, drafts in proposed.items() for at, tokens in drafts]
    chances = [math.exp(result.top_logprobs[0]) for result, _ in firsts]
    accepted = sum(result.token == guess for result, guess in firsts)
    deviation = math.sqrt(sum(chance * (1 - chance) for chance in chances))
    assert len(firsts) > 300 and abs(accepted - sum(chances)) < 3.5 * deviation < sum(chances) / 2


def test_a_sequence_that_outgrows_the_draft_models_context_still_gets_drafts(tiny, proposed):
    sampling = Sampling(allowed_token_ids=[3, 4])
    stats = compare(tiny("llama"), tiny("llama"), lambda: [SequenceInput(prompt(50), 150, sampling)], max_model_len=64)
    [drafts] = proposed.values()
    assert stats.drafted.accepted_tokens and drafts[-1][0] > 130


@pytest.mark.parametrize(("target", "draft"), [(VOCABULARY, VOCABULARY + 200), (VOCABULARY + 200, VOCABULARY)])
def test_one_vocabulary_may_be_padded_to_two_sizes(tiny, target, draft):
    def requests():
        sampling = Sampling(logit_bias={target - 1: 3.0}, repetition_penalty=1.2)
        return [SequenceInput([target - 1, *prompt(20)], 40, sampling)]

    assert compare(tiny("llama", vocab_size=target), tiny("llama", vocab_size=draft), requests).drafted.tokens


@pytest.mark.slow
def test_the_first_of_several_ranks_runs_the_draft_model_between_open_steps(tiny):
    stats = compare(tiny("llama"), tiny("llama"), **layout(1, 2))
    assert stats.drafted.accepted_tokens > 40


@pytest.mark.slow
def test_a_server_drafts_in_its_loops_process(tiny, monkeypatch):
    monkeypatch.setenv("TONNAGE_ENGINE_LOOP", "process")
    config = json.dumps({"method": "draft_model", "model": str(tiny("llama"))})
    with ServerProcess(tiny("llama"), "--speculative-config", config) as server:
        client = server.client()
        body = {"prompt": "one two", "max_tokens": 20, "temperature": 0, "ignore_eos": True}
        assert client.json("/v1/completions", body)["usage"]["completion_tokens"] == 20
        assert client.json("/memory")["plan"]["devices"][0]["items"]["draft_model"]
        assert "vllm:spec_decode_num_accepted_tokens_total" in client.request("/metrics").content.decode()


def test_another_vocabulary_is_refused_by_name(tiny, tmp_path):
    def refusal(draft):
        with pytest.raises(InputError, match="the draft model") as error:
            LLM(str(tiny("llama")), speculative_config={"model": str(draft)})
        return str(error.value)

    assert "it has 32,000 tokens, not 384" in refusal(save_config(tmp_path / "larger"))
    assert "it has 400 tokens, not 384" in refusal(save_config(tmp_path / "no tokenizer", vocab_size=400))
    other = shutil.copytree(tiny("llama"), tmp_path / "other")
    sentencepiece().backend.save(str(other / "tokenizer.json"))
    assert "another vocabulary" in refusal(other) and "its token 3 is '<0x00>', not '!'" in refusal(other)
    assert "cannot be read: there is no folder" in refusal(tmp_path / "absent")


def test_a_draft_architecture_that_is_lacking_is_left_out(tiny, tmp_path, caplog):
    config = {"model": save_config(tmp_path, "MedusaModel", vocab_size=VOCABULARY)}
    llm = LLM(str(tiny("llama")), speculative_config=config, max_num_seqs=2)
    assert len(llm.generate("one", SamplingParams(max_tokens=3, ignore_eos=True))[0].outputs[0].token_ids) == 3
    assert "lacks the architecture of the draft model" in caplog.text


def test_the_draft_model_takes_its_memory_from_the_first_devices_pool(tmp_path):
    target = save_config(tmp_path / "target")
    draft = {"model": save_config(tmp_path / "draft", num_hidden_layers=2)}
    for flags in ({"gpu": "4090"}, {"gpu": "4090", "gpu_count": 2, "tensor_parallel_size": 2}):
        plain, drafting = plan(target, **flags), plan(target, **flags, speculative_config=draft)
        first, *others = (device["items"] for device in drafting["devices"])
        buffers = drafting["draft"]["buffers"]
        assert first["draft_model"] > sum(buffers.values()) > buffers["weights"] > 2 * 0.69e9
        assert not any("draft_model" in items for items in others)
        assert first["kv_cache"] < plain["devices"][0]["items"]["kv_cache"] - sum(buffers.values())
        assert (drafting["draft"]["max_model_len"], drafting["draft"]["pool_tokens"]) == (4096, 7 * 4096)
    assert (
        "for the draft model" in plan(target, gpu="4090", gpu_memory_limit="3GiB", speculative_config=draft)["refusal"]
    )
