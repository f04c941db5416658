"""Checks the LM head, and sampling from the whole vocabulary."""

from typing import Any

import numpy as np
import torch

from tonnage.core.sequences import TokenLogprobs
from tonnage.core.token_mask import mask_of
from tonnage.kernels.interface import Backend, SampleRequest, StepSize
from tonnage.layers.graph_builder import Weights
from tonnage.selftest.calls import Recorder
from tonnage.selftest.cases import Case
from tonnage.selftest.lockstep import Lockstep
from tonnage.selftest.memory import GuardedMemory
from tonnage.selftest.steps import Span, Step
from tonnage.selftest.watch import Watch, WrongResultError

_ROWS_AND_COPIES = ((1, 1), (3, 1), (3, 2), (3, 4), (5, 5), (7, 7), (7, 13))
_LIKELY_TOKENS = 60
_LOGPROB_ERROR = 0.002
_UNIFORM_ERROR = 0.002


def record_head(case: Case, backend: Backend, weights: Weights, watch: Watch | None) -> Recorder:
    spec, shape, recorder = case.spec, case.plan.step, Recorder(backend, watch)
    logits = backend.view(recorder.allocate(case.plan.buffers["logits"]), "float32").reshape(shape.logit_rows, -1)
    x = backend.view(recorder.allocate(4 * shape.rows * spec.hidden_size), "float32").reshape(shape.rows, -1)
    selection = backend.view(backend.allocate(4 * (1 + shape.logit_rows)), "int32")
    options: dict[str, Any] = {"select": selection[1:], "norm": weights.norm(spec.final_norm), "cap": spec.logit_cap}
    recorder.record().linear(selection[:1], logits[:, : spec.head.rows], x, weights.matrices[spec.head], **options)
    return recorder


def check_head(case: Case, tested: Recorder, oracle: Recorder, lockstep: Lockstep) -> None:
    max_rows, generator = case.plan.step.logit_rows, torch.Generator().manual_seed(0)
    ((call, twin),) = lockstep.pairs
    for rows, copies in dict.fromkeys([*_ROWS_AND_COPIES, (1, max_rows)]):
        if rows * copies > max_rows:
            continue
        for side, arguments, count in ((tested, call.arguments, rows * copies), (oracle, twin.arguments, rows)):
            arguments["rows"][0] = count
            arguments["select"][:count] = (torch.arange(count) + 1) % rows
            side.expect(StepSize(count))
        twin.arguments["x"][:rows] = torch.randn(rows, case.spec.hidden_size, generator=generator)
        lockstep.check(call, twin, Step((Span(rows, 0),), copies))


def check_sampling(case: Case, tested: Backend, oracle: Backend, memory: GuardedMemory, watch: Watch) -> None:
    """A few dozen tokens hold nearly all of the probability, so that rounding seldom moves a draw to another."""
    size, random = case.spec.vocab_size, np.random.default_rng(0)
    likely = np.unique([0, size - 1, *random.integers(size, size=_LIKELY_TOKENS)]).astype(np.int32)
    row = random.normal(-12, 1, size).astype(np.float32)
    row[likely] = random.permutation(np.linspace(4, 9, len(likely), dtype=np.float32))
    requests, expected_logits = _requests(likely[np.argsort(-row[likely])]), torch.from_numpy(row)[None]
    max_rows = min(case.plan.step.logit_rows, len(requests))
    logits = tested.view(tested.allocate(4 * max_rows * size), "float32").reshape(max_rows, size)
    sampled = tested.view(tested.allocate(4 * max_rows), "int32")

    def results_near(request: SampleRequest) -> list[TokenLogprobs]:
        nearby = [request._replace(uniform=request.uniform + shift * _UNIFORM_ERROR) for shift in (-1, 0, 1)]
        return oracle.sample(expected_logits.expand(3, -1), nearby, torch.zeros(3, dtype=torch.int32))()

    expected = list(map(results_near, requests))
    alone = [range(index, index + 1) for index in range(len(requests))]
    for batch in dict.fromkeys([*alone, range(max_rows)]):
        logits[:] = expected_logits
        with watch.testing("sampling", "sampling"):
            results = tested.sample(logits, [requests[index] for index in batch], sampled)()
            fed = torch.tensor([5, -len(batch)], dtype=torch.int32, device=logits.device)
            tested.feed(fed, sampled)
            is_right = all(any(_agree(a, b) for b in expected[i]) for i, a in zip(batch, results, strict=True))
            if not is_right or fed.tolist() != [5, results[-1].token]:
                raise WrongResultError("gave another token, or other logprobs, than the reference")
            memory.check()


def _requests(likeliest: Any) -> list[SampleRequest]:
    history = np.concatenate([likeliest[:3], likeliest[1:9], likeliest[3:5]])
    penalties: dict[str, Any] = {"presence_penalty": 0.5, "frequency_penalty": 0.3, "repetition_penalty": 1.2}
    return [
        SampleRequest(),
        SampleRequest(top_count=min(5, len(likeliest)), uniform=0.37, temperature=0.8),
        SampleRequest(uniform=0.81, temperature=1.0, top_k=7),
        SampleRequest(uniform=0.02, temperature=1.5, top_p=0.2),
        SampleRequest(uniform=0.93, temperature=1.1, top_k=40, top_p=0.9, min_p=0.05),
        SampleRequest(target=int(likeliest[-1]), top_count=1),
        SampleRequest(uniform=0.23, temperature=0.5, history=history, prompt_tokens=3, **penalties),
        SampleRequest(mask=mask_of(likeliest[1::2])),
        SampleRequest(bias_tokens=likeliest[-1:].copy(), bias_values=np.array([9], np.float32)),
    ]


def _agree(actual: TokenLogprobs, expected: TokenLogprobs) -> bool:
    if (actual.token, actual.rank, list(actual.top_tokens)) != (expected.token, expected.rank, expected.top_tokens):
        return False
    logprobs = ([each.logprob, *each.top_logprobs] for each in (actual, expected))
    return all(abs(a - b) <= _LOGPROB_ERROR for a, b in zip(*logprobs, strict=True))
