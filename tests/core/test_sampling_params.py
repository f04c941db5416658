import inspect
import math

import numpy as np
import pytest

from tonnage import InputError, SamplingParams

BAD = {
    "n": [0, 1.5, True, "2", None],
    "temperature": [-1, math.nan, math.inf, "hot", 10**400],
    "top_p": [0, 7, math.nan],
    "top_k": [-2, 0.5, 10**30],
    "min_p": [1.5],
    "presence_penalty": [3],
    "frequency_penalty": [-3],
    "repetition_penalty": [0, math.nan],
    "seed": ["x", 2**64],
    "max_tokens": [0, -1],
    "min_tokens": [-1, 17],
    "logprobs": [-2],
    "stop": ["", [1], ["a"] * 257, "a" * 2000],
    "stop_token_ids": [3, [-1], ["a"]],
    "allowed_token_ids": [[]],
    "logit_bias": [{"a": 1}, {1: math.nan}, {1: "b"}, [1]],
    "truncate_prompt_tokens": [0],
    "best_of": [3],
    "output_kind": [1],
    "guided_decoding": [{"json": {}}],
}


@pytest.mark.parametrize(("name", "value"), [(name, value) for name, values in BAD.items() for value in values])
def test_a_bad_value_is_a_value_error_that_names_its_field(name, value):
    with pytest.raises(ValueError, match=name) as caught:
        SamplingParams(**{name: value})
    assert isinstance(caught.value, InputError) and caught.value.param == name


def test_values_are_put_in_one_form():
    params = SamplingParams(stop="x", seed=-1, logit_bias={"5": 1000}, temperature=np.float32(1e-9), top_k=np.int64(3))
    assert (params.stop, params.seed, params.logit_bias, params.temperature) == (["x"], None, {5: 100.0}, 0)
    assert type(params.top_k) is int and params.stop_token_ids == []


def test_wrappers_can_inspect_the_fields():
    parameters = inspect.signature(SamplingParams).parameters
    assert all(name in parameters and hasattr(SamplingParams, name) for name in ("n", "seed", "best_of", "output_kind"))
    assert SamplingParams.from_optional(top_p=None, max_tokens=None) == SamplingParams(max_tokens=None)
