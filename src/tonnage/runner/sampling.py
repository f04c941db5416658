"""Builds the sampler's input for a sequence's next token from its sampling parameters."""

import math
from hashlib import blake2b

import numpy as np

from tonnage.core.token_mask import has_token, mask_of
from tonnage.kernels.interface import SampleRequest
from tonnage.scheduler.sequence import Sequence

_FLOAT32_RANGE = (1e-30, 1e30)  # keeps a divisor from becoming zero or infinite


def sample_request(seq: Sequence, length: int, vocab_size: int) -> SampleRequest:
    """For the token after the sequence's first `length`, which may end in drafts."""
    sampling, prompt_tokens = seq.input.sampling, len(seq.input.prompt)
    generated = length - prompt_tokens
    bias = dict(sampling.logit_bias)
    if generated < sampling.min_tokens:
        bias |= dict.fromkeys(sampling.stop_token_ids, -math.inf)
    for *start, last in sampling.bad_words:
        if len(start) <= generated and seq.tokens[length - len(start) : length].tolist() == start:
            bias[last] = -math.inf
    mask = mask_of(sampling.allowed_token_ids) if sampling.allowed_token_ids else None
    if sampling.constraint:
        mask = sampling.constraint.mask()
    forced = seq.stop_checker.budget.forced_token if seq.stop_checker.budget else None
    if forced is not None and (not sampling.constraint or (mask is not None and has_token(mask, forced))):
        mask, bias = mask_of([forced]), {}
    return SampleRequest(
        top_count=-1 if sampling.logprobs is None else min(sampling.logprobs, vocab_size),
        uniform=uniform(sampling.seed, generated) if sampling.temperature else 0.0,
        temperature=sampling.temperature and _representable(sampling.temperature),
        top_k=min(sampling.top_k, vocab_size),
        top_p=sampling.top_p,
        min_p=sampling.min_p,
        presence_penalty=sampling.presence_penalty,
        frequency_penalty=sampling.frequency_penalty,
        repetition_penalty=_representable(sampling.repetition_penalty),
        history=np.array(seq.tokens, np.int32)[:length] if sampling.penalizes else None,
        prompt_tokens=prompt_tokens,
        mask=mask,
        bias_tokens=np.fromiter(bias, np.int32) if bias else None,
        bias_values=np.fromiter(bias.values(), np.float32) if bias else None,
    )


def uniform(seed: int, position: int) -> float:
    """A random number in [0, 1), exact in fp32. Only its arguments decide it, never batching or preemption."""
    return int.from_bytes(blake2b(b"%x %x" % (seed, position), digest_size=3).digest()) / 2**24


def _representable(value: float) -> float:
    return min(max(value, _FLOAT32_RANGE[0]), _FLOAT32_RANGE[1])
