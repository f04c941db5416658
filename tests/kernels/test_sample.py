import numpy as np
import pytest

from tests.support.kernel_rig import Rig, both
from tonnage.core.sequences import BROKEN_RANK
from tonnage.core.token_mask import mask_of
from tonnage.kernels.interface import SampleRequest

VOCABULARY = 1003


def ints(values):
    return np.array(values, np.int32)


SETTINGS = {
    "greedy": {},
    "plain": {"temperature": 1.0},
    "hot top-k": {"temperature": 2.0, "top_k": 7},
    "top-p": {"temperature": 1.3, "top_p": 0.8},
    "min-p": {"temperature": 1.5, "min_p": 0.05},
    "all filters": {"temperature": 1.7, "top_k": 300, "top_p": 0.9, "min_p": 0.001},
    "penalties": {
        "presence_penalty": 0.5,
        "frequency_penalty": 1.1,
        "repetition_penalty": 1.6,
        "history": ints([*range(900), *range(0, 900, 3), *range(0, 900, 2)]),
        "prompt_tokens": 700,
    },
    "a short history, and a short mask": {
        "temperature": 1.0,
        "presence_penalty": -2.0,
        "frequency_penalty": -1.5,
        "repetition_penalty": 0.7,
        "history": ints([*range(0, 1000, 2), 5, 5, 5, 600, 600, 4, 1002]),
        "prompt_tokens": 501,
        "mask": mask_of(range(3, 610)),
        "bias_tokens": ints([5, 600]),
        "bias_values": np.array([3, -1], np.float32),
    },
    "allowed and biased": {
        "temperature": 1.0,
        "mask": mask_of([3, 31, 500, 501, 1002, 1003, 1100]),
        "bias_tokens": ints([3, 1002, 7]),
        "bias_values": np.array([-np.inf, 2, 100], np.float32),
    },
    "scoring": {"target": 17},
}


@pytest.mark.slow
@pytest.mark.parametrize("name", SETTINGS)
def test_draws_match_the_reference(build, name, rows=60):
    def scenario(rig):
        logits = rig.tensor(rig.random.normal(0, 3, (rows, VOCABULARY)))
        return rig.sample(logits, [SampleRequest(top_count=5, uniform=i / rows, **SETTINGS[name]) for i in range(rows)])

    for actual, expected in zip(*both(build, scenario), strict=True):
        assert (actual.token, actual.rank, actual.top_tokens) == (expected.token, expected.rank, expected.top_tokens)
        assert [actual.logprob, *actual.top_logprobs] == pytest.approx(
            [expected.logprob, *expected.top_logprobs], abs=1e-4
        )


def test_even_draws_follow_the_distribution(build):
    rig, shares = Rig(build), np.array([0.5, 0.05, 0.3, 0.15])
    logits = rig.tensor(np.tile(np.log(shares), (200, 1)))
    sampled = rig.sample(logits, [SampleRequest(uniform=(i + 0.5) / 200, temperature=1.0) for i in range(200)])
    assert (np.bincount([result.token for result in sampled]) == np.round(shares * 200)).all()


@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf])
def test_broken_logits_still_give_a_token(build, value):
    rig = Rig(build)
    requests = [SampleRequest(top_count=3, uniform=0.5, **SETTINGS[name]) for name in ("greedy", "all filters")]
    sampled = rig.sample(rig.tensor(np.full((2, VOCABULARY), value)), requests)
    assert all(0 <= token < VOCABULARY for result in sampled for token in (result.token, *result.top_tokens))


@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_one_broken_logit_marks_its_row_alone(build, value):
    requests = [
        SampleRequest(),
        SampleRequest(top_count=2, target=17),
        SampleRequest(**SETTINGS["allowed and biased"]),
        SampleRequest(),
        SampleRequest(top_count=0),
    ]

    def scenario(rig):
        logits = rig.random.normal(0, 3, (len(requests), VOCABULARY))
        logits[[0, 1, 2], [VOCABULARY - 1, 0, 600]] = value
        logits[3:, 5] = -np.inf
        return [result.rank == BROKEN_RANK for result in rig.sample(rig.tensor(logits), requests)]

    assert both(build, scenario) == ([True, True, True, False, False],) * 2


def test_drawn_tokens_feed_the_next_step(build):
    def scenario(rig):
        sampled, tokens = rig.tensor([0, 0, 0]), rig.tensor([5, -3, 0, -1])
        rig.backend.sample(rig.tensor(np.eye(VOCABULARY)[[70, 80, 90]]), [SampleRequest()] * 3, sampled)
        rig.backend.feed(tokens, sampled)
        return rig.run(tokens)[0].tolist()

    assert both(build, scenario) == ([5, 90, 0, 70],) * 2
