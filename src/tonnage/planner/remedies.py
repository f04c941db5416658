"""Flags that would make a plan fit, or spill less. Each is offered only after a plan was made with it."""

from bisect import bisect_left
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

from tonnage.core.options import Options
from tonnage.core.sizes import MIB, parse_size, size_flag
from tonnage.planner.hardware import Hardware
from tonnage.planner.ledger import MIN_POOL_TOKENS, least_pool_pages
from tonnage.planner.plan import Option, Plan

Planner = Callable[[Options], Plan]
Change = dict[str, Any]  # fields of Options, which are named as their flags are

_LOSSES = {"kv_cache_dtype": "slightly different results", "max_model_len": "shorter context"}


def find_options(plan: Plan, options: Options, hardware: Hardware, plan_with: Planner) -> tuple[Option, ...]:
    """Lossless ones first."""
    if _is_resident(plan):
        return ()
    found = []
    for change in _changes(plan, options, hardware, plan_with):
        other = plan_with(replace(options, **change))
        gains = other.resident_tokens > plan.resident_tokens or other.spill.weight_bytes < plan.spill.weight_bytes
        if other.fits and (not plan.fits or gains or _is_resident(other)):
            flags = [word for name, value in change.items() for word in _flag(name, value)]
            found.append(
                Option(flags, not _LOSSES.keys().isdisjoint(change), other.resident_tokens, _effect(other, change))
            )
    return tuple(found)


def _is_resident(plan: Plan) -> bool:
    return plan.fits and plan.resident_tokens == plan.max_model_len and not plan.spill.weight_bytes


def _changes(plan: Plan, options: Options, hardware: Hardware, plan_with: Planner) -> Iterator[Change]:
    if options.kv_cache_memory_bytes is not None:
        page_bytes = max(stage.cache.page_bytes for stage in plan.stages)
        context_pages = plan.cache.pages_for(plan.max_model_len, plan.step.rows)
        for pages in (context_pages,) if plan.fits else (context_pages, least_pool_pages(plan.cache)):
            yield {"kv_cache_memory_bytes": _as_written(pages * page_bytes)}
    if options.gpu_memory_utilization is not None:
        yield {"gpu_memory_utilization": 1.0}
    if options.gpu_memory_limit is not None and hardware.gpus:
        yield {"gpu_memory_limit": _as_written(max(gpu.total_bytes for gpu in hardware.gpus))}
    if options.memory_limit is not None and not (hardware.gpus and plan.fits):
        limits = range(options.memory_limit // MIB + 1, hardware.available_bytes // MIB + 1)
        for enough in (_is_resident,) if plan.fits else (_is_resident, lambda other: other.fits):
            least = bisect_left(
                limits, True, key=lambda mib: enough(plan_with(replace(options, memory_limit=mib * MIB)))
            )
            if least < len(limits):
                yield {"memory_limit": _as_written(limits[least] * MIB)}
    if options.kv_host_bytes is not None and hardware.gpus and not plan.fits:
        yield {"kv_host_bytes": _as_written(plan_with(replace(options, kv_host_bytes=None)).spill.host_bytes)}
    if options.kv_disk_bytes is not None and not plan.fits:
        spilling = plan_with(replace(options, kv_disk_bytes=None))
        yield {"kv_disk_bytes": _as_written(spilling.spill.disk_bytes)}
    if plan.cache.dtype in ("bf16", "fp16", "fp32"):
        yield {"kv_cache_dtype": "fp8_e4m3"}
    # A shorter context also needs a smaller reserve, so it may fit where nothing is resident now.
    shorter = plan.resident_tokens or MIN_POOL_TOKENS
    if shorter < plan.max_model_len:
        yield {"max_model_len": shorter}


def _as_written(size_bytes: int) -> int:
    return parse_size(size_flag(size_bytes))


def _flag(name: str, value: Any) -> tuple[str, str]:
    if name.endswith(("_bytes", "_limit")):
        value = size_flag(value - 1) if value else 0  # less one, as a tenth of a GiB is no whole number of bytes
    return "--" + name.replace("_", "-"), "fp8" if value == "fp8_e4m3" else str(value)


def _effect(plan: Plan, change: Change) -> str:
    losses = [loss for name, loss in _LOSSES.items() if name in change]
    notes = losses if "max_model_len" in change else ["full context", *(losses or ["same results"])]
    if plan.spill.weight_bytes:
        return f"{', '.join(notes)}; slow, as weights stream"
    if plan.resident_tokens < plan.max_model_len:
        return f"{', '.join(notes)}; slower past {plan.resident_tokens:,} tokens"
    return f"{', '.join(notes)}; all in memory"
