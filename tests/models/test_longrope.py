"""A sequence turns by the short factors until it outgrows them, and from then on wholly by the long ones."""

from contextlib import closing

import pytest

from tests.support.model_runs import TOLERANCE, generate, largest_error, prepare
from tests.support.tiny_models import SHORT_TOKENS
from tonnage.core.sequences import Sampling, SequenceInput
from tonnage.engine.loop.core import EngineCore


@pytest.mark.parametrize("backend", ["cpu", "reference"])
def test_a_sequence_is_recomputed_when_it_crosses_the_boundary(tiny, backend):
    model, lengths = tiny("phi3"), (SHORT_TOKENS - 3, SHORT_TOKENS, SHORT_TOKENS + 1)
    assert largest_error(model, generate(model.folder, lengths, backend=backend).sequences) < TOLERANCE


@pytest.mark.parametrize("lengths", [(50, 100), (100, 50)])
def test_short_and_long_sequences_share_no_cached_prefix(tiny, lengths):
    model = tiny("phi3")
    with closing(EngineCore(*prepare(model.folder))) as core:
        for prompt in (list(range(length)) for length in lengths):
            core.add(SequenceInput(prompt, 1, Sampling(logprobs=0)))
            while core.has_work():
                updates = core.step()
            drawn = updates[0].logprobs
            assert abs(drawn.logprob - model.logprobs(prompt, len(prompt))[-1, drawn.token]) < TOLERANCE
