"""The plan for a speech model. Its cache is a few slots, each for one window of 30 s, so no clip's length is in it."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from tonnage.core.errors import InputError
from tonnage.core.options import Options
from tonnage.core.sizes import KIB, MIB, ceil_div, format_bytes
from tonnage.models.whisper import ARCHITECTURE, WINDOW_POSITIONS, WINDOW_SAMPLES, WhisperSpec
from tonnage.planner.hardware.detect import Gpu, Hardware
from tonnage.planner.memory.activations import StepShape
from tonnage.planner.memory.allowances import CUDA_HOST_BYTES, TRANSFORMERS_BYTES, server_bytes, torch_bytes
from tonnage.planner.memory.budgets import gpu_budget, host_budget_bytes
from tonnage.planner.plan import (
    Concurrency,
    Decision,
    Device,
    Host,
    ModelSummary,
    Parallel,
    Plan,
    RankPlan,
    Remedy,
    Spill,
)
from tonnage.planner.sizing import LISTED_GPUS, Row, Sizing, described_machines
from tonnage.spec.kv_layout import PAGE_TOKENS, CacheGroup, CacheLayout
from tonnage.spec.weights.tensors import FLOAT_BYTES

# The process that decodes audio: what the kernel lets it allocate, and an allowance for Python and FFmpeg's code.
DECODER_HEAP_BYTES = 64 * MIB
_DECODER_BYTES = DECODER_HEAP_BYTES + 80 * MIB
# Windows share the reading of the decoder's weights, but each has a long cache of its own.
_MAX_CPU_WINDOWS, _MAX_GPU_WINDOWS = 8, 32
_MIN_RESERVE_BYTES, _WANTED_RESERVE_BYTES = 48 * MIB, 224 * MIB  # uploads of about 10 and 54 MiB
_SPECTROGRAM_BYTES = 24 * MIB  # a window as floats, its frames, and their transform
_WIDENING_BYTES = 8 * MIB  # for loading weights, and for 16-bit ones on their way into a GEMM
_MIN_CONTEXT = 16


def plan_speech(spec: WhisperSpec, hardware: Hardware, options: Options) -> Plan:
    """A pure function. A plan that does not fit is returned too, with the reason and the flags that would work."""
    plan = _Fit(spec, hardware, options).plan()
    return plan if plan.fits else replace(plan, options=tuple(_remedies(spec, hardware, options)))


def plan_speech_for_gpus(spec: WhisperSpec, gpus: Sequence[Gpu], options: Options) -> Plan:
    return plan_speech(spec, described_machines(gpus, options), options)


def size_speech_on_every_gpu(spec: WhisperSpec, options: Options) -> Sizing:
    gpus = [gpu for gpu in LISTED_GPUS if gpu.has_bf16 or options.dtype != "bf16"]
    plans = [plan_speech_for_gpus(spec, [gpu], options) for gpu in gpus]
    rows = [Row(gpu, plan if plan.fits else None) for gpu, plan in zip(gpus, plans, strict=True)]
    return Sizing(plans[-1].model, plans[-1].max_model_len, rows)


def _remedies(spec: WhisperSpec, hardware: Hardware, options: Options) -> Iterator[Remedy]:
    least = _Fit(spec, hardware, options).plan()
    on_device = sum(least.devices[0].items.values()) if least.unified else 0
    limit = ceil_div(least.host.peak_bytes + on_device, 64 * MIB) * 64
    same, rounded = "same results", "half the weights; slightly different results"
    candidates = [
        (["--memory-limit", f"{limit}MiB"], spec, replace(options, memory_limit=limit * MIB), same),
        (["--gpu-memory-utilization", "1"], spec, replace(options, gpu_memory_utilization=1), same),
        (["--dtype", "float16"], replace(spec, dtype="fp16"), replace(options, dtype="fp16"), rounded),
    ]
    for flags, changed_spec, changed_options, effect in candidates:
        if (plan := _Fit(changed_spec, hardware, changed_options).plan()).fits:
            yield Remedy(flags, effect is rounded, plan.resident_tokens, effect)


class _Fit:
    """The sizes of a speech model on one device, and the number of windows that fit at once."""

    def __init__(self, spec: WhisperSpec, hardware: Hardware, options: Options) -> None:
        self._gpu = gpu = hardware.gpus[0] if hardware.gpus else None
        if gpu and not gpu.has_bf16 and spec.dtype == "bf16":
            if options.dtype:
                raise InputError(f"the {gpu.name} has no bfloat16: use --dtype float16", "dtype")
            spec = replace(spec, dtype="fp16")
        self._spec, self._hardware, self._options = spec, hardware, options
        self._context = _context(spec, options)
        self._dtype = spec.dtype if gpu else "fp32"  # of the cache and the activations
        self._value_bytes = FLOAT_BYTES[self._dtype]
        self._slot_bytes = spec.decoder.layers * 2 * (WINDOW_POSITIONS + self._context) * spec.width * self._value_bytes
        others = spec.parameters - spec.matrix_parameters
        self._weight_bytes = spec.matrix_parameters * FLOAT_BYTES[spec.dtype] + others * self._value_bytes

        self._host_budget = host_budget_bytes(hardware, options)
        self._gpu_budget = gpu_budget(gpu, options) if gpu else None
        libraries = TRANSFORMERS_BYTES + (CUDA_HOST_BYTES if gpu else torch_bytes(hardware.cpu_only_torch))
        self._process_bytes = server_bytes(hardware, libraries, spec.vocab_size)
        self._process_bytes += 512 * KIB * hardware.threads + _DECODER_BYTES

    def plan(self) -> Plan:
        spec, gpu, pool_bytes = self._spec, self._gpu, self._options.kv_cache_memory_bytes
        most = min(self._options.max_num_seqs, _MAX_GPU_WINDOWS if gpu else _MAX_CPU_WINDOWS)
        if pool_bytes is not None:
            most = min(self._options.max_num_seqs, pool_bytes // self._slot_bytes, WINDOW_POSITIONS)
        counts = range(most, 0, -1) if pool_bytes is None else [most]
        slots = next((count for count in counts if not self._refusal(count)), counts[-1])
        refusal, items = self._refusal(slots), self._items(slots)
        spare_bytes = max(0, self._host_budget_left(slots) - self._host_bytes(slots))
        reserve_bytes = max(_MIN_RESERVE_BYTES, min(_WANTED_RESERVE_BYTES, spare_bytes))
        budget = self._gpu_budget.budget_bytes if self._gpu_budget else self._host_budget
        why = f"memory is short, and each window's cache takes {format_bytes(self._slot_bytes)}"
        fewer = Decision("fewer_windows", why, f"{slots} of them run at once, not {most}; results are the same")
        stored_bytes = spec.parameters * FLOAT_BYTES[spec.dtype]
        stage = self._stage(slots)
        return Plan(
            refusal=refusal,
            model=ModelSummary(ARCHITECTURE, spec.parameters, stored_bytes, self._slot_bytes, spec.dtype, None),
            max_model_len=self._context,
            resident_tokens=0 if refusal else self._context,
            parallel=Parallel(),
            devices=(Device(gpu.name if gpu else "cpu", gpu.total_bytes if gpu else budget, budget, items),),
            idle_gpus=len(self._hardware.gpus[1:]),
            host=Host(self._host_budget_left(slots), self._host_bytes(slots) + reserve_bytes, reserve_bytes),
            spill=Spill(0, 0, 0),
            decisions=(fewer,) if slots < most and not refusal else (),
            options=(),
            cache=stage.cache,
            stages=(stage,),
            concurrency=() if refusal else (Concurrency(self._context, slots),),
            unified=bool(gpu and gpu.unified),
            gpu_warning=self._hardware.gpu_warning,
        )

    def _host_budget_left(self, slots: int) -> int:
        """The host's budget. Unified memory counts once, so what the GPU takes of it is not the host's."""
        on_device = sum(self._items(slots).values()) if self._gpu and self._gpu.unified else 0
        return max(0, self._host_budget - on_device)

    def _refusal(self, slots: int) -> str | None:
        if not slots:
            return f"a window needs {format_bytes(self._slot_bytes)} of cache, more than --kv-cache-memory-bytes gives"
        needs = [(self._host_bytes(slots) + _MIN_RESERVE_BYTES, self._host_budget_left(slots), "host memory")]
        if self._gpu_budget:
            needs.insert(0, (sum(self._items(slots).values()), self._gpu_budget.budget_bytes, "GPU memory"))
        windows = "one window" if slots == 1 else f"{slots} windows"
        for need, budget, kind in needs:
            if need > budget:
                return (
                    f"with {windows} at a time it needs {format_bytes(need)} of {kind}; "
                    f"the budget is {format_bytes(budget)}, {format_bytes(need - budget)} short"
                )
        return None

    def _host_buffers(self, slots: int) -> dict[str, int]:
        return {
            "samples": (slots + 2) * 2 * WINDOW_SAMPLES,  # and one on its way, which is copied once
            "spectrogram": _SPECTROGRAM_BYTES,
            "draws": (4 * slots + 64) * self._spec.vocab_size,
        }

    def _activations(self, slots: int) -> dict[str, int]:
        """The encoder takes one window at a time, and no pass of the decoder has more rows.

        torch allocates these as it goes. They count twice, for the gaps that they leave in its heap.
        """
        spec = self._spec
        row_values = 8 * spec.width + 2 * max(spec.encoder.mlp_size, spec.decoder.mlp_size)
        return {
            "layer": 2 * WINDOW_POSITIONS * row_values * self._value_bytes,
            "logits": 2 * slots * spec.vocab_size * 4,
            "load": _WIDENING_BYTES,
        }

    def _items(self, slots: int) -> dict[str, int]:
        buffers = self._activations(slots) | ({} if self._gpu else self._host_buffers(slots))
        return {
            "runtime": self._gpu_budget.runtime_bytes if self._gpu_budget else self._process_bytes,
            "weights": self._weight_bytes,
            "activations": sum(buffers.values()),
            "graphs": 0,
            "staging": 0,
            "kv_cache": slots * self._slot_bytes,
        }

    def _host_bytes(self, slots: int) -> int:
        """All but the reserve."""
        if self._gpu:
            return self._process_bytes + sum(self._host_buffers(slots).values())
        return sum(self._items(slots).values())

    def _stage(self, slots: int) -> RankPlan:
        """In the terms of a paged cache, a slot is the pages of one context, each with its part of the audio."""
        layers, pages = range(self._spec.decoder.layers), ceil_div(self._context, PAGE_TOKENS)
        sizes = {"weights": self._weight_bytes, "kv_cache": slots * self._slot_bytes}
        return RankPlan(
            layers=layers,
            threads=self._hardware.threads,
            step=StepShape(WINDOW_POSITIONS, slots, 1, slots * pages, 0, "cuda" if self._gpu else "cpu"),
            graph_sizes=(),
            draft_graph_sizes=(),
            buffers=sizes | self._activations(slots) | self._host_buffers(slots),
            cache=CacheLayout(
                self._dtype, (CacheGroup(None, tuple(layers), self._slot_bytes // pages // len(layers)),)
            ),
            pool_pages=slots * pages,
            host_pages=0,
            disk_pages=0,
            staging_pages=0,
            disk_folder=self._hardware.disk.folder,
            embedding_resident=True,
            streamed_layers=(),
            streamed_bytes=0,
            weights_on_host=False,
        )


def _context(spec: WhisperSpec, options: Options) -> int:
    if not isinstance(asked := options.max_model_len, int):
        return spec.max_context
    if not _MIN_CONTEXT <= asked <= spec.max_context:
        raise InputError(
            f"--max-model-len is {asked}, and this model takes from {_MIN_CONTEXT} to {spec.max_context} tokens for "
            "each 30 s of audio: leave it out",
            "max_model_len",
        )
    return asked
