"""The fit ladder: lossless rungs, cheapest first, each taken only as far as needed."""

from bisect import bisect_left
from dataclasses import replace

from tonnage.core.errors import InputError
from tonnage.core.options import Options
from tonnage.core.sizes import format_bytes
from tonnage.models.spec import ModelSpec
from tonnage.models.weights import FLOAT_BYTES
from tonnage.planner.cache import PAGE_TOKENS
from tonnage.planner.hardware import Hardware
from tonnage.planner.ledger import MIN_POOL_TOKENS, Ledger, Problem
from tonnage.planner.plan import Decision, Device, Host, ModelSummary, Plan, Spill
from tonnage.planner.remedies import find_options

# On a CPU, prefill is no faster with longer chunks, and running requests wait for a whole chunk.
_CHUNK_TOKENS = 512
# Below this, a chunk no longer hides the reading of streamed weights and spilled pages.
_LEAST_CHUNK_TOKENS = 256


def make_plan(spec: ModelSpec, hardware: Hardware, options: Options) -> Plan:
    """A pure function. A plan that does not fit is returned too, with the reason and the flags that would work."""

    def plan_with(changed: Options) -> Plan:
        problem = Problem(spec, hardware, changed)
        return _written(_climb(problem, _context(problem)))

    plan = plan_with(options)
    return replace(plan, options=find_options(plan, options, hardware, plan_with))


def _context(problem: Problem) -> int:
    asked, most = problem.options.max_model_len, problem.spec.max_context
    if asked is None:
        return most
    if asked == "auto":
        too_long = bisect_left(range(1, most + 1), True, key=lambda tokens: not _climb(problem, tokens).holds_context)
        return too_long or min(most, MIN_POOL_TOKENS)
    if asked > most and not problem.options.allow_long_max_model_len:
        raise InputError(
            f"--max-model-len {asked} is more than the {most} tokens that the model's config allows; lower it, add "
            "RoPE scaling with --hf-overrides, or set VLLM_ALLOW_LONG_MAX_MODEL_LEN=1 and expect worse output there",
            "max_model_len",
        )
    return asked


def _first_try(problem: Problem, context: int) -> Ledger:
    """The layout that the user asked for, before any rung."""
    options = problem.options
    ledger = Ledger(
        problem,
        context,
        chunk_tokens=min(options.max_num_batched_tokens or _CHUNK_TOKENS, context * options.max_num_seqs),
        # Tiers that the user sized are there even if the context fits, to hold the prefix cache.
        spills=bool(options.kv_disk_bytes or (options.kv_host_bytes and options.kv_cache_memory_bytes)),
    )
    while ledger.streamed_bytes < options.offload_weight_bytes and ledger.streamed_count < len(problem.layer_bytes):
        ledger = replace(ledger, streamed_count=ledger.streamed_count + 1)
    return ledger


def _climb(problem: Problem, context: int) -> Ledger:
    options = problem.options
    ledger = _first_try(problem, context)

    def needs_room() -> bool:
        """With a pool of fixed size, freeing memory helps only while the whole is over the budget."""
        return ledger.shortfall_bytes > 0 if options.kv_cache_memory_bytes is not None else not ledger.holds_context

    def make_room() -> None:
        nonlocal ledger
        if needs_room() and not problem.spec.tied:
            ledger = replace(ledger, embedding_resident=False)
        while needs_room() and ledger.chunk_tokens > _LEAST_CHUNK_TOKENS:
            ledger = replace(ledger, chunk_tokens=max(_LEAST_CHUNK_TOKENS, ledger.chunk_tokens // 2))

    make_room()
    if ledger.pool_pages < ledger.context_pages and ledger.context_pages > ledger.least_pool_pages:
        spilling = replace(ledger, spills=True)
        if spilling.host_pages + spilling.disk_pages > 0:
            ledger = spilling
            make_room()
    if ledger.shortfall_bytes:
        counts = range(ledger.streamed_count, len(problem.layer_bytes) + 1)
        streaming = [replace(ledger, streamed_count=count, least_pool=True) for count in counts]
        ledger = min(streaming, key=lambda candidate: candidate.shortfall_bytes)  # the first that has none
    return ledger


def _refusal(ledger: Ledger) -> str | None:
    problem, cache, disk = ledger.problem, ledger.problem.cache, ledger.problem.hardware.disk
    pool = format_bytes(ledger.pool_pages * cache.page_bytes)
    if ledger.shortfall_bytes:
        fixed_pool = problem.options.kv_cache_memory_bytes is not None
        return (
            f"even with its weights streamed from disk it needs "
            f"{format_bytes(problem.budget_bytes + ledger.shortfall_bytes)} of memory"
            f"{f', with a KV pool of {pool}' if fixed_pool else ''}; "
            f"the budget is {format_bytes(problem.budget_bytes)}, {format_bytes(ledger.shortfall_bytes)} short"
        )
    lacking = f"{disk.folder} {disk.problem or f'has {format_bytes(disk.free_bytes)} free'} (see --kv-disk-dir)"
    if ledger.streamed_bytes > disk.free_bytes:
        return f"{format_bytes(ledger.streamed_bytes)} of its weights must stream from disk, but {lacking}"
    if ledger.holds_context:
        return None

    lower_pages = ledger.host_pages + ledger.disk_pages
    if ledger.pool_pages < ledger.least_pool_pages:
        reason = f"spilling needs a pool of {format_bytes(ledger.least_pool_pages * cache.page_bytes)}"
    elif ledger.pool_pages + lower_pages > ledger.context_pages:  # one page must be free, to exchange two
        return None
    elif problem.options.kv_disk_bytes is None or problem.options.kv_disk_bytes > disk.free_bytes:
        reason = lacking
    elif lower_pages:
        reason = f"the spill tiers hold only {format_bytes(lower_pages * cache.page_bytes)} more"
    else:
        reason = "spilling is off"
    need = format_bytes(ledger.context_pages * cache.page_bytes)
    return f"{ledger.context:,} tokens need {need} of KV cache; memory has {pool} for it, and {reason}"


def _decisions(ledger: Ledger) -> tuple[Decision, ...]:
    problem, cache = ledger.problem, ledger.problem.cache
    first = _first_try(problem, ledger.context)
    need = f"{ledger.context:,} tokens need {format_bytes(ledger.context_pages * cache.page_bytes)} of KV cache"
    decisions = []
    if not ledger.embedding_resident:
        why = f"memory is short, and the {format_bytes(problem.embedding_bytes)} embedding table is only indexed"
        decisions.append(Decision("embedding_off_device", why, "one small read of the checkpoint for each token"))
    if ledger.chunk_tokens < first.chunk_tokens:
        freed = format_bytes(first.fixed_items["activations"] - ledger.fixed_items["activations"])
        why = f"memory is short, and chunks of {ledger.chunk_tokens} tokens, not {first.chunk_tokens}, free {freed}"
        decisions.append(Decision("shrink_chunk", why, "long prompts take more steps, at nearly the same speed"))
    if ledger.spills and not ledger.holds_context:
        token_bytes = cache.page_bytes * len(cache.groups) // PAGE_TOKENS
        why = f"{need}, and the pool has {format_bytes(ledger.items['kv_cache'])}"
        cost = (
            f"past {ledger.resident_tokens:,} tokens, each step reads up to {format_bytes(token_bytes)} for each "
            f"further token from {'disk' if ledger.disk_pages else 'the host tier'}; results are the same"
        )
        decisions.append(Decision("spill_kv", why, cost))
    if ledger.streamed_layers:
        weights, budget = format_bytes(problem.weight_bytes), format_bytes(problem.budget_bytes)
        why = f"{weights} of weights and the smallest pool do not fit in {budget}"
        cost = (
            f"each step reads {ledger.streamed_count} of {len(problem.layer_bytes)} layers "
            f"({format_bytes(ledger.streamed_bytes)}) from disk; results are the same"
        )
        decisions.append(Decision("stream_weights", why if ledger.least_pool else "--cpu-offload-gb asks for it", cost))
    return tuple(decisions)


def _written(ledger: Ledger) -> Plan:
    problem, spec, cache = ledger.problem, ledger.problem.spec, ledger.problem.cache
    kv_bytes = ledger.context_pages * cache.page_bytes
    weight_bytes = problem.weight_bytes + spec.tower_parameters * FLOAT_BYTES[spec.dtype]
    buffers = {"weights": ledger.weight_bytes, "kv_cache": ledger.items["kv_cache"]}
    if ledger.host_pages:
        buffers["kv_host"] = ledger.host_tier_bytes
    return Plan(
        refusal=_refusal(ledger),
        model=ModelSummary(spec.architecture, spec.parameters, weight_bytes, kv_bytes, spec.dtype),
        max_model_len=ledger.context,
        resident_tokens=ledger.resident_tokens,
        devices=(Device("cpu", problem.budget_bytes, ledger.items),),
        host=Host(problem.budget_bytes, ledger.peak_bytes, ledger.reserve_bytes),
        spill=Spill(ledger.host_tier_bytes, ledger.disk_pages * cache.spilled_page_bytes, ledger.streamed_bytes),
        decisions=_decisions(ledger),
        options=(),
        threads=problem.hardware.threads,
        step=ledger.step,
        buffers=buffers | ledger.activations | ledger.staging,
        cache=cache,
        pool_pages=ledger.pool_pages,
        host_pages=ledger.host_pages,
        disk_pages=ledger.disk_pages,
        staging_pages=ledger.staging_pages,
        disk_folder=problem.hardware.disk.folder,
        embedding_resident=ledger.embedding_resident,
        streamed_layers=ledger.streamed_layers,
    )
