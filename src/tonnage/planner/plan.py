"""The plan: every buffer that the engine will allocate, and why."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from tonnage.core.options import DeviceKind
from tonnage.planner.memory.activations import StepShape
from tonnage.spec.kv_layout import PAGE_TOKENS, CacheLayout

AMPLE_BYTES = 2**46  # the RAM and the disk of a machine that is only described


@dataclass(frozen=True)
class ModelSummary:
    """A model's sizes, as a plan reports them."""

    architecture: str
    parameters: int
    weight_bytes: int
    kv_bytes: int  # one sequence of max_model_len
    dtype: str
    quantization: str | None  # the numbers of most quantized weights


@dataclass(frozen=True)
class Device:
    """One rank's device in a plan: its budget, and the bytes of each item on it."""

    name: str
    total_bytes: int  # on a CPU, the budget
    budget_bytes: int
    items: dict[str, int]


@dataclass(frozen=True)
class Host:
    """The host's RAM in a plan: its budget and its peak."""

    budget_bytes: int
    peak_bytes: int
    reserve_bytes: int  # for queued requests, tokenizing and unsent output


@dataclass(frozen=True)
class Spill:
    """What a plan keeps off the device: KV cache in RAM and on disk, streamed weights, and routed experts."""

    host_bytes: int
    disk_bytes: int
    weight_bytes: int
    expert_bytes: int = 0
    expert_cache_bytes: int = 0  # the RAM that holds some of those, if they are on disk; 0 if they all lie in RAM


@dataclass(frozen=True)
class Decision:
    """A rung of the ladder that the plan took, with its reason and its cost."""

    rung: str
    why: str
    cost: str


@dataclass(frozen=True)
class Remedy:
    """Flags that give a plan that fits, when added to the command line."""

    flags: list[str]
    lossy: bool
    resident_tokens: int
    effect: str
    tokens_per_second: float | None = None  # its `Plan.decode_speed`


@dataclass(frozen=True)
class Concurrency:
    """How many requests of this length run at once."""

    tokens: int
    requests: int


@dataclass(frozen=True)
class DecodeSpeed:
    """The estimated decode speed of one request of this length."""

    tokens: int
    tokens_per_second: float
    spills: bool


@dataclass(frozen=True)
class Rates:
    """The bandwidths behind the device that a decode estimate rests on."""

    ram_gb_s: float
    bus_gb_s: float  # between the host and each GPU
    disk_gb_s: float
    ram_is_measured: bool


@dataclass(frozen=True)
class Parallel:
    """The tensor-parallel and pipeline-parallel sizes. Rank r holds shard r % tensor of stage r // tensor."""

    tensor: int = 1
    pipeline: int = 1

    @property
    def ranks(self) -> int:
        return self.tensor * self.pipeline

    @property
    def flags(self) -> list[str]:
        return ["--tensor-parallel-size", str(self.tensor), "--pipeline-parallel-size", str(self.pipeline)]


@dataclass(frozen=True)
class ExpertPlan:
    """A rank's routed experts that are off its device."""

    layers: tuple[int, ...]
    size_bytes: int
    cache_slots: int  # of the cache in RAM, if they are on disk; 0 if they all lie in RAM
    slot_bytes: int
    copied: bool  # the chosen ones are copied to the device, and not multiplied by the CPU's kernels
    spill_bytes: int  # the disk space that their files must leave for spilled pages and streamed layers


@dataclass(frozen=True)
class RankPlan:
    """What each rank of one stage allocates. The step's shape and the counts of pages are the same in all stages."""

    layers: range
    threads: int
    step: StepShape
    graph_sizes: tuple[int, ...]  # the rows of the decode steps that are captured
    draft_graph_sizes: tuple[int, ...]  # and of the steps with drafts
    buffers: Mapping[str, int]  # bytes by name, on the rank's device
    cache: CacheLayout  # this rank's part of each page
    pool_pages: int
    host_pages: int
    disk_pages: int
    staging_pages: int  # in each staging buffer
    disk_folder: Path
    embedding_resident: bool
    streamed_layers: tuple[int, ...]
    streamed_bytes: int
    weights_on_host: bool  # the streamed ones, or else on disk
    host_buffers: Mapping[str, int] = field(default_factory=dict)  # in the RAM behind the device
    experts: ExpertPlan | None = None

    @property
    def device(self) -> DeviceKind:
        return self.step.device


@dataclass(frozen=True)
class Plan:
    """The memory plan for a model on some hardware: what each rank allocates, or why it does not fit."""

    refusal: str | None  # why it does not fit
    model: ModelSummary
    max_model_len: int
    resident_tokens: int
    parallel: Parallel
    devices: tuple[Device, ...]  # by rank
    idle_gpus: int
    host: Host
    spill: Spill
    decisions: tuple[Decision, ...]
    options: tuple[Remedy, ...]
    cache: CacheLayout  # of the whole model
    stages: tuple[RankPlan, ...]
    concurrency: tuple[Concurrency, ...] = ()
    decode: tuple[DecodeSpeed, ...] = ()
    rates: Rates | None = None  # with `decode`
    unified: bool = False  # the GPUs' memory is their hosts' RAM; `host` has what the GPU leaves of it
    loop_process: bool = False  # the engine's loop has a process of its own, apart from the HTTP server's
    gpu_warning: str | None = None  # why it is for the CPU of a machine that has a GPU
    draft: "Plan | None" = None  # of a draft model, whose buffers are the first device's item `draft_model`

    page_tokens = PAGE_TOKENS

    @property
    def pool_pages(self) -> int:
        return self.stages[0].pool_pages

    @property
    def step(self) -> StepShape:
        return self.stages[0].step

    @property
    def fits(self) -> bool:
        return self.refusal is None

    @property
    def on_cpu(self) -> bool:
        return self.step.device == "cpu"

    @property
    def pool_tokens(self) -> int:
        """What the pool holds. With a window or a state a token has no one size, so it is for the longest requests."""
        if self.cache.is_linear:
            return self.pool_pages * self.page_tokens // len(self.cache.groups)
        context_pages = self.cache.pages_for(self.max_model_len, self.step.rows)
        if self.pool_pages < context_pages:
            return self.resident_tokens
        return self.pool_pages * self.max_model_len // context_pages

    @property
    def is_resident(self) -> bool:
        return self.fits and self.resident_tokens == self.max_model_len and not self.offloaded_bytes

    @property
    def offloaded_bytes(self) -> int:
        """Of the weights that are off the devices at any one time."""
        spill = self.spill
        cached = spill.expert_cache_bytes if self.on_cpu or self.unified else 0
        return spill.weight_bytes + (max(1, spill.expert_bytes - cached) if spill.expert_bytes else 0)

    @property
    def has_weights_on_disk(self) -> bool:
        spill = self.spill
        return bool(spill.expert_cache_bytes or (spill.weight_bytes and not self.stages[0].weights_on_host))

    @property
    def decode_speed(self) -> float | None:
        """The estimated tokens a second of one short request."""
        return self.decode[0].tokens_per_second if self.decode else None

    @property
    def merit(self) -> tuple[bool, bool, bool, int, int]:
        """Orders the plans for one model and context. Weights off the device slow every request, so they come first."""
        spill = self.spill
        return self.fits, not spill.weight_bytes, not spill.expert_bytes, self.resident_tokens, -self.offloaded_bytes

    def to_json(self) -> dict[str, Any]:
        return {
            "schema": 1,
            "fits": self.fits,
            "refusal": self.refusal,
            "model": asdict(self.model),
            "max_model_len": self.max_model_len,
            "resident_tokens": self.resident_tokens,
            "parallel": asdict(self.parallel),
            "devices": [asdict(device) for device in self.devices],
            "idle_gpus": self.idle_gpus,
            "gpu_warning": self.gpu_warning,
            "host": asdict(self.host),
            "spill": asdict(self.spill),
            "decisions": [asdict(decision) for decision in self.decisions],
            "options": [asdict(option) for option in self.options],
            "concurrency": [asdict(each) for each in self.concurrency],
            "decode_estimate": [asdict(each) for each in self.decode],
            "rates": self.rates and asdict(self.rates),
            "draft": self.draft and self.draft._as_draft(),
            "chunk_tokens": self.step.rows,
            "kv_cache": {
                "dtype": self.cache.dtype,
                "page_tokens": self.page_tokens,
                "page_bytes": self.cache.page_bytes,
                "pages": self.pool_pages,
                "state_pages": self.cache.state_pages,
            },
            "stages": [
                {"layers": len(stage.layers), "buffers": dict(stage.buffers), "host_buffers": dict(stage.host_buffers)}
                for stage in self.stages
            ],
        }

    def _as_draft(self) -> dict[str, Any]:
        return {
            "model": asdict(self.model),
            "max_model_len": self.max_model_len,
            "pool_tokens": self.pool_tokens,
            "buffers": dict(self.stages[0].buffers),
        }
