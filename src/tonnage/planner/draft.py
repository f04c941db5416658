"""The plan of a draft model. It is small, so it is never sharded or offloaded: it lies whole on the first rank."""

from dataclasses import replace

from tonnage.core.options import DraftModel
from tonnage.planner.build import write_plan
from tonnage.planner.candidate import Candidate
from tonnage.planner.plan import ModelSummary, Parallel, Plan
from tonnage.planner.problem import Problem, ShardSizes

# It sees this much of a sequence, unless its `max_model_len` says otherwise. Its KV is often half as large as the
# served model's, so a full context of it would cost more than it gains.
_DEFAULT_CONTEXT_TOKENS = 4096
_CHUNK_TOKENS = 512
_MAX_SEQUENCES = 7  # a step with more has no drafts
_POOL_SHARE = 32  # its pool holds one context, and more while that takes at most this part of the device's budget


def plan_draft(target: Problem, settings: DraftModel, sizes: ShardSizes, summary: ModelSummary) -> Plan:
    """`sizes` and `summary` are the draft model's."""
    spec, options = sizes.spec, target.options
    limits = [settings.max_model_len or _DEFAULT_CONTEXT_TOKENS, spec.max_context]
    limits += [rope.short_tokens for rope in spec.ropes if rope.short_tokens]  # past it, all angles would change
    limits.append(options.max_model_len if isinstance(options.max_model_len, int) else target.shard.spec.max_context)
    context = min(limits)
    chunk_tokens = min(_CHUNK_TOKENS, options.max_num_batched_tokens or _CHUNK_TOKENS)
    sequences = min(options.max_num_seqs, _MAX_SEQUENCES * target.parallel.pipeline)

    cache = sizes.cache
    context_bytes = (cache.pages_for(context, chunk_tokens) + cache.state_pages) * cache.page_bytes  # with a backup
    spare_bytes = target.device_budgets[0].budget_bytes // _POOL_SHARE
    pool_bytes = max(context_bytes, min(sequences * context_bytes, spare_bytes))

    own = replace(options, max_num_seqs=sequences, kv_cache_memory_bytes=pool_bytes, offload_weight_bytes=0)
    hardware = replace(target.hardware, threads=target.threads, nodes=1, gpus=target.hardware.gpus[:1])
    graph_rows = sequences if hardware.gpus and not options.enforce_eager else 0
    candidate = Candidate(Problem(sizes, hardware, own, Parallel()), context, chunk_tokens, graph_rows)
    return write_plan(candidate, candidate, summary)
