"""Runs one recorded call on the device and on the reference, from the same inputs, and compares all that it touches.

It knows the calls only by their arguments, so a new kernel or a new candidate needs no code here.
"""

from typing import NamedTuple

import torch

from tonnage.kernels.interface import PackedMatrix, PagedCache, Routes
from tonnage.selftest import compare
from tonnage.selftest.calls import Call, Recorder, routed_by
from tonnage.selftest.memory import GuardedMemory, poison, require_poisoned
from tonnage.selftest.steps import Step
from tonnage.selftest.watch import Watch, WrongResultError

_LSE_UNIT = 2.0  # a log-sum-exp is judged by its difference, which is the ratio of two sums
_LEAD = 0.05  # that chosen experts get in the router's logits, so that rounding cannot change the choice


class Choices(NamedTuple):
    """A router's result: [row, choice] of experts, and of their weights."""

    experts: torch.Tensor
    weights: torch.Tensor

    @classmethod
    def read(cls, routes: Routes, rows: int) -> "Choices":
        weights, starts = routes.weights[:rows].to("cpu", copy=True), routes.starts.cpu().long()
        order, counts = routes.order[: weights.numel()].cpu().long(), starts.diff()
        whole = starts[0] == 0 and starts[-1] == len(order) and counts.min() >= 0
        if not (whole and torch.equal(order.sort().values, torch.arange(len(order)))):
            raise WrongResultError("did not list each choice once")
        return cls(torch.repeat_interleave(counts)[order.argsort()].view_as(weights), weights)

    def write(self, routes: Routes, copies: int) -> None:
        experts, weights = self.experts.repeat(copies, 1).flatten(), self.weights.repeat(copies, 1)
        routes.weights[: len(weights)] = weights
        routes.order[: len(experts)] = experts.argsort(stable=True).int()
        routes.starts[1:] = experts.bincount(minlength=len(routes.starts) - 1).cumsum(0).int()

    def by_expert(self, count: int) -> torch.Tensor:
        return torch.zeros(len(self.experts), count).scatter_add_(1, self.experts, self.weights)


class Lockstep:
    """Two recordings of the same calls. Between calls, all of the device's activations hold poison."""

    def __init__(self, tested: Recorder, oracle: Recorder, memory: GuardedMemory, watch: Watch, limit: float) -> None:
        """`limit` is the error that the model's dtype allows."""
        self.pairs = list(zip(tested.calls, oracle.calls, strict=True))
        self._tested, self._oracle, self._memory, self._watch, self._limit = tested, oracle, memory, watch, limit
        self._arenas = tested.float_arenas()
        self._unread: Call | None = None  # an `attend` whose `out` is in the back end's own form
        self.poison_all()

    def poison_all(self) -> None:
        poison(self._arenas)

    def limit_of(self, call: Call) -> float:
        """Both sides round what they cache alike, but a cache of bytes is multiplied in 16 bits whatever the dtype."""
        limit = self._limit
        for value in call.arguments.values():
            if isinstance(value, PagedCache) and value.dtype != "fp32":
                limit = max(limit, compare.SIXTEEN_BITS)
            if isinstance(value, PackedMatrix) and getattr(value.spec.quantized, "fp8_activations", False):
                limit = max(limit, compare.FP8_ACTIVATIONS)
        return limit

    def check(self, call: Call, twin: Call, step: Step) -> Choices | None:
        """Returns the choices, if it is a router."""
        rows, routes = step.rows, routed_by(twin)
        if routes:
            _separate_choices(twin, routes, rows)
        tensors = list(zip(self._tested.activations(call), self._oracle.activations(twin), strict=True))
        if call.arguments.get("expansion"):
            self._unread = call
        tensors = [(ours, theirs) for ours, theirs in tensors if not self._is_unread(ours[1])]
        if self._unread and call.arguments.get("weight") is self._unread.arguments["expansion"].values:
            self._unread = None
        before = twin.arguments["out"][:rows].clone() if twin.arguments.get("update") == "add" else None
        for (name, tensor), (_, source) in tensors:
            if not call.overwrites(name):
                torch.unflatten(tensor[: rows * step.copies], 0, (step.copies, rows))[:] = source[:rows].to(
                    tensor.device
                )
        twin.run()
        if call.name == "exchange":  # it is no kernel
            return None
        choices = Choices.read(routes, rows) if routes else None
        results = [] if routes else [(*ours, theirs) for ours, (_, theirs) in tensors if _is_defined(theirs[:rows])]
        with self._watch.testing(f"{call} at {step}", call):
            call.run()
            if choices:
                _require_same_choices(call.arguments["routes"], choices, step)
            for name, tensor, expected in results:
                added_to, unit = before if name == "out" else None, _LSE_UNIT if name == "lse" else None
                actual = tensor[: rows * step.copies]
                compare.require_close(actual, expected[:rows], self.limit_of(call), before=added_to, unit=unit)
            self.require_no_stray_write([call])
        if choices:  # the order of a row's choices is the router's own affair
            choices.write(call.arguments["routes"], step.copies)
            poison([call.arguments["routes"].weights])  # the next call need not be one that reads them
        return choices

    def require_no_stray_write(self, calls: list[Call]) -> None:
        """A call may fill the unused rows of its own tensors, as a padded graph does."""
        own = (tensor for call in calls for _, tensor in self._tested.activations(call))
        poison(tensor for tensor in own if not self._is_unread(tensor))
        require_poisoned(arena for arena in self._arenas if not self._is_unread(arena))
        self._memory.check()

    def _is_unread(self, tensor: torch.Tensor) -> bool:
        """MLA's result stays on the device, and is judged by the GEMM that expands it."""
        return self._unread is not None and tensor.data_ptr() == self._unread.arguments["out"].data_ptr()


def _is_defined(result: torch.Tensor) -> bool:
    """The reference fills an input that a call has spent with NaN. That is cleared here, as others use the arena."""
    if result.isnan().all():
        result.zero_()
        return False
    if not result.isfinite().all():
        raise ArithmeticError("the reference overflowed")
    return True


def _separate_choices(router: Call, routes: Routes, rows: int) -> None:
    """Leaves one expert without a row, and puts the chosen ones well ahead of the rest."""
    logits = router.arguments["logits"][:rows]
    if logits.shape[1] > routes.weights.shape[1]:
        logits[:, 1] = -30
    router.run()
    chosen = Choices.read(routes, rows).experts
    logits.scatter_add_(1, chosen, torch.full(chosen.shape, _LEAD))


def _require_same_choices(routes: Routes, expected: Choices, step: Step) -> None:
    """Two groups of experts may still tie to the last bit, so a rare row of a long step may differ."""
    count = len(routes.starts) - 1
    actual, wanted = Choices.read(routes, step.rows * step.copies).by_expert(count), expected.by_expert(count)
    error = (actual.view(step.copies, step.rows, count) - wanted).abs().amax(-1) / wanted.amax(-1)
    if (~(error <= compare.SIXTEEN_BITS)).sum(-1).max() > step.rows // 128:
        raise WrongResultError("chose the wrong experts, or weighed them wrongly")
