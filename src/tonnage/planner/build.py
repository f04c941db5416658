"""From the ledger that the ladder settled on to the plan: its figures, each rung's reason and cost, or the refusal."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import replace

from tonnage.core.sizes import format_bytes
from tonnage.planner.candidate import Candidate
from tonnage.planner.memory.budgets import DEFAULT_GPU_SHARE
from tonnage.planner.plan import Decision, Device, Host, ModelSummary, Plan, RankPlan, Spill
from tonnage.planner.problem import ShardSizes
from tonnage.planner.stages import Stage
from tonnage.spec.kv_layout import PAGE_TOKENS
from tonnage.spec.weights import FLOAT_BYTES, Matrix


def summarize(whole: ShardSizes) -> ModelSummary:
    """All but the KV cache, which depends on the context."""
    spec, numbers = whole.spec, Counter[str]()
    for matrix in (weight for weight in spec.weights if isinstance(weight, Matrix)):
        if matrix.quantized:
            numbers[matrix.quantized.number] += matrix.parameters
    weight_bytes = whole.weight_bytes + spec.parameters_apart * FLOAT_BYTES[spec.dtype]
    quantization = max(numbers, key=numbers.__getitem__, default=None)
    return ModelSummary(spec.architecture, spec.parameters, weight_bytes, 0, spec.dtype, quantization)


def write_plan(ledger: Candidate, first_try: Candidate, model: ModelSummary) -> Plan:
    problem, whole_cache = ledger.problem, ledger.problem.share.whole_cache
    kv_bytes = whole_cache.pages_for(ledger.context, ledger.chunk_tokens) * whole_cache.page_bytes
    devices = []
    for rank, room in enumerate(problem.rooms):
        items = ledger.items(ledger.stages[rank // problem.parallel.tensor])
        budget = min(room.ceiling_bytes, max(room.budget_bytes, sum(items.values())))
        total = problem.hardware.gpus[rank].total_bytes if problem.on_gpu else budget
        devices.append(Device(room.name, total, budget, items))
    return Plan(
        refusal=_refusal(ledger),
        model=replace(model, kv_bytes=kv_bytes),
        max_model_len=ledger.context,
        resident_tokens=ledger.resident_tokens,
        parallel=problem.parallel,
        devices=tuple(devices),
        idle_gpus=max(0, len(problem.hardware.gpus) - len(devices)),
        host=Host(ledger.host_budget_bytes, ledger.host_peak_bytes, ledger.reserve_bytes),
        spill=Spill(ledger.host_tier_bytes, ledger.disk_pages * ledger.spilled_page_bytes, ledger.streamed_bytes),
        decisions=tuple(_decisions(ledger, first_try, devices)),
        options=(),
        cache=ledger.cache,
        unified=problem.unified,
        stages=tuple(_rank_plan(ledger, stage) for stage in ledger.stages),
    )


def _rank_plan(ledger: Candidate, stage: Stage) -> RankPlan:
    buffers = {"weights": stage.weight_bytes, "kv_cache": ledger.items(stage)["kv_cache"]}
    if ledger.host_pages:
        buffers["kv_host"] = ledger.host_pages * stage.cache.spilled_page_bytes
    if stage.adapter_bytes:
        buffers["adapters"] = stage.adapter_bytes
    if stage.streamed_layers:
        buffers["layer_staging"] = stage.layer_staging_bytes
    return RankPlan(
        layers=stage.layers,
        threads=ledger.problem.threads,
        step=ledger.step,
        graph_sizes=ledger.graph_sizes,
        buffers=buffers | ledger.activations | ledger.staging,
        cache=stage.cache,
        pool_pages=ledger.pool_pages,
        host_pages=ledger.host_pages,
        disk_pages=ledger.disk_pages,
        staging_pages=ledger.staging_pages,
        disk_folder=ledger.problem.hardware.disk.folder,
        embedding_resident=ledger.embedding_resident,
        streamed_layers=stage.streamed_layers,
        streamed_bytes=stage.streamed_bytes,
        weights_on_host=ledger.weights_on_host,
    )


def _need(ledger: Candidate) -> str:
    each = " on each device" if ledger.problem.parallel.ranks > 1 else ""
    return f"{ledger.context:,} tokens need {format_bytes(ledger.context_pages * ledger.page_bytes)} of KV cache{each}"


def _refusal(ledger: Candidate) -> str | None:
    problem, options, disk = ledger.problem, ledger.problem.options, ledger.problem.hardware.disk
    device, pool = "the GPU" if problem.on_gpu else "memory", format_bytes(ledger.pool_pages * ledger.page_bytes)
    if ledger.shortfall_bytes:
        kind, budget, shortfall = ledger.overrun
        with_pool = f", with a KV pool of {pool}" if options.kv_cache_memory_bytes else ""
        return (
            f"even with its weights streamed it needs at least {format_bytes(budget + shortfall)} of {kind}"
            f"{with_pool}; the budget is {format_bytes(budget)}, {format_bytes(shortfall)} short"
        )
    if ledger.host_peak_bytes > ledger.host_budget_bytes:
        peak, budget_text = format_bytes(ledger.host_peak_bytes), format_bytes(ledger.host_budget_bytes)
        return f"its processes need {peak} of host memory, and the budget is {budget_text}"
    lacking = f"{disk.folder} {disk.problem or f'has {format_bytes(disk.free_bytes)} free'} (see --kv-disk-dir)"
    if ledger.disk_weight_bytes > disk.free_bytes:
        return f"{format_bytes(ledger.streamed_bytes)} of its weights must stream from disk, but {lacking}"
    if ledger.holds_context:
        return None

    lower_pages = ledger.host_pages + ledger.disk_pages
    if ledger.cache.transient:
        reason = "an encoder cannot spill"
    elif ledger.pool_pages < ledger.least_pool_pages:
        reason = f"spilling needs a pool of {format_bytes(ledger.least_pool_pages * ledger.page_bytes)}"
    elif ledger.pool_pages + lower_pages > ledger.context_pages:  # one page must be free, to exchange two
        return None
    elif options.kv_disk_bytes is None or options.kv_disk_bytes > disk.free_bytes:
        reason = lacking
    elif lower_pages:
        reason = f"the spill tiers hold only {format_bytes(lower_pages * ledger.page_bytes)} more"
    else:
        reason = "spilling is off"
    return f"{_need(ledger)}; {device} has {pool} for it, and {reason}"


def _decisions(ledger: Candidate, first: Candidate, devices: list[Device]) -> Iterator[Decision]:
    problem, options = ledger.problem, ledger.problem.options
    if extra := max(d.budget_bytes - room.budget_bytes for d, room in zip(devices, problem.rooms, strict=True)):
        why = f"{_need(ledger)}, which takes {format_bytes(extra)} more than {DEFAULT_GPU_SHARE} of the GPU"
        yield Decision("raise_gpu_share", why, "less room for other programs on the GPU")
    if not ledger.embedding_resident:
        why = f"memory is short, and the {format_bytes(problem.share.embedding_bytes)} embedding table is only indexed"
        yield Decision("embedding_off_device", why, "one small read of the checkpoint for each token")
    if ledger.chunk_tokens < first.chunk_tokens:
        freed = format_bytes(sum(first.activations.values()) - sum(ledger.activations.values()))
        why = f"memory is short, and chunks of {ledger.chunk_tokens} tokens, not {first.chunk_tokens}, free {freed}"
        yield Decision("shrink_chunk", why, "long prompts take more steps, at nearly the same speed")
    if len(ledger.graph_sizes) < len(first.graph_sizes):
        why = f"memory is short, so graphs are captured for up to {ledger.graph_sizes[-1]} requests"
        yield Decision("shrink_graphs", why, "larger batches launch their kernels one by one")
    if problem.parallel.ranks > 1 and not (options.tensor_parallel_size or options.pipeline_parallel_size):
        why = f"one GPU does not hold the model and its context, so it runs as {' '.join(problem.parallel.flags)}"
        yield Decision("use_all_gpus", why, "the GPUs exchange activations in each step")
    if ledger.spills and not ledger.holds_context:
        token_bytes = ledger.spilled_page_bytes * len(ledger.cache.groups) // PAGE_TOKENS
        why = f"{_need(ledger)}, and the pool has {format_bytes(ledger.pool_pages * ledger.page_bytes)}"
        cost = (
            f"past {ledger.resident_tokens:,} tokens, each step reads up to {format_bytes(token_bytes)} for each "
            f"further token from {'disk' if ledger.disk_pages else 'host RAM'}; results are the same"
        )
        yield Decision("spill_kv", why, cost)
    if ledger.streamed_bytes:
        weights = format_bytes(problem.parallel.tensor * problem.share.weight_bytes)
        budget = format_bytes(sum(device.budget_bytes for device in devices))
        why = f"{weights} of weights and the smallest pool do not fit in {budget}"
        cost = (
            f"each step reads {sum(stage.streamed_count for stage in ledger.stages)} of "
            f"{len(problem.share.layer_bytes)} layers ({format_bytes(ledger.streamed_bytes)}) from "
            f"{'host RAM' if ledger.weights_on_host else 'disk'}; results are the same"
        )
        yield Decision("stream_weights", why if ledger.least_pool else "--cpu-offload-gb asks for it", cost)
