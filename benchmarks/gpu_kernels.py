"""Times one layer's GEMMs and its attention, each alone. It is a task of `benchmarks.gpu`."""

from collections.abc import Callable, Sequence
from contextlib import closing

import torch

from tonnage.cli.selftest.device_rates import median_seconds
from tonnage.cli.selftest.samples import Sample
from tonnage.kernels.cuda.backend import CudaBackend
from tonnage.kernels.cuda.choice import KernelChoice
from tonnage.kernels.cuda.device import Device, open_device
from tonnage.kernels.torch_weights import TORCH_TYPES
from tonnage.planner.hardware.detect import Gpu
from tonnage.runner.loader.weights import Loader
from tonnage.selftest.calls import Call
from tonnage.selftest.cases import cases_for, with_steps
from tonnage.selftest.decoder_check import Side
from tonnage.selftest.steps import Span, Step
from tonnage.selftest.watch import Name
from tonnage.selftest.weights import PatternWeights
from tonnage.spec.weights.layout import packed_bytes


def time_kernels(
    send: Callable[..., None],
    sample: Sample,
    gpu: Gpu,
    passed: set[Name],
    gemm_rows: Sequence[int],
    contexts: Sequence[int],
    flush_bytes: int,
    repeats: int,
) -> None:
    _, spec, plan, _ = sample.prepare(gpu)
    chunk, mixer = plan.step.rows, spec.layers[0].mixer
    gemms = [Step((Span(rows, 0),)) for rows in gemm_rows if rows <= chunk]
    prompts = {n: [Step((Span(min(chunk, n - at), at),)) for at in range(0, n, chunk)] for n in contexts}
    decodes = {n: Step((Span(1, n - 1),)) for n in contexts}
    history = Step((Span(4 * max(contexts, default=1), 0),))  # it never runs; so large, a table seldom repeats a page
    steps = (history, *gemms, *decodes.values(), *(step for chunks in prompts.values() for step in chunks))
    case, device = with_steps(cases_for(spec, plan.stages[0], plan.max_model_len)[0], steps), open_device()

    with closing(CudaBackend(device, case.plan.buffers, (), KernelChoice(frozenset(passed)))) as backend:
        weights = Loader(case.spec, case.plan, backend, PatternWeights(case.spec)).load(None, lambda _: None)
        side, flush = Side(case, backend, weights, None), device.allocate(flush_bytes).view(torch.float32)
        side.history.view(TORCH_TYPES[plan.cache.dtype]).normal_()
        side.pool[: len(side.history)] = side.history
        attend = next(call for call in side.recorder.calls if call.name == "attend")

        def begin(step: Step) -> None:
            """The calls run one by one, so that each leaves its real input to the next."""
            side.begin(step, 1)
            for call in side.recorder.calls:
                call.run()

        for step in gemms:
            begin(step)
            for call in (call for call in side.recorder.calls if call.name == "linear"):
                seconds, weight = _cold_seconds(call, device, flush, repeats), call.arguments["weight"]
                size_bytes, flops = packed_bytes(weight.spec, weight.dtype), 2 * step.rows * weight.spec.parameters
                rates = {"gb_per_s": size_bytes / seconds / 1e9, "tflop_per_s": flops / seconds / 1e12}
                send(name=f"{call} at {step}", us=1e6 * seconds, **rates)
        for tokens in contexts:
            seconds = 0.0
            for step in prompts[tokens]:
                begin(step)
                seconds += median_seconds(attend.run, device, repeats, in_a_row=repeats)
            flops = 2 * mixer.heads * mixer.head_dim * tokens**2
            send(name=f"prefill attention at {tokens}", ms=1000 * seconds, tflop_per_s=flops / seconds / 1e12)
            begin(decodes[tokens])
            seconds = _cold_seconds(attend, device, flush, repeats)
            size_bytes = case.plan.cache.pages_for(tokens, 1) * case.plan.cache.page_bytes
            send(name=f"decode attention at {tokens}", us=1e6 * seconds, gb_per_s=size_bytes / seconds / 1e9)


def _cold_seconds(call: Call, device: Device, flush: torch.Tensor, repeats: int) -> float:
    """In a graph, after a read that empties the L2 cache, whose own time is taken off."""
    total, count = flush.new_zeros(()), repeats**2

    def timed(*works: Callable[[], object]) -> float:
        def work() -> None:
            for each in works * count:
                each()

        work()
        return median_seconds(device.capture(work) or work, device, repeats) / count

    def read() -> None:
        torch.sum(flush, 0, out=total)

    return max(timed(read, call.run) - timed(read), 1e-9)
