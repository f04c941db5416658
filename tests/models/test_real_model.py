"""SmolLM2-135M in bf16, on each build of the kernels, against transformers in fp32."""

from contextlib import closing

import numpy as np
import pytest
import torch
import transformers

from tests.support.kernel_rig import BUILDS
from tests.support.model_runs import prepare
from tonnage.core.sequences import Sampling, SequenceInput
from tonnage.engine.loop.core import EngineCore
from tonnage.kernels.cpu import builds

pytestmark = pytest.mark.slow

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TEXT = (
    "A lighthouse is a tower with a bright lamp at the top, built where ships might run onto rocks. Its keeper once "
    "climbed the stairs each evening to trim the wick, and wrote the weather in a book. Today most lighthouses are"
)


@pytest.fixture(scope="module")
def reference():
    tokens = transformers.AutoTokenizer.from_pretrained(MODEL).encode(TEXT)
    model = transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    with torch.no_grad():
        return tokens, model(torch.tensor([tokens])).logits[0].log_softmax(-1).numpy()


def engine(**options):
    return closing(EngineCore(*prepare(MODEL, max_model_len=512, **options)))


def run(core, *seq_inputs):
    """The updates of the first sequence."""
    for seq_input in seq_inputs:
        core.add(seq_input)
    outputs = []
    while core.has_work():
        outputs += [output for output in core.step() if output.seq_id == seq_inputs[0].seq_id]
    return outputs


@pytest.mark.parametrize("build", [build for build in BUILDS if build != "emulated"])
def test_logprobs_agree_within_bf16_rounding(reference, build, monkeypatch):
    tokens, expected = reference
    monkeypatch.setattr(builds, "runnable_builds", lambda: [build])
    monkeypatch.delenv("TONNAGE_CPU_ISA", raising=False)
    with engine() as core:
        scores = [
            s for u in run(core, SequenceInput(tokens, 0, Sampling(prompt_logprobs=10))) for s in u.prompt_logprobs
        ]
    errors = [abs(row[score.top_tokens] - score.top_logprobs) for row, score in zip(expected[:-1], scores, strict=True)]
    assert np.mean(errors) < 0.03 and np.max(errors) < 0.25


def test_greedy_output_is_the_same_alone_batched_chunked_and_cached(reference):
    tokens, _ = reference

    def text(core, *others):
        outputs = run(core, SequenceInput(tokens, 16), *others)
        return [output.token for output in outputs if output.token is not None], outputs[-1].cached_tokens

    with engine(max_num_batched_tokens=512) as core:
        (alone, _), (cached, cached_tokens) = text(core), text(core)
    with engine(max_num_batched_tokens=7, enable_prefix_caching=False) as core:
        (chunked, _), (batched, _) = (
            text(core),
            text(core, SequenceInput(tokens[5:], 20), SequenceInput(tokens[:3], 20)),
        )
    assert len(alone) == 16 and cached_tokens == 32 and alone == cached == chunked == batched
