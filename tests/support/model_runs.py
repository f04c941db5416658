"""Drives a tiny model through the engine's loop, and measures how far its logprobs are from the reference's.

model = build("mixtral", tmp_path)
assert largest_error(model, generate(model.folder, backend="reference").sequences) < TOLERANCE
"""

import random
from contextlib import closing
from dataclasses import dataclass, field
from typing import NamedTuple

from tonnage.core.files.model_files import ModelFiles
from tonnage.core.options import Options
from tonnage.core.sequences import EngineStats, Sampling, SequenceInput
from tonnage.engine.loop.core import EngineCore
from tonnage.engine.startup.draft_model import with_draft_model
from tonnage.models.registry import load_spec
from tonnage.planner.candidate import min_pool_pages
from tonnage.planner.hardware.detect import detect_hardware
from tonnage.planner.ladder import make_plan

TOLERANCE = 1e-3  # of a logprob, with fp32 weights and cache
CHUNK_TOKENS = 48  # not a multiple of a page
PROMPT_LENGTHS = (1, 51, 29, 600)  # the third enters a new page while it decodes; the last outgrows the smallest pool
NEW_TOKENS = 6
FEW_TOKENS = 3  # for Triton's interpreter, where a step takes most of a second
SCORING = Sampling(logprobs=5, prompt_logprobs=5)


@dataclass
class Sequence:
    prompt: list[int]
    new_tokens: int
    scores: list = field(default_factory=list)  # TokenLogprobs, for every token after the first


class Run(NamedTuple):
    sequences: list[Sequence]
    stats: EngineStats


def prepare(folder, **options):
    """What EngineCore takes. The reference back end is scheduled as a GPU is, so that this is tested without one."""
    if options.get("backend") == "reference":
        options.setdefault("async_scheduling", True)
        options["device"] = "cpu"
    options = Options(
        **{"max_num_batched_tokens": CHUNK_TOKENS, "max_num_seqs": 4, "language_model_only": True, **options}
    )
    files = ModelFiles.open(str(folder))
    spec = with_draft_model(load_spec(files, options), files, options)
    return files, spec, make_plan(spec, detect_hardware(options), options), options


def spilling(folder, **options):
    """`options`, with the smallest pool and a tier in RAM behind it."""
    plan = prepare(folder, **options)[2]
    pool_bytes = max(stage.cache.page_bytes for stage in plan.stages) * min_pool_pages(plan.cache)
    return {
        "kv_cache_memory_bytes": pool_bytes,
        "kv_host_bytes": 16 * plan.parallel.ranks * pool_bytes,
        "kv_disk_bytes": 0,
        **options,
    }


def generate(folder, lengths=PROMPT_LENGTHS, sampling=SCORING, new_tokens=NEW_TOKENS, **options):
    files, spec, plan, options = prepare(folder, **options)
    with closing(EngineCore(files, spec, plan, options)) as core:
        return run_batch(core, spec.vocab_size, lengths, sampling, new_tokens)


def run_batch(core, vocabulary, lengths=PROMPT_LENGTHS, sampling=SCORING, new_tokens=NEW_TOKENS):
    """Random prompts, all at once, so that steps mix prefill and decode."""
    draw = random.Random(0)
    prompts = [draw.choices(range(vocabulary), k=length) for length in lengths]
    return run_sequences(core, [SequenceInput(prompt, new_tokens, sampling) for prompt in prompts])


def run_sequences(core, seq_inputs):
    sequences = {seq_input.seq_id: Sequence(seq_input.prompt, seq_input.max_tokens) for seq_input in seq_inputs}
    for seq_input in seq_inputs:
        core.add(seq_input)
    while core.has_work():
        for output in core.step():
            assert output.error is None
            sequences[output.seq_id].scores += [*output.prompt_logprobs, *filter(None, [output.logprobs])]
    return Run(list(sequences.values()), core.stats())


def largest_error(model, sequences):
    """Over every prompt position and new token: of the token itself, and of the five likeliest."""
    errors = []
    for sequence in sequences:
        prompt, scores = sequence.prompt, sequence.scores
        tokens = [prompt[0], *(score.token for score in scores)]
        assert tokens[: len(prompt)] == prompt and len(tokens) == len(prompt) + sequence.new_tokens
        for row, score in zip(model.logprobs(tokens[:-1], len(prompt)).tolist(), scores, strict=True):
            pairs = [(score.token, score.logprob), *zip(score.top_tokens, score.top_logprobs, strict=True)]
            errors += [abs(row[token] - logprob) for token, logprob in pairs]
            errors.append(abs(max(row) - score.top_logprobs[0]))
    assert all(error == error for error in errors), "a logprob is NaN"
    return max(errors)


def assert_same_scores(run, expected, tolerance=TOLERANCE):
    for sequence, other in zip(run.sequences, expected.sequences, strict=True):
        assert [score.token for score in sequence.scores] == [score.token for score in other.scores]
        assert all(abs(a.logprob - b.logprob) < tolerance for a, b in zip(sequence.scores, other.scores, strict=True))


def layout(tensor, pipeline):
    return {"tensor_parallel_size": tensor, "pipeline_parallel_size": pipeline}
