"""Plans for GPUs that are described, not present, and how many of them a model needs."""

from bisect import bisect_left
from collections.abc import Iterator, Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any, NamedTuple

from tonnage.core.errors import InputError
from tonnage.core.options import Options
from tonnage.core.sizes import GIB, ceil_div
from tonnage.planner.hardware.cards import CARDS
from tonnage.planner.hardware.detect import Disk, Gpu, Hardware, less_margin
from tonnage.planner.hardware.gpus import CATALOGUE, MAX_GPUS, why_unsupported
from tonnage.planner.ladder import Planner, make_plan
from tonnage.planner.plan import AMPLE_BYTES, ModelSummary, Plan, Remedy
from tonnage.planner.precision import as_run_on
from tonnage.planner.remedies import keeps_weights_off_disk, with_speed
from tonnage.spec.model import ModelSpec

GPUS_PER_MACHINE = 8
# Those of `--gpu all`, the smallest first. Nobody counts up laptops.
LISTED_GPUS = sorted(
    (gpu for name, gpu in CATALOGUE.items() if CARDS[name].kind != "laptop"), key=lambda gpu: gpu.total_bytes
)


class Row(NamedTuple):
    """The fewest GPUs of one kind that hold the model and its context."""

    gpu: Gpu
    plan: Plan | None

    def to_json(self) -> dict[str, Any]:
        plan = self.plan
        return {
            "name": self.gpu.name,
            "total_bytes": self.gpu.total_bytes,
            "supported": why_unsupported(self.gpu) is None,
            "count": plan and len(plan.devices),
            "parallel": plan and asdict(plan.parallel),
            "pool_tokens": plan and plan.pool_tokens,
            "decode_estimate": [asdict(speed) for speed in plan.decode] if plan else [],
        }


class Sizing(NamedTuple):
    """The result of `--gpu all`: for each known GPU, the fewest that hold the model."""

    model: ModelSummary
    max_model_len: int
    rows: list[Row]

    @property
    def fits(self) -> bool:
        return any(row.plan for row in self.rows)

    def to_json(self) -> dict[str, Any]:
        return {
            "schema": 1,
            "fits": self.fits,
            "model": asdict(self.model),
            "max_model_len": self.max_model_len,
            "gpus": [row.to_json() for row in self.rows],
        }


def plan_for_gpus(spec: ModelSpec, gpus: Sequence[Gpu], options: Options) -> Plan:
    """If it spills on GPUs of one kind, its options include the number of them with which it would not."""
    if len(set(gpus)) > 1:
        return make_plan(spec, described_machines(gpus, options), options)
    planner = Planner(as_run_on(spec, gpus, options), options)
    plan = planner.plan_with_options(described_machines(gpus, options))
    if plan.is_resident or options.max_model_len == "auto":
        return plan
    free = replace(options, tensor_parallel_size=None, pipeline_parallel_size=None)
    if not (larger := _fewest(planner, gpus[0], free, len(gpus) + 1)):
        return plan
    flags = ["--gpu-count", str(len(larger.devices)), *(larger.parallel.flags if free != options else ())]
    effect = with_speed("same results; all at full speed", plan, larger)
    more = Remedy(flags, False, larger.resident_tokens, effect, larger.decode_speed)
    lossless = sum(not option.lossy for option in plan.options)
    return replace(plan, options=(*plan.options[:lossless], more, *plan.options[lossless:]))


def with_more_ram(spec: ModelSpec, hardware: Hardware, options: Options, plan: Plan) -> tuple[int, Plan] | None:
    """The least free RAM that would keep the plan's weights off the disk, if this machine has less; and its plan."""
    if not (plan.fits and plan.has_weights_on_disk) or plan.unified:
        return None
    planner, free = Planner(as_run_on(spec, hardware.gpus, options), options), replace(options, memory_limit=None)

    def planned(gib: int) -> Plan:
        larger = replace(hardware, total_bytes=max(hardware.total_bytes, gib * GIB), available_bytes=gib * GIB)
        return planner.plan_with_estimates(larger, free)

    most_gib = 2 * ceil_div(plan.model.weight_bytes + plan.host.peak_bytes, GIB)
    sizes = range(hardware.available_bytes // GIB, most_gib + 1)
    index = bisect_left(sizes, True, key=lambda gib: keeps_weights_off_disk(planned(gib)))
    return (sizes[index] * GIB, planned(sizes[index])) if 0 < index < len(sizes) else None


def size_every_gpu(spec: ModelSpec, options: Options) -> Sizing:
    if options.tensor_parallel_size or options.pipeline_parallel_size or options.max_model_len == "auto":
        raise InputError(
            "--gpu all finds the parallel sizes that hold a given context: leave out --tensor-parallel-size, "
            "--pipeline-parallel-size and --max-model-len auto",
            "gpu",
        )
    largest = LISTED_GPUS[-1:]
    summary = Planner(as_run_on(spec, largest, options), options).plan(described_machines(largest, options), options)
    plans: dict[Gpu, Plan] = {}
    for kind in {(gpu.has_bf16, gpu.unified) for gpu in LISTED_GPUS}:
        plans.update(
            _size_like_gpus(spec, [gpu for gpu in LISTED_GPUS if (gpu.has_bf16, gpu.unified) == kind], options)
        )
    return Sizing(summary.model, summary.max_model_len, [Row(gpu, plans.get(gpu)) for gpu in LISTED_GPUS])


def _size_like_gpus(spec: ModelSpec, gpus: Sequence[Gpu], options: Options) -> Iterator[tuple[Gpu, Plan]]:
    """`gpus` differ only in size and speed, so a smaller one never needs fewer."""
    try:
        planner, least = Planner(as_run_on(spec, gpus, options), options), 1
    except InputError:  # they lack the type that a flag asks for
        return
    for gpu in reversed(gpus):
        if not (plan := _fewest(planner, gpu, options, least)):
            return
        yield gpu, plan
        least = len(plan.devices)


def _fewest(planner: Planner, gpu: Gpu, options: Options, least: int) -> Plan | None:
    for count in range(max(least, planner.min_bytes(options) // gpu.total_bytes), MAX_GPUS + 1):
        if plan := planner.resident_plan(described_machines([gpu] * count, options), options):
            return plan if len(plan.devices) == count else None  # fewer would do, but for the user's own flags
    return None


def described_machines(gpus: Sequence[Gpu], options: Options) -> Hardware:
    """Their disks are ample, and so is their RAM unless it is the GPU's; only flags limit them."""
    unified_bytes = min((gpu.total_bytes for gpu in gpus if gpu.unified), default=None)
    per_machine = 1 if unified_bytes else GPUS_PER_MACHINE
    disk = Disk(Path(options.kv_disk_dir or "~/.cache/tonnage"), AMPLE_BYTES)
    nodes = ceil_div(len(gpus), per_machine)
    return Hardware(
        threads=16,
        total_bytes=unified_bytes or AMPLE_BYTES,
        available_bytes=less_margin(unified_bytes) if unified_bytes else AMPLE_BYTES,
        process_bytes=0,
        disk=disk,
        gpus=tuple(gpus),
        nodes=nodes,
        max_ranks_per_node=per_machine if nodes > 1 else None,
    )
