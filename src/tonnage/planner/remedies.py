"""Flags that would make a plan fit, spill less, run faster or use idle GPUs. Each is proved by a plan made with it."""

from bisect import bisect_left
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

from tonnage.core.errors import InputError
from tonnage.core.options import Options
from tonnage.core.sizes import GIB, MIB, format_bytes, parse_size, size_flag
from tonnage.planner.candidate import MIN_POOL_TOKENS, min_pool_pages
from tonnage.planner.hardware.detect import Hardware
from tonnage.planner.plan import Parallel, Plan, Remedy
from tonnage.planner.precision import half_dtype
from tonnage.spec.image_tower import ImageTower

Change = dict[str, Any]  # fields of Options, which are named as their flags are

_FLAG_VALUES = {"fp8_e4m3": "fp8", "bf16": "bfloat16", "fp16": "float16"}
_LOSSES = {
    "dtype": "slightly different results",
    "kv_cache_dtype": "slightly different results",
    "quantization": "slightly different results",
    "max_model_len": "shorter context",
    "mm_processor_kwargs": "scales larger images down",
    "max_image_pixels": "refuses larger images",
    "language_model_only": "no images",
}
_IMAGE_PIXELS = (16_000_000, 12_500_000, 8_500_000, 4_000_000, 2_100_000)  # among them a phone's photograph, 4K and HD
_SCALED_PIXELS = 2**21  # a screenshot in HD keeps its size
_SHORT_CONTEXT_TOKENS = 8192  # to offer where the pool takes the room of weights
_WORTHWHILE_GAIN = 1.1  # in speed, of a change that only brings back some weights


@dataclass(frozen=True)
class RemedyFinder:
    """Finds a plan's remedies, by planning again with each change of flags."""

    plan: Plan
    options: Options
    hardware: Hardware
    plan_with: Callable[[Options], Plan]
    quantizable: bool  # the checkpoint holds floats
    tower: ImageTower | None

    def find(self) -> tuple[Remedy, ...]:
        """Lossless ones first, and the others by how much they lose."""
        if self.plan.is_resident:
            return tuple(self._for_idle_gpus())
        changes = {tuple(change.items()): change for change in self._lossless_changes()}.values()  # each once
        lossless = filter(None, map(self._remedy, changes))
        return (*sorted(lossless, key=lambda remedy: -remedy.resident_tokens), *self._lossy_remedies())

    def _with(self, change: Change) -> Plan:
        return self.plan_with(replace(self.options, **change))

    def _remedy(self, change: Change, other: Plan | None = None) -> Remedy | None:
        plan, other = self.plan, other or self._with(change)
        gains = other.merit > plan.merit or other.offloaded_bytes < plan.offloaded_bytes
        gains = gains or (plan.has_weights_on_disk and not other.has_weights_on_disk)
        if not other.fits or (plan.fits and not gains and not other.is_resident):
            return None
        if self._gains_little(other):
            return None
        flags = [word for name, value in change.items() for word in flag_words(name, value)]
        lossy, effect = not _LOSSES.keys().isdisjoint(change), with_speed(_effect(other, change), plan, other)
        return Remedy(flags, lossy, other.resident_tokens, effect, other.decode_speed)

    def _gains_little(self, other: Plan) -> bool:
        before, after = self.plan.decode_speed, other.decode_speed
        if not (before and after and other.offloaded_bytes) or other.resident_tokens > self.plan.resident_tokens:
            return False
        return after < _WORTHWHILE_GAIN * before

    def _layouts(self) -> Iterator[tuple[Change, Plan]]:
        """The other ways to use all the GPUs, the largest tensor size first."""
        count = len(self.hardware.gpus)
        for tensor in range(min(count, self.hardware.max_ranks_per_node or count), 0, -1):
            if count % tensor == 0 and Parallel(tensor, count // tensor) != self.plan.parallel:
                change = {"tensor_parallel_size": tensor, "pipeline_parallel_size": count // tensor}
                try:
                    yield change, self._with(change)
                except InputError:  # the model cannot be cut that way
                    continue

    def _for_idle_gpus(self) -> Iterator[Remedy]:
        if not self.plan.idle_gpus:
            return
        for _, other in self._layouts():
            if other.is_resident:
                effect = (
                    f"uses all {len(other.devices)} GPUs; the KV cache holds {other.pool_tokens:,} tokens, "
                    f"not {self.plan.pool_tokens:,}"
                )
                yield Remedy(other.parallel.flags, False, other.resident_tokens, effect, other.decode_speed)
                return

    def _least(self, name: str, values: Sequence[Any], enough: Callable[[Plan], bool]) -> Iterator[Change]:
        if values and enough(self._with({name: values[-1]})):
            yield {name: values[bisect_left(values, True, key=lambda value: enough(self._with({name: value})))]}

    def _lossless_changes(self) -> Iterator[Change]:
        plan, options, hardware = self.plan, self.options, self.hardware
        if options.kv_cache_memory_bytes is not None:
            page_bytes = max(stage.cache.page_bytes for stage in plan.stages)
            context_pages = plan.cache.pages_for(plan.max_model_len, plan.step.rows)
            min_pages = min_pool_pages(plan.cache, plan.step.bidirectional_tokens)
            for pages in (context_pages,) if plan.fits else (context_pages, min_pages):
                yield {"kv_cache_memory_bytes": as_written(pages * page_bytes)}
        if options.offload_weight_bytes:
            yield {"offload_weight_bytes": 0}
        if (utilization := options.gpu_memory_utilization) is not None:
            higher = [percent / 100 for percent in range(1, 101) if percent / 100 > utilization]
            yield next(self._least("gpu_memory_utilization", higher, _is_resident), {"gpu_memory_utilization": 1.0})
        if options.gpu_memory_limit is not None and hardware.gpus:
            most = as_written(max(gpu.total_bytes for gpu in hardware.gpus))
            yield next(self._least_size("gpu_memory_limit", most, _is_resident), {"gpu_memory_limit": most})
        if options.memory_limit is not None and not (hardware.gpus and plan.fits):
            for enough in (_is_resident,) if plan.fits else (_is_resident, lambda other: other.fits):
                yield from self._least_size("memory_limit", hardware.available_bytes, enough)
        if options.memory_limit is not None and plan.fits and plan.has_weights_on_disk:
            yield from self._more_ram()
        if options.kv_host_bytes is not None and hardware.gpus and not plan.fits:
            yield {"kv_host_bytes": as_written(self._with({"kv_host_bytes": None}).spill.host_bytes)}
        if options.kv_disk_bytes is not None and not plan.fits:
            yield {"kv_disk_bytes": as_written(self._with({"kv_disk_bytes": None}).spill.disk_bytes)}
        if plan.step.adapter_slots > 1:
            yield from self._if_decisive({"max_loras": 1})
        if plan.stages[0].graph_sizes:
            yield from self._if_decisive({"enforce_eager": True})
        if layouts := list(self._layouts()):
            yield max(layouts, key=lambda layout: layout[1].merit)[0]

    def _more_ram(self) -> Iterator[Change]:
        """Unless a limit that holds all is on offer: the least that keeps weights off the disk, or else the most."""
        plan, available_bytes = self.plan, self.hardware.available_bytes
        if self.hardware.gpus or not self._with({"memory_limit": available_bytes}).is_resident:
            most_bytes = min(available_bytes, 2 * (plan.host.peak_bytes + plan.model.weight_bytes))
            sizes = range(plan.host.budget_bytes // GIB * GIB + GIB, most_bytes + 1, GIB)
            if sizes:
                yield next(self._least("memory_limit", sizes, keeps_weights_off_disk), {"memory_limit": sizes[-1]})

    def _if_decisive(self, change: Change) -> Iterator[Change]:
        """A change that frees little is worth its cost only if the model then starts, or stops spilling."""
        other = self._with(change)
        if other.is_resident or (other.fits and not self.plan.fits):
            yield change

    def _least_size(self, name: str, most_bytes: int, enough: Callable[[Plan], bool]) -> Iterator[Change]:
        sizes = range((getattr(self.options, name) // MIB + 1) * MIB, most_bytes + 1, MIB)
        return ({name: as_written(change[name])} for change in self._least(name, sizes, enough))

    def _lossy_remedies(self) -> Iterator[Remedy]:
        """Narrower numbers, until one choice holds the whole context; then a shorter context."""
        plan, narrow_kv = self.plan, {"kv_cache_dtype": "fp8_e4m3"}
        if "image_tower" in plan.devices[0].items:
            yield from self._image_remedies()
        wide_kv = plan.cache.dtype in ("bf16", "fp16", "fp32")
        changes: list[Change] = [narrow_kv] if wide_kv else []
        if plan.model.dtype == "fp32" and (half := half_dtype(plan.model.architecture, self.hardware.gpus)):
            changes.insert(0, {"dtype": half})
        kinds = []
        if self.quantizable and self.options.quantization != "int4":
            kinds = ["int8", "int4"] if self.options.quantization is None else ["int4"]
        best = self._worth(plan)
        for change in [*changes, *({"quantization": kind} for kind in kinds)]:
            try:
                other = self._with(change)
            except InputError:  # its groups cannot be cut as the user's parallel sizes ask
                continue
            # The 8-bit choices lose about as much as each other. int4 loses far more, so it must gain more than any.
            is_int4 = change.get("quantization") == "int4"
            if (self._worth(other) > best or not is_int4) and (remedy := self._remedy(change, other)):
                yield remedy
            best = max(best, self._worth(other))
            if is_int4 and wide_kv:
                both = self._with(change | narrow_kv)
                if self._worth(both) > best and (remedy := self._remedy(change | narrow_kv, both)):
                    yield remedy
        # A shorter context also needs a smaller reserve, so it may fit where nothing is resident now.
        shorter = plan.resident_tokens or MIN_POOL_TOKENS
        if shorter < plan.max_model_len and (remedy := self._remedy({"max_model_len": shorter})):
            yield remedy
        if plan.offloaded_bytes and plan.decode and shorter > _SHORT_CONTEXT_TOKENS:
            yield from filter(None, [self._remedy({"max_model_len": _SHORT_CONTEXT_TOKENS})])

    def _worth(self, other: Plan) -> tuple[float, ...]:
        """Where weights are off the device and speeds are known, a plan that still has some is worth its speed."""
        if not (self.plan.offloaded_bytes and self.plan.decode):
            return other.merit
        return (other.fits, False, other.decode_speed or 0) if other.offloaded_bytes else (other.fits, *other.merit)

    def _image_remedies(self) -> Iterator[Remedy]:
        """Scaled images; the highest limit on their size with which it starts, and that gains most; and no images."""
        if self.tower and self.tower.max_scaled_pixels > _SCALED_PIXELS:
            settings = {**self.options.mm_processor_kwargs, "max_pixels": _SCALED_PIXELS}
            if scaled := self._remedy({"mm_processor_kwargs": settings}):
                yield scaled
        limits = (pixels for pixels in _IMAGE_PIXELS if pixels < self.options.max_image_pixels)
        plans = {pixels: self._with({"max_image_pixels": pixels}) for pixels in limits}
        fitting = [pixels for pixels, plan in plans.items() if plan.fits]
        best = max(fitting, key=lambda pixels: plans[pixels].merit, default=None)  # the first of equals
        chosen = [pixels for pixels in fitting if pixels == best or (pixels == fitting[0] and not self.plan.fits)]
        changes: list[Change] = [*({"max_image_pixels": pixels} for pixels in chosen), {"language_model_only": True}]
        yield from filter(None, map(self._remedy, changes))


def _is_resident(plan: Plan) -> bool:
    return plan.is_resident


def keeps_weights_off_disk(plan: Plan) -> bool:
    return plan.fits and not plan.has_weights_on_disk


def with_speed(effect: str, plan: Plan, other: Plan) -> str:
    """Where weights are off the device, with or without an option, its speed is what decides."""
    if other.decode_speed and (other.offloaded_bytes or (plan.fits and plan.offloaded_bytes)):
        return f"{effect}: {format_speed(other.decode_speed)} tokens/s"
    return effect


def format_speed(tokens_per_second: float) -> str:
    return f"{tokens_per_second:,.0f}" if tokens_per_second >= 10 else f"{tokens_per_second:.2g}"


def as_written(size_bytes: int) -> int:
    return parse_size(size_flag(size_bytes))


def flag_words(name: str, value: Any) -> tuple[str, ...]:
    if name == "mm_processor_kwargs":
        return "--mm-processor-kwargs.max_pixels", str(value["max_pixels"])
    if value is True:
        return ("--" + name.replace("_", "-"),)
    if name.endswith(("_bytes", "_limit")):
        value = size_flag(value - 1) if value else 0  # less one, as a tenth of a GiB is no whole number of bytes
    name = "cpu_offload_gb" if name == "offload_weight_bytes" else name
    return "--" + name.replace("_", "-"), _FLAG_VALUES.get(value, str(value))


def _effect(plan: Plan, change: Change) -> str:
    loss = next((loss for name, loss in _LOSSES.items() if name in change), "same results")
    if change.get("quantization") == "int4":
        loss = "less exact results"
    if plan.spill.weight_bytes:
        return f"{loss}; slow, as {format_bytes(plan.spill.weight_bytes)} of weights stream"
    if plan.spill.expert_bytes:
        tier = "on disk" if plan.has_weights_on_disk else "in RAM"
        return f"{loss}; {format_bytes(plan.offloaded_bytes)} of experts stay {tier}"
    if "enforce_eager" in change:
        return f"{loss}; decoding is slower without CUDA graphs"
    if "max_loras" in change:
        return f"{loss}; adapters take turns"
    if plan.resident_tokens < plan.max_model_len:
        return f"{loss}; slower past {plan.resident_tokens:,} tokens"
    return f"{loss}; all at full speed"
