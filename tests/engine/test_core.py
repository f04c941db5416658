"""The whole loop on a tiny model: spilling, streaming and drafting leave its results the same."""

import errno
import functools
import os
import random
from contextlib import closing
from dataclasses import dataclass, field, replace

import numpy as np
import pytest
import torch
from safetensors.numpy import load_file, save_file

from tests.soak.tiny_llama import KV_BYTES_PER_TOKEN, VOCABULARY, write_tiny_llama
from tonnage.core.errors import NumericalError, SpillError
from tonnage.core.files.model_files import ModelFiles
from tonnage.core.options import Options, Speculation
from tonnage.core.sequences import Sampling, SequenceInput
from tonnage.core.sizes import MIB
from tonnage.core.token_mask import mask_of
from tonnage.engine.loop.core import EngineCore
from tonnage.engine.loop.proposers import NgramProposer
from tonnage.kernels.reference.backend import ReferenceBackend
from tonnage.models.registry import load_spec
from tonnage.planner.hardware.detect import detect_hardware
from tonnage.planner.ladder import make_plan
from tonnage.scheduler.drafts import Draft

CONTEXT = 4096
SMALL_POOL = {"kv_cache_memory_bytes": CONTEXT // 16 * KV_BYTES_PER_TOKEN}
WINDOW = {"architectures": ["MistralForCausalLM"], "model_type": "mistral", "sliding_window": 700}
NGRAM = Speculation(num_speculative_tokens=7, prompt_lookup_max=3, prompt_lookup_min=1)
SCORED = Sampling(logprobs=1, prompt_logprobs=0)
BACKENDS = pytest.mark.parametrize("backend", ["cpu", "reference"])


def prompt(length, seed=0):
    return random.Random(seed).choices(range(VOCABULARY), k=length)


@dataclass
class Outcome:
    tokens: list = field(default_factory=list)
    logprobs: list = field(default_factory=list)  # of the prompt, then of the new tokens
    steps: int = 0
    cached_tokens: int = 0
    end: object = None  # the finish reason, or the error


def run(core, *seq_inputs):
    outcomes = {seq_input.seq_id: Outcome() for seq_input in seq_inputs}
    for seq_input in seq_inputs:
        core.add(seq_input)
    while core.has_work():
        outputs = core.step()
        for seq_id in {output.seq_id for output in outputs}:
            outcomes[seq_id].steps += 1
        for output in outputs:
            outcome = outcomes[output.seq_id]
            assert outcome.end is None
            outcome.tokens += [] if output.token is None else [output.token]
            outcome.logprobs += [row.logprob for row in (*output.prompt_logprobs, output.logprobs) if row]
            outcome.cached_tokens, outcome.end = output.cached_tokens, output.error or output.finish_reason
    assert not any(tier.used_bytes for tier in core.stats().tiers)
    return list(outcomes.values())


def assert_same(outcomes, expected, tolerance=2e-3):
    for outcome, other in zip(outcomes, expected, strict=True):
        assert (outcome.tokens, outcome.end) == (other.tokens, other.end)
        assert outcome.logprobs == pytest.approx(other.logprobs, abs=tolerance)


@pytest.fixture(scope="module")
def engine(tmp_path_factory):
    folder = tmp_path_factory.mktemp("core")
    files = ModelFiles.open(str(write_tiny_llama(folder / "model")))

    def start(*, files=files, embedding_resident=True, **settings):
        if settings.get("backend") == "reference":  # it is scheduled as a GPU is
            settings["async_scheduling"] = True
        options = Options(**{"max_num_seqs": 4, "kv_disk_dir": str(folder)} | settings)
        spec = load_spec(files, options)
        plan = make_plan(spec, replace(detect_hardware(options), threads=1), options)
        plan = replace(plan, stages=(replace(plan.stages[0], embedding_resident=embedding_resident),))
        return closing(EngineCore(files, spec, plan, options))

    threads = torch.get_num_threads()
    torch.set_num_threads(1)  # on a busy machine its threads wait for each other, ten times as long as they work
    yield start
    torch.set_num_threads(threads)


@pytest.fixture
def break_disk(monkeypatch):
    """Makes the spill files' reads or writes fail, after so many have passed."""

    def broken(name, code, after=0):
        real, calls = getattr(os, name), iter(range(after))

        def call(fd, buffers, offset):
            if os.fstat(fd).st_nlink == 0 and next(calls, None) is None:
                raise OSError(code, os.strerror(code))
            return real(fd, buffers, offset)

        monkeypatch.setattr(os, name, call)

    return broken


@pytest.fixture(scope="module")
def resident(engine):
    @functools.cache
    def outcomes(backend, windowed, kv_cache_dtype):
        with engine(backend=backend, hf_overrides=WINDOW if windowed else {}, kv_cache_dtype=kv_cache_dtype) as core:
            return run(core, SequenceInput(prompt(CONTEXT - 8), 8, SCORED))

    return outcomes


@pytest.mark.slow
@pytest.mark.parametrize(
    ("backend", "host_bytes", "tiers", "windowed", "kv_cache_dtype"),
    [
        ("cpu", 0, {"disk"}, False, None),
        ("cpu", 5 * MIB, {"host"}, False, None),
        ("cpu", MIB, {"host", "disk"}, False, None),
        ("cpu", 0, {"disk"}, True, None),
        ("cpu", 0, {"disk"}, False, "int8"),
        ("cpu", 0, {"disk"}, False, "fp8_e4m3"),
        ("reference", MIB, {"host", "disk"}, False, None),
        ("reference", 0, {"disk"}, True, None),
        ("reference", 0, {"disk"}, True, "int8"),
    ],
)
def test_a_pool_of_a_sixteenth_gives_the_resident_logprobs(
    engine, resident, backend, host_bytes, tiers, windowed, kv_cache_dtype
):
    settings = {"hf_overrides": WINDOW if windowed else {}, "kv_cache_dtype": kv_cache_dtype, **SMALL_POOL}
    with engine(backend=backend, kv_host_bytes=host_bytes, **settings) as core:
        outcomes = run(core, SequenceInput(prompt(CONTEXT - 8), 8, SCORED))
        stats = core.stats()
    assert {tier.name for tier in stats.tiers if tier.cached_bytes} == {"device", *tiers}
    assert stats.spill_read_bytes_total > stats.spill_written_bytes_total > 0
    assert len(outcomes[0].logprobs) == CONTEXT - 1
    # A last bit of difference in one layer can round the next layer's key the other way.
    assert_same(outcomes, resident(backend, windowed, kv_cache_dtype), 0.05 if kv_cache_dtype else 2e-3)


@pytest.mark.slow
@pytest.mark.parametrize("windowed", [False, True])
def test_the_back_ends_agree(resident, windowed):
    assert_same(resident("cpu", windowed, None), resident("reference", windowed, None), 0.01)


@pytest.mark.slow
@BACKENDS
def test_a_crowd_on_a_small_pool_gets_what_each_would_alone(engine, backend):
    lengths = (90, 900, 60, 240, 90, 600)
    seq_inputs = [
        SequenceInput(prompt(size, n % 3), 50, SCORED if n % 2 else Sampling(logprobs=0))
        for n, size in enumerate(lengths)
    ]
    with engine(backend=backend, enable_prefix_caching=False, max_num_seqs=1) as core:
        alone = run(core, *seq_inputs)
    with engine(backend=backend, kv_host_bytes=MIB // 4, **SMALL_POOL) as core:
        assert_same(run(core, *seq_inputs), alone)
        assert core.stats().preemptions_total


def test_an_evicted_conversation_goes_on_from_the_disk(engine):
    turn = SequenceInput(prompt(220), 8, Sampling(logprobs=0))
    with engine(**SMALL_POOL) as core:
        first = run(core, turn)
        run(core, SequenceInput(prompt(250, seed=1), 1))
        again = run(core, turn)
        assert again[0].cached_tokens == 192 and core.stats().spill_read_bytes_total >= 192 * KV_BYTES_PER_TOKEN
    assert_same(again, first)


def test_a_sequence_of_no_new_tokens_only_scores_its_prompt(engine):
    with engine(max_num_batched_tokens=64) as core:
        long, single = run(core, SequenceInput(prompt(200), 0, SCORED), SequenceInput([5], 0, SCORED))
    assert (len(long.logprobs), long.tokens, long.end) == (199, [], "length")
    assert (single.logprobs, single.tokens, single.end) == ([], [], "length")


@pytest.mark.slow
@BACKENDS
@pytest.mark.parametrize(
    "settings",
    [
        {"offload_weight_bytes": 1},
        {"offload_weight_bytes": 100 * MIB, "embedding_resident": False, **SMALL_POOL},
        {"embedding_resident": False},
    ],
)
def test_weights_off_the_device_give_the_resident_results(engine, backend, settings):
    seq_inputs = SequenceInput(prompt(600), 10, SCORED), SequenceInput(prompt(20, seed=1), 10, SCORED)
    with engine(backend=backend) as core:
        expected = run(core, *seq_inputs)
    with engine(backend=backend, **settings) as core:
        assert_same(run(core, *seq_inputs), expected)
        assert bool(core.stats().weight_read_bytes_total) == ("offload_weight_bytes" in settings)


@pytest.mark.parametrize(
    ("call", "code", "after"), [("pwritev", errno.ENOSPC, 0), ("pwritev", errno.ENOSPC, 5), ("preadv", errno.EIO, 5)]
)
def test_a_failing_disk_fails_the_spilled_request_alone(engine, break_disk, monkeypatch, call, code, after):
    long, short = (
        SequenceInput(prompt(1500), 5, Sampling(logprobs=0)),
        SequenceInput(prompt(40, seed=1), 100, Sampling(logprobs=0)),
    )
    with engine() as core:
        expected = run(core, long, short)
    with engine(**SMALL_POOL) as core:
        break_disk(call, code, after)
        failed, unharmed = run(core, long, short)
        assert isinstance(failed.end, SpillError) and os.strerror(code) in str(failed.end)
        assert_same([unharmed], expected[1:])
        monkeypatch.undo()
        assert_same(run(core, long, short), expected)


def test_a_full_disk_costs_resident_requests_only_their_cache_and_is_logged_once(engine, break_disk, monkeypatch):
    seq_inputs, warnings = [SequenceInput(prompt(200, seed % 2), 5, Sampling(logprobs=0)) for seed in range(4)], []
    monkeypatch.setattr("tonnage.engine.loop.core.logger.warning", lambda *words: warnings.append(words))
    with engine(**SMALL_POOL) as core:
        break_disk("pwritev", errno.ENOSPC)
        outcomes = [run(core, seq_input)[0] for seq_input in seq_inputs]
    assert_same(outcomes[2:], outcomes[:2])
    assert outcomes[0].end == "length" and len(warnings) == 1


def test_a_streamed_layer_that_cannot_be_read_fails_the_step_and_no_more(engine, break_disk, monkeypatch):
    seq_input = SequenceInput(prompt(50), 5, Sampling(logprobs=0))
    with engine(offload_weight_bytes=100 * MIB) as core:
        expected = run(core, seq_input)
        break_disk("preadv", errno.EIO)
        assert isinstance(run(core, seq_input)[0].end, SpillError)
        monkeypatch.undo()
        assert_same(run(core, seq_input), expected)


FEW = {"allowed_token_ids": [3, 4, 5], "logit_bias": {3: 3.0}, "logprobs": 1}  # so that the text repeats itself


@pytest.mark.slow
@pytest.mark.parametrize(
    ("settings", "length"), [({}, 90), (SMALL_POOL, 600), ({"backend": "reference", **SMALL_POOL}, 230)]
)
@pytest.mark.parametrize(
    "sampling",
    [
        Sampling(**FEW),
        Sampling(**FEW, temperature=1.0, seed=1),
        Sampling(**FEW, frequency_penalty=0.1, presence_penalty=0.5, repetition_penalty=1.1),
        Sampling(**FEW, bad_words=[[3] * 12]),
        Sampling(**FEW | {"logit_bias": {3: 9.0, 4: 20.0}}, stop_token_ids=frozenset({4}), min_tokens=45),
    ],
    ids=["greedy", "sampled", "penalties", "bad words", "min tokens"],
)
def test_drafts_save_steps_and_change_no_token(engine, settings, length, sampling):
    seq_input = SequenceInput(prompt(length), 70, sampling)
    with engine(**settings) as core:
        plain = run(core, seq_input)
    with engine(speculation=NGRAM, **settings) as core:
        drafted = run(core, seq_input)
    assert_same(drafted, plain)
    assert drafted[0].steps < plain[0].steps - 3


def test_a_stop_token_among_accepted_drafts_ends_the_sequence_there(engine, monkeypatch):
    with engine() as core:
        tokens = run(core, SequenceInput(prompt(30), 12))[0].tokens
    monkeypatch.setattr(NgramProposer, "propose", lambda _, seqs: dict.fromkeys(seqs, Draft(tokens[1:], 1.0)))
    with engine(speculation=NGRAM) as core:
        (outcome,) = run(core, SequenceInput(prompt(30), 20, Sampling(stop_token_ids=frozenset({tokens[5]}))))
    assert (outcome.tokens, outcome.end, outcome.steps) == (tokens[:6], "stop", 2)


@pytest.mark.slow
def test_a_step_that_runs_ahead_is_fed_its_tokens_and_changes_none(engine, monkeypatch):
    """The reference back end runs ahead as a GPU does. Requests stop, and one is preempted, with their steps open."""
    stops = frozenset(range(0, VOCABULARY, 40))
    samplings = [Sampling(temperature=1.0, seed=seed, stop_token_ids=stops, min_tokens=35) for seed in range(5)]
    seq_inputs = [SequenceInput(prompt(30 + 9 * seed, seed), 90, sampling) for seed, sampling in enumerate(samplings)]
    with engine(dtype="fp32") as core:
        expected = run(core, *seq_inputs)
    fed, feed = [], ReferenceBackend.feed
    monkeypatch.setattr(ReferenceBackend, "feed", lambda *arguments: fed.append(feed(*arguments)))
    with engine(
        backend="reference", device="cpu", dtype="fp32", kv_cache_memory_bytes=640 * KV_BYTES_PER_TOKEN
    ) as core:
        outcomes = run(core, *seq_inputs)
        assert core.stats().preemptions_total
    assert_same(outcomes, expected)
    assert "stop" in {outcome.end for outcome in outcomes} and len(fed) >= max(each.steps for each in outcomes)


@pytest.mark.parametrize("embedding_resident", [True, False])
def test_steps_run_ahead_of_samplers_that_read_the_output(engine, monkeypatch, embedding_resident):
    """Each step is fed its tokens and sampled late. Requests stop, and one is preempted, with their steps open."""

    def seq_inputs():
        samplings = [
            Sampling(constraint=Round()),
            Sampling(**FEW, frequency_penalty=0.7, repetition_penalty=1.3),
            Sampling(**FEW, temperature=1.0, bad_words=[[3, 3]]),
            Sampling(temperature=1.0, presence_penalty=1.0, stop_token_ids=frozenset(range(0, VOCABULARY, 9))),
        ]
        return [SequenceInput(prompt(120, seed), 14, sampling) for seed, sampling in enumerate(samplings)]

    with engine(dtype="fp32") as core:
        expected = run(core, *seq_inputs())
    fed, feed = [], ReferenceBackend.feed
    monkeypatch.setattr(ReferenceBackend, "feed", lambda *arguments: fed.append(feed(*arguments)))
    settings = {"backend": "reference", "device": "cpu", "kv_cache_memory_bytes": 544 * KV_BYTES_PER_TOKEN}
    with engine(dtype="fp32", embedding_resident=embedding_resident, **settings) as core:
        outcomes = run(core, *seq_inputs())
        assert core.stats().preemptions_total
    assert_same(outcomes, expected)
    assert "stop" in {outcome.end for outcome in outcomes} and len(fed) >= 13


class Round:
    """Allows the tokens 0, 1, 2, 0 and so on, which a proposer would soon guess."""

    next_token = 0

    def mask(self):
        return mask_of([self.next_token])

    def accept(self, token):
        self.next_token = (token + 1) % 3

    def close(self):
        pass


@pytest.mark.parametrize("settings", [{"speculation": NGRAM}, {"backend": "reference"}], ids=["drafts", "runs ahead"])
def test_a_constraint_knows_each_token_before_the_next_is_drawn(engine, settings):
    with engine(**settings) as core:
        outcome, _ = run(
            core, SequenceInput(prompt(20), 18, Sampling(constraint=Round())), SequenceInput(prompt(20, seed=1), 18)
        )
    assert outcome.tokens == [0, 1, 2] * 6


def test_an_aborted_sequence_gets_nothing_from_the_step_that_was_open(engine):
    kept, aborted = SequenceInput(prompt(20), 10), SequenceInput(prompt(20, seed=1), 10)
    with engine(backend="reference", device="cpu") as core:
        (expected,) = run(core, kept)
        core.add(aborted)
        assert [output.seq_id for output in core.step()] == [aborted.seq_id]
        core.abort(aborted.seq_id)
        assert_same(run(core, kept), [expected])


def with_a_nan(folder, tensor, row):
    path = write_tiny_llama(folder) / "model.safetensors"
    tensors = load_file(path)
    tensors[f"{tensor}.weight"][row, 0] = np.nan
    save_file(tensors, path)
    return ModelFiles.open(str(folder))


@pytest.mark.parametrize("settings", [{}, {"backend": "reference"}, {"kv_cache_dtype": "int8"}], ids=str)
def test_a_nan_fails_its_own_request_and_leaves_nothing_in_the_cache(engine, tmp_path, settings):
    innocent = [token for token in prompt(80) if token != 7]
    other, later = (
        SequenceInput(innocent[::-1], 5, Sampling(logprobs=0)),
        SequenceInput(innocent, 5, Sampling(logprobs=0)),
    )
    with engine(**settings) as core:
        expected = run(core, other) + run(core, later)
    with engine(files=with_a_nan(tmp_path, "model.embed_tokens", 7), **settings) as core:
        broken, beside = run(core, SequenceInput([*innocent[:64], 7, 1], 5, Sampling(allowed_token_ids=[3])), other)
        assert isinstance(broken.end, NumericalError) and "NaN" in str(broken.end) and not broken.tokens
        assert_same([beside, *run(core, later)], expected)


@pytest.mark.parametrize(
    "settings",
    [{}, {"backend": "reference"}, {"kv_cache_dtype": "fp8_e4m3"}, {"quantization": "int8"}, {"quantization": "int4"}],
    ids=str,
)
@pytest.mark.parametrize("tensor", ["self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj", "mlp.gate_proj"])
def test_no_kernel_hides_a_nan(engine, tmp_path, settings, tensor):
    with engine(files=with_a_nan(tmp_path, f"model.layers.1.{tensor}", 0), **settings) as core:
        assert isinstance(run(core, SequenceInput(prompt(5), 1))[0].end, NumericalError)


def test_a_checkpoint_that_is_overwritten_under_its_embedding_fails_requests(engine, tmp_path):
    files = ModelFiles.open(str(write_tiny_llama(tmp_path / "model")))
    with engine(files=files, embedding_resident=False) as core:
        (path := files.weight_paths()[0]).write_bytes(path.read_bytes()[:-8] + bytes(8))
        core.add(SequenceInput([1, 2, 3], 1))
        assert "was overwritten" in str(core.step()[0].error)
