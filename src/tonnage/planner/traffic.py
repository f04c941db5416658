"""Whether some number of requests of the full context run at once, and flags with which they would.

A request runs at once with the others if all its pages are in the device's pool. None is assumed to share a prefix.
Like a remedy, no option is offered without a plan made with it.
"""

from bisect import bisect_left
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any

from tonnage.core.errors import InputError
from tonnage.core.options import Options
from tonnage.core.sizes import KIB, MIB, ceil_div
from tonnage.planner.hardware.detect import Hardware
from tonnage.planner.hardware.gpus import MAX_GPUS
from tonnage.planner.ladder import Planner, without_unneeded_old_gpus
from tonnage.planner.plan import AMPLE_BYTES, Plan, Remedy
from tonnage.planner.precision import as_run_on
from tonnage.planner.remedies import Change, as_written, flag_words
from tonnage.planner.sizing import GPUS_PER_MACHINE, described_machines
from tonnage.spec.kv_layout import PAGE_TOKENS
from tonnage.spec.model import ModelSpec

# What a request holds in either half of the reserve: its prompt and connection in one, and its output in the other.
_RESERVE_TOKEN_BYTES, _RESERVE_REQUEST_BYTES = 20, 64 * KIB
_SAME, _NEARLY_SAME = "same results", "slightly different results"


@dataclass(frozen=True)
class Traffic:
    """The answer to `plan --concurrency`."""

    requests: int
    tokens: int  # of each
    kv_bytes: int  # of them all
    at_once: int  # how many such requests the plan runs at once
    limit: str  # what keeps that from being more
    options: tuple[Remedy, ...]

    @property
    def fits(self) -> bool:
        return self.at_once >= self.requests

    def to_json(self) -> dict[str, Any]:
        return {"fits": self.fits, **asdict(self), "options": [asdict(option) for option in self.options]}


def plan_traffic(
    spec: ModelSpec, hardware: Hardware, options: Options, requests: int, *, can_add_gpus: bool
) -> Traffic:
    hardware = without_unneeded_old_gpus(spec, hardware, options)
    planner = Planner(as_run_on(spec, hardware.gpus, options), options)
    plan = planner.plan_with_estimates(hardware, options)
    at_once, limit = _at_once(plan)
    found: tuple[Remedy, ...] = ()
    if at_once < requests:
        search = _Search(planner, hardware, options, plan, requests)
        found = (*search.lossless(can_add_gpus), *search.lossy())
    return Traffic(requests, plan.max_model_len, requests * plan.model.kv_bytes, at_once, limit, found)


def _at_once(plan: Plan) -> tuple[int, str]:
    """The count, and what limits it."""
    if not plan.fits:
        return 0, "memory"
    count = plan.concurrency[-1].requests
    by_reserve = plan.host.reserve_bytes // 2 // (_RESERVE_REQUEST_BYTES + plan.max_model_len * _RESERVE_TOKEN_BYTES)
    if by_reserve < count:
        return by_reserve, "the host's reserve for requests"
    return count, "the size of a step" if count == plan.step.sequences or plan.cache.transient else "the KV pool"


class _Search:
    """Tries changes of flags, each on top of the bounds on a step that the count of requests needs."""

    def __init__(self, planner: Planner, hardware: Hardware, options: Options, plan: Plan, requests: int) -> None:
        self._planner, self._hardware, self._requests, self._plan = planner, hardware, requests, plan
        self._options = replace(options, max_model_len=plan.max_model_len)
        self._context: Change = {"max_model_len": plan.max_model_len} if options.max_model_len == "auto" else {}
        self._step: Change = {"max_num_seqs": requests} if options.max_num_seqs < requests else {}
        rows = requests * plan.max_model_len if plan.cache.transient else requests
        if plan.step.rows < rows:
            self._step["max_num_batched_tokens"] = rows

    def lossless(self, can_add_gpus: bool) -> Iterator[Remedy]:
        is_fixed = self._options.kv_cache_memory_bytes is not None
        for cheap in ({}, self._pool()):
            if self._is_enough(cheap):
                yield self._remedy(cheap, _SAME)
                return
        pool = self._pool() if is_fixed else {}
        for name, values in self._limits():
            if change := self._least(name, values, pool):
                yield self._remedy(change, _SAME)
        if change := self._layout(self._hardware):
            yield self._remedy(change, _SAME)
        elif can_add_gpus and len(set(self._hardware.gpus)) == 1:
            yield from self._more_gpus()

    def lossy(self) -> Iterator[Remedy]:
        """The narrowing that loses least of those that are enough; then a shorter context."""
        if self._is_enough({}):
            return
        narrow_kv = {"kv_cache_dtype": "fp8_e4m3"} if self._plan.cache.dtype in ("bf16", "fp16", "fp32") else {}
        changes: list[tuple[Change, str]] = [(narrow_kv, _NEARLY_SAME)]
        if self._plan.model.quantization is None:
            for kind, loss in (("int8", _NEARLY_SAME), ("int4", "less exact results")):
                changes += [({"quantization": kind}, loss), ({"quantization": kind, **narrow_kv}, loss)]
        for change, loss in changes:
            if self._is_enough(change):
                yield self._remedy(change, loss)
                break
        if shorter := self._least("max_model_len", range(self._plan.max_model_len - 1, PAGE_TOKENS - 1, -1), {}):
            yield self._remedy(shorter, "shorter context")

    def _try(self, change: Change, hardware: Hardware | None = None) -> Plan | None:
        try:
            options = replace(self._options, **(self._step | change))
            return self._planner.plan_with_estimates(hardware or self._hardware, options)
        except InputError:  # the model cannot be cut or quantized that way
            return None

    def _is_enough(self, change: Change, hardware: Hardware | None = None) -> bool:
        """Room that is made by taking more weights off the device does not count."""
        plan = self._try(change, hardware)
        if plan is None or plan.offloaded_bytes > (self._plan.offloaded_bytes if self._plan.fits else 0):
            return False
        return _at_once(plan)[0] >= self._requests

    def _remedy(self, change: Change, loss: str, first: Sequence[str] = ()) -> Remedy:
        """A context that was `auto` is stated, as it could come out otherwise with the new flags."""
        flags = [word for pair in (self._context | self._step | change).items() for word in flag_words(*pair)]
        tokens = change.get("max_model_len", self._plan.max_model_len)
        return Remedy([*first, *flags], loss != _SAME, tokens, loss)

    def _pool(self) -> Change:
        """A pool of just the size that the requests need."""
        plan = self._try({}) or self._plan
        page_bytes = max(stage.cache.page_bytes for stage in plan.stages)
        pages = self._requests * plan.cache.pages_for(plan.max_model_len, plan.step.rows)
        return {"kv_cache_memory_bytes": as_written(min(pages * page_bytes, AMPLE_BYTES))}

    def _limits(self) -> Iterator[tuple[str, Sequence[Any]]]:
        """The limits on memory that the user set, each with its higher values."""
        options, hardware = self._options, self._hardware
        if share := options.gpu_memory_utilization:
            yield "gpu_memory_utilization", [percent / 100 for percent in range(1, 101) if percent / 100 > share]
        if options.gpu_memory_limit and hardware.gpus:
            yield (
                "gpu_memory_limit",
                range(options.gpu_memory_limit, max(gpu.total_bytes for gpu in hardware.gpus), MIB),
            )
        if options.memory_limit:
            yield "memory_limit", range(options.memory_limit, hardware.available_bytes, MIB)

    def _least(self, name: str, values: Sequence[Any], beside: Change) -> Change | None:
        """The first of the values that is enough."""

        def change(value: Any) -> Change:
            return beside | {name: as_written(value) if name.endswith("_limit") else value}

        index = bisect_left(values, True, key=lambda value: self._is_enough(change(value)))
        return change(values[index]) if index < len(values) else None

    def _layout(self, hardware: Hardware) -> Change | None:
        """A way to use all these GPUs that is enough, with the largest tensor size."""
        count = len(hardware.gpus)
        for tensor in range(min(count, hardware.max_ranks_per_node or count), 0, -1):
            change = {"tensor_parallel_size": tensor, "pipeline_parallel_size": count // tensor}
            if count % tensor == 0 and self._is_enough(change, hardware):
                return change
        return None

    def _more_gpus(self) -> Iterator[Remedy]:
        """Beyond one machine, only whole machines are tried."""
        gpu, model = self._hardware.gpus[0], self._plan.model
        least = ceil_div(model.weight_bytes + self._requests * model.kv_bytes, gpu.total_bytes)
        for count in range(max(least, len(self._hardware.gpus) + 1), MAX_GPUS + 1):
            if count > GPUS_PER_MACHINE and count % GPUS_PER_MACHINE:
                continue
            if change := self._layout(described_machines([gpu] * count, self._options)):
                yield self._remedy(change, _SAME, first=("--gpu-count", str(count)))
                return
