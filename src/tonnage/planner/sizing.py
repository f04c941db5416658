"""Plans for GPUs that are described, not present, and how many of them a model needs."""

from dataclasses import asdict, replace
from pathlib import Path
from typing import Any, NamedTuple

from tonnage.core.errors import InputError
from tonnage.core.options import Options
from tonnage.core.sizes import ceil_div
from tonnage.models.spec import ModelSpec
from tonnage.planner.catalogue import CATALOGUE, MOST_GPUS, why_unsupported
from tonnage.planner.hardware import Disk, Gpu, Hardware
from tonnage.planner.ladder import Planner, as_run_on
from tonnage.planner.plan import AMPLE_BYTES, ModelSummary, Option, Plan

GPUS_PER_MACHINE = 8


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


def plan_for_gpus(spec: ModelSpec, gpu: Gpu, count: int, options: Options) -> Plan:
    """If it spills, its options include the number of these GPUs with which it would not."""
    planner = Planner(as_run_on(spec, [gpu], options), options)
    plan = planner.plan_with_options(described_machines(gpu, count, options))
    if plan.is_resident or options.max_model_len == "auto":
        return plan
    free = replace(options, tensor_parallel_size=None, pipeline_parallel_size=None)
    if not (larger := _fewest(planner, gpu, free, count + 1)):
        return plan
    flags = ["--gpu-count", str(len(larger.devices)), *(larger.parallel.flags if free != options else ())]
    more = Option(flags, False, larger.resident_tokens, "same results; all at full speed")
    lossless = sum(not option.lossy for option in plan.options)
    return replace(plan, options=(*plan.options[:lossless], more, *plan.options[lossless:]))


def size_every_gpu(spec: ModelSpec, options: Options) -> Sizing:
    if options.tensor_parallel_size or options.pipeline_parallel_size or options.max_model_len == "auto":
        raise InputError(
            "--gpu all finds the parallel sizes that hold a given context: leave out --tensor-parallel-size, "
            "--pipeline-parallel-size and --max-model-len auto",
            "gpu",
        )
    planner, rows, least = Planner(spec, options), [], 1
    for gpu in sorted(CATALOGUE.values(), key=lambda gpu: -gpu.total_bytes):  # a smaller card never needs fewer
        plan = _fewest(planner, gpu, options, least)
        rows.append(Row(gpu, plan))
        least = len(plan.devices) if plan else MOST_GPUS + 1
    some = rows[0].plan or planner.plan(described_machines(rows[0].gpu, 1, options), options)
    return Sizing(some.model, some.max_model_len, rows[::-1])


def _fewest(planner: Planner, gpu: Gpu, options: Options, least: int) -> Plan | None:
    for count in range(max(least, planner.least_bytes(options) // gpu.total_bytes), MOST_GPUS + 1):
        if plan := planner.resident_plan(described_machines(gpu, count, options), options):
            return plan if len(plan.devices) == count else None  # fewer would do, but for the user's own flags
    return None


def described_machines(gpu: Gpu, count: int, options: Options) -> Hardware:
    """Their RAM and disks are ample; only flags limit them."""
    disk = Disk(Path(options.kv_disk_dir or "~/.cache/tonnage"), AMPLE_BYTES)
    nodes = ceil_div(count, GPUS_PER_MACHINE)
    return Hardware(
        threads=16,
        total_bytes=AMPLE_BYTES,
        available_bytes=AMPLE_BYTES,
        process_bytes=0,
        disk=disk,
        gpus=(gpu,) * count,
        nodes=nodes,
        most_ranks_on_node=GPUS_PER_MACHINE if nodes > 1 else None,
    )
