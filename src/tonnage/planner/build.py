"""Builds the `Plan` from the ladder's chosen candidate: its figures, each rung's reason and cost, or the refusal."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import replace

from tonnage.core.files.pack_folder import pack_folder
from tonnage.core.sizes import format_bytes
from tonnage.planner.candidate import Candidate
from tonnage.planner.memory.budgets import DEFAULT_GPU_UTILIZATION
from tonnage.planner.plan import Decision, Device, ExpertPlan, Host, ModelSummary, Plan, RankPlan, Spill
from tonnage.planner.problem import ShardSizes
from tonnage.planner.stages import Stage
from tonnage.spec.kv_layout import PAGE_TOKENS
from tonnage.spec.weights.layout import bundle_bytes
from tonnage.spec.weights.tensors import FLOAT_BYTES, Matrix


def summarize(whole: ShardSizes) -> ModelSummary:
    """All but the KV cache, which depends on the context."""
    spec, numbers = whole.spec, Counter[str]()
    for matrix in (weight for weight in spec.weights if isinstance(weight, Matrix)):
        if matrix.quantized:
            numbers[matrix.quantized.number] += matrix.parameters
    weight_bytes = whole.weight_bytes + spec.parameters_apart * FLOAT_BYTES[spec.dtype]
    quantization = max(numbers, key=numbers.__getitem__, default=None)
    return ModelSummary(spec.architecture, spec.parameters, weight_bytes, 0, spec.dtype, quantization)


def write_plan(candidate: Candidate, first_try: Candidate, model: ModelSummary) -> Plan:
    problem, cache = candidate.problem, candidate.problem.shard.unsharded_cache
    kv_bytes = cache.pages_for(candidate.context, candidate.chunk_tokens) * cache.page_bytes
    devices = []
    for rank, device in enumerate(problem.device_budgets):
        items = candidate.items(candidate.stages[rank // problem.parallel.tensor])
        if rank:  # the other ranks of its stage leave the room unused
            items.pop("draft_model", None)
        budget = min(device.ceiling_bytes, max(device.budget_bytes, sum(items.values())))
        total = problem.hardware.gpus[rank].total_bytes if problem.device == "cuda" else budget
        devices.append(Device(device.name, total, budget, items))
    return Plan(
        refusal=_refusal(candidate),
        model=replace(model, kv_bytes=kv_bytes),
        max_model_len=candidate.context,
        resident_tokens=candidate.resident_tokens,
        parallel=problem.parallel,
        devices=tuple(devices),
        idle_gpus=max(0, len(problem.hardware.gpus) - len(devices)),
        host=Host(candidate.host_budget_bytes, candidate.host_peak_bytes, candidate.reserve_bytes),
        spill=Spill(
            host_bytes=candidate.host_tier_bytes,
            disk_bytes=candidate.disk_pages * candidate.spilled_page_bytes,
            weight_bytes=candidate.streamed_bytes,
            expert_bytes=candidate.expert_bytes,
            expert_cache_bytes=candidate.expert_cache_bytes,
        ),
        decisions=tuple(_decisions(candidate, first_try, devices)),
        options=(),
        cache=candidate.cache,
        unified=problem.unified,
        gpu_warning=problem.hardware.gpu_warning,
        loop_process=problem.loop_process,
        draft=problem.draft,
        stages=tuple(_rank_plan(candidate, stage) for stage in candidate.stages),
    )


def _rank_plan(candidate: Candidate, stage: Stage) -> RankPlan:
    buffers = {"weights": stage.weight_bytes, "kv_cache": candidate.items(stage)["kv_cache"]}
    host_buffers = {"kv_host": candidate.host_pages * stage.cache.spilled.page_bytes} if candidate.host_pages else {}
    if stage.adapter_bytes:
        buffers["adapters"] = stage.adapter_bytes
    if stage.streamed_layers:
        buffers["layer_staging"] = stage.layer_staging_bytes
    experts = _expert_plan(candidate, stage)
    if experts:
        if experts.copied:
            buffers["expert_staging"] = stage.expert_staging_bytes
        in_ram = host_buffers if candidate.problem.ram_is_a_tier else buffers
        in_ram["experts"] = experts.cache_slots * experts.slot_bytes or experts.size_bytes
        host_buffers |= candidate.expert_activations(stage)
    return RankPlan(
        layers=stage.layers,
        threads=candidate.problem.threads,
        step=candidate.step,
        graph_sizes=candidate.graph_sizes,
        draft_graph_sizes=candidate.draft_graph_sizes,
        buffers=buffers | candidate.activations | candidate.staging,
        cache=stage.cache,
        pool_pages=candidate.pool_pages,
        host_pages=candidate.host_pages,
        disk_pages=candidate.disk_pages,
        staging_pages=candidate.staging_pages,
        disk_folder=candidate.problem.hardware.disk.folder,
        embedding_resident=candidate.embedding_resident,
        streamed_layers=stage.streamed_layers,
        streamed_bytes=stage.streamed_bytes,
        weights_on_host=candidate.weights_on_host,
        host_buffers=host_buffers,
        experts=experts,
    )


def _expert_plan(candidate: Candidate, stage: Stage) -> ExpertPlan | None:
    if not stage.offloaded_count:
        return None
    streamed_bytes = 0 if candidate.weights_on_host else candidate.streamed_bytes
    return ExpertPlan(
        layers=stage.offloaded_layers,
        size_bytes=stage.offloaded_bytes,
        cache_slots=candidate.cache_slots(stage),
        slot_bytes=stage.slot_bytes,
        copied=stage.copies_experts,
        spill_bytes=streamed_bytes + candidate.disk_pages * candidate.spilled_page_bytes,
    )


def _need(candidate: Candidate) -> str:
    each = " on each device" if candidate.problem.parallel.ranks > 1 else ""
    size = format_bytes(candidate.context_pages * candidate.page_bytes)
    return f"{candidate.context:,} tokens need {size} of KV cache{each}"


def _refusal(candidate: Candidate) -> str | None:
    problem, options, disk = candidate.problem, candidate.problem.options, candidate.problem.hardware.disk
    device = "the GPU" if problem.device == "cuda" else "memory"
    pool = format_bytes(candidate.pool_pages * candidate.page_bytes)
    if candidate.shortfall_bytes:
        kind, budget, shortfall = candidate.overrun
        with_pool = f", with a KV pool of {pool}" if options.kv_cache_memory_bytes else ""
        draft_bytes = problem.first_stage_items.get("draft_model")
        for_draft = f", of which {format_bytes(draft_bytes)} for the draft model" if draft_bytes else ""
        return (
            f"even with its weights streamed it needs at least {format_bytes(budget + shortfall)} of {kind}"
            f"{with_pool}{for_draft}; the budget is {format_bytes(budget)}, {format_bytes(shortfall)} short"
        )
    if candidate.host_peak_bytes > candidate.host_budget_bytes:
        peak, budget_text = format_bytes(candidate.host_peak_bytes), format_bytes(candidate.host_budget_bytes)
        return f"its processes need {peak} of host memory, and the budget is {budget_text}"
    lacking = f"{disk.folder} {disk.problem or f'has {format_bytes(disk.free_bytes)} free'} (see --kv-disk-dir)"
    if candidate.disk_weight_bytes > disk.free_bytes:
        experts = 0 if candidate.experts_on_host else candidate.expert_bytes
        size = format_bytes(experts + (0 if candidate.weights_on_host else candidate.streamed_bytes))
        return f"{size} of its weights must {'be read' if experts else 'stream'} from disk, but {lacking}"
    if candidate.holds_context:
        return None

    lower_pages = candidate.host_pages + candidate.disk_pages
    if candidate.cache.transient:
        reason = "an encoder cannot spill"
    elif candidate.pool_pages < candidate.min_pool_pages:
        reason = f"spilling needs a pool of {format_bytes(candidate.min_pool_pages * candidate.page_bytes)}"
    elif candidate.pool_pages + lower_pages > candidate.context_pages:  # one page must be free, to exchange two
        return None
    elif options.kv_disk_bytes is None or options.kv_disk_bytes > disk.free_bytes:
        reason = lacking
    elif lower_pages:
        reason = f"the spill tiers hold only {format_bytes(lower_pages * candidate.page_bytes)} more"
    else:
        reason = "spilling is off"
    return f"{_need(candidate)}; {device} has {pool} for it, and {reason}"


def _decisions(candidate: Candidate, first: Candidate, devices: list[Device]) -> Iterator[Decision]:
    problem, options = candidate.problem, candidate.problem.options
    extra = max(
        final.budget_bytes - usual.budget_bytes for final, usual in zip(devices, problem.device_budgets, strict=True)
    )
    if extra:
        need = "it keeps all the weights that it can" if candidate.floor_tokens else _need(candidate)
        why = f"{need}, which takes {format_bytes(extra)} more than {DEFAULT_GPU_UTILIZATION} of the GPU"
        yield Decision("raise_gpu_share", why, "less room for other programs on the GPU")
    if not candidate.embedding_resident:
        spec = problem.shard.spec
        size = format_bytes(bundle_bytes(spec.offloadable_tables, spec.dtype))
        kind = "embedding" if spec.offloadable_tables == (spec.embedding,) else "per-layer embedding"
        tables = f"{kind} table is" if len(spec.offloadable_tables) == 1 else "of embedding tables are"
        why = f"memory is short, and the {size} {tables} only indexed"
        yield Decision("embedding_off_device", why, "one small read of the checkpoint for each token")
    if candidate.chunk_tokens < first.chunk_tokens:
        freed = format_bytes(sum(first.activations.values()) - sum(candidate.activations.values()))
        why = f"memory is short, and chunks of {candidate.chunk_tokens} tokens, not {first.chunk_tokens}, free {freed}"
        yield Decision("shrink_chunk", why, "long prompts take more steps, at nearly the same speed")
    if len(candidate.graph_sizes) < len(first.graph_sizes):
        why = f"memory is short, so graphs are captured for up to {candidate.graph_sizes[-1]} requests"
        yield Decision("shrink_graphs", why, "larger batches launch their kernels one by one")
    if problem.parallel.ranks > 1 and not (options.tensor_parallel_size or options.pipeline_parallel_size):
        why = f"one GPU does not hold the model and its context, so it runs as {' '.join(problem.parallel.flags)}"
        yield Decision("use_all_gpus", why, "the GPUs exchange activations in each step")
    if candidate.spills and not candidate.holds_context:
        groups = candidate.cache.groups
        growing = sum(group.window is None for group in groups) or len(groups)
        token_bytes = candidate.spilled_page_bytes * growing // PAGE_TOKENS
        why = f"{_need(candidate)}, and the pool has {format_bytes(candidate.pool_pages * candidate.page_bytes)}"
        cost = (
            f"past {candidate.resident_tokens:,} tokens, each step reads up to {format_bytes(token_bytes)} for each "
            f"further token from {'disk' if candidate.disk_pages else 'host RAM'}; results are the same"
        )
        yield Decision("spill_kv", why, cost)
    weights = format_bytes(problem.parallel.tensor * problem.shard.weight_bytes)
    budget = format_bytes(sum(device.budget_bytes for device in devices))
    why, asked = f"{weights} of weights and the smallest pool do not fit in {budget}", "--cpu-offload-gb asks for it"
    if candidate.expert_bytes:
        yield Decision("experts_off_device", why if candidate.offloads_experts else asked, _expert_cost(candidate))
    if candidate.streamed_bytes:
        cost = (
            f"each step reads {sum(stage.streamed_count for stage in candidate.stages)} of "
            f"{len(problem.shard.layer_bytes)} layers ({format_bytes(candidate.streamed_bytes)}) from "
            f"{'host RAM' if candidate.weights_on_host else 'disk'}; results are the same"
        )
        yield Decision("stream_weights", why if candidate.streams else asked, cost)


def _expert_cost(candidate: Candidate) -> str:
    problem, layers = candidate.problem, sum(stage.offloaded_count for stage in candidate.stages)
    place = "in host RAM"
    if not candidate.experts_on_host:
        folder, cache = pack_folder(problem.hardware.disk.folder), format_bytes(candidate.expert_cache_bytes)
        place = f"on disk, behind a cache of {cache}; the first start packs them into {folder}"
    use = "a step reads those that its tokens chose"
    if problem.device == "cuda":
        use = (
            "the chosen ones are copied to the GPU" if problem.copies_experts else "the CPU multiplies the chosen ones"
        )
    return (
        f"the routed experts of {layers} of {len(problem.shard.layer_bytes)} layers "
        f"({format_bytes(candidate.expert_bytes)}) are {place}; {use}; results are the same"
    )
