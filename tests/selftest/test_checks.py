"""The checks pass right kernels and find wrong ones. The kernels are the reference's, with a fault put in."""

from dataclasses import replace

import pytest
import torch

from tests.support.self_testing import GPU, cases_of, check_on, tiny
from tonnage.cli.selftest.samples import EXPERTS, HYBRID, LLAMA, SAMPLES
from tonnage.core.options import Speculation
from tonnage.engine.startup.preflight import plan_here
from tonnage.kernels.reference.backend import ReferenceBackend
from tonnage.kernels.reference.program import ReferenceProgram
from tonnage.selftest.cases import cases_for
from tonnage.selftest.steps import steps_for


def backend_with(name, fault=None, change=None):
    """`fault` runs after each call of that name, and `change` gives other options to record it with."""

    def record(self, *arguments, **options):
        getattr(ReferenceProgram, name)(self, *arguments, **options | (change(**options) if change else {}))
        right = self.calls.pop()
        self.calls.append(lambda: (right(), fault and fault(*arguments, **options)))

    program = type("Faulty", (ReferenceProgram,), {name: record})
    return type("Faulty", (ReferenceBackend,), {"record": lambda _: program()})()


def beyond(tensor, offset):
    """The value so many places from the tensor's first."""
    return tensor.as_strided((1,), (1,), tensor.storage_offset() + offset)


def wrong_last_value(rows, out, *_, **__):
    out[int(rows) - 1].view(-1)[-1] += 3


def unwritten_last_row(rows, out, *_, **__):
    out[int(rows) - 1] = out[-1] if 1 < int(rows) < len(out) else out[int(rows) - 1]


def wrong_from_17_to_32_rows(rows, out, *_, **__):
    out[: int(rows)] *= 1.1 if 16 < int(rows) <= 32 else 1


def past_the_end(rows, out, *_, **__):
    if out.is_contiguous() and out.shape[-1] == 128 and int(rows) == len(out):
        beyond(out, out.numel()).zero_()


def before_the_start(rows, out, *_, **__):
    beyond(out, -1).zero_()


def into_the_next_buffer(out, lse, queries, *_, **__):
    beyond(queries, queries.shape[1]).zero_()


def wrong_after_an_empty_expert(rows, out, *_, routes=None, **__):
    if routes and int(rows) > 8 and (routes.starts.diff() == 0).any():
        out[0] = 0


def into_another_page(queries, keys, values, cos_sin, rope, cache):
    cache.pages[0, 5] = 1


def state_lost_in_decoding(out, inputs, state):
    if state.spans[0, 1] == 1:
        state.pages[state.slots[: int(state.span_count)].flatten()] = 0


def other_experts(rows, routes, *_):
    routes.order[: 2 * int(rows)] = routes.order[: 2 * int(rows)].flip(0)


@pytest.mark.parametrize(
    ("sample", "name", "fault", "words"),
    [
        (LLAMA, "linear", wrong_last_value, "linear (bf16, 128 x 64) at 48 rows was wrong"),
        (LLAMA, "linear", unwritten_last_row, "at 3 rows left part of its output unwritten"),
        (LLAMA, "linear", wrong_from_17_to_32_rows, "at 18 rows was wrong by 0.1"),
        (LLAMA, "linear", past_the_end, "at 48 rows wrote outside its buffers"),
        (LLAMA, "linear", before_the_start, "wrote outside its buffers"),
        (LLAMA, "attend", into_the_next_buffer, "attend at 48 rows wrote outside its outputs"),
        (LLAMA, "rope_and_cache", into_another_page, "wrote to a page that is not its sequence's"),
        (EXPERTS, "linear", wrong_after_an_empty_expert, "linear (bf16, 4 x 128 x 64) at 48 rows was wrong"),
        (EXPERTS, "moe_route", other_experts, "chose the wrong experts"),
        (HYBRID, "gated_delta_rule", state_lost_in_decoding, "at 3 rows was wrong"),
    ],
    ids=lambda value: getattr(value, "__name__", ""),
)
def test_a_fault_is_found(sample, name, fault, words):
    assert words in check_on(backend_with(name, fault), cases_of(tiny(sample))[0])


def test_a_window_that_is_one_token_too_long_is_found():
    (case, *_) = cases_of(tiny(next(sample for sample in SAMPLES if "Gemma 4" in sample.name)))
    assert "attend at 48 rows was wrong" in check_on(
        backend_with("attend", change=lambda window, **_: {"window": window + 1}), case
    )


def test_a_graph_that_replays_wrongly_is_found():
    class Stale(ReferenceProgram):
        def prepare(self, hooks, *, decodes=False):
            self.calls[-1] = lambda: None

    backend = ReferenceBackend()
    backend.record = Stale
    assert check_on(backend, cases_of(tiny(LLAMA))[0]).startswith("the fused kernels at 48 rows was wrong")


def test_a_sampler_that_ignores_top_p_is_found():
    backend, sample = ReferenceBackend(), ReferenceBackend().sample
    backend.sample = lambda logits, requests, out: sample(logits, [r._replace(top_p=1) for r in requests], out)
    assert check_on(backend, cases_of(tiny(LLAMA))[-1]).startswith("sampling gave another token")


class Rounding(ReferenceProgram):
    """It rounds all that a 16-bit GEMM may: its inputs, and its sums."""

    def multiply(self, x, weight, expert):
        exact = weight.dtype == "fp32"
        y = super().multiply(x if exact else x.bfloat16().float(), weight, expert)
        return y if exact else y.to(torch.bfloat16).float()


@pytest.mark.parametrize("sample", SAMPLES, ids=lambda sample: sample.name)
@pytest.mark.slow
def test_right_kernels_pass_in_every_sample(sample):
    spills, images = "spilling" in sample.name, "images" in sample.name
    small = tiny(sample, 4, 1200 if spills or images else 100, **{"kv_cache_memory_bytes": 1 << 17} if spills else {})
    if images:
        tower = small.config["vision_config"] | {"image_size": 56}
        small = small.with_config(vision_config=tower, mm_tokens_per_image=4)
    cases = cases_of(tiny(sample, 2, 8) if sample.gguf_types else small)  # the reference unpacks their blocks slowly
    assert spills == any(step.spilled for step in cases[0].steps)
    for case in cases if sample in SAMPLES[:2] else cases[: 1 if sample.gguf_types else -2]:
        backend = ReferenceBackend()
        backend.record = Rounding
        assert check_on(backend, case) is None


def test_a_later_rank_of_a_sharded_model_passes():
    _, spec, _, options = tiny(EXPERTS, 4).with_config(moe_intermediate_size=128).prepare(GPU)
    plan = plan_here(spec, replace(options, tensor_parallel_size=2), (GPU, GPU))
    for case in cases_for(spec, plan.stages[0], plan.max_model_len, tp_rank=1, tp_size=2):
        assert check_on(ReferenceBackend(), case) is None


def test_a_deep_model_has_one_case_for_each_kind_of_layer():
    _, spec, plan, _ = tiny(HYBRID.with_config(num_hidden_layers=32)).prepare(GPU)
    names = [case.name for case in cases_for(spec, plan.stages[0], plan.max_model_len)]
    assert names == ["layer 0", "layer 3", "the embedding", "the head"]


def test_graphs_are_captured_only_for_the_steps_that_are_checked():
    plan = cases_of(tiny(LLAMA, max_num_seqs=48, speculation=Speculation(4, 3, 1)))[0].plan
    assert plan.graph_sizes[:3] == (1, 4, 8) and len(plan.graph_sizes) == 4 and plan.draft_graph_sizes


@pytest.mark.parametrize("max_rows", [512, 2048, 8192])
def test_each_doubling_of_the_rows_has_a_step_and_the_reference_runs_few(max_rows):
    steps = steps_for(max_rows, 8500)
    counts = {step.rows * step.copies for step in steps}
    assert {(count - 1).bit_length() for count in counts} >= set(range(2, max_rows.bit_length()))
    assert (min(counts), max(counts), max(step.rows for step in steps)) == (1, max_rows, 283)
