"""Guard bytes around every buffer of the device, and poison in the activations that no kernel should touch."""

from collections.abc import Callable, Iterable

import torch

from tonnage.core.sizes import KIB
from tonnage.selftest.watch import WrongResultError

_GUARD_BYTES = 16 * KIB  # a multiple of every alignment that an allocation has
_GUARD = 0xA5
_POISON = 0x7FC07FC0  # a NaN in fp32, and two in bf16 or fp16


class GuardedMemory:
    """An allocator that stands in for a device's."""

    def __init__(self, allocate: Callable[[int], torch.Tensor]) -> None:
        self._allocate = allocate
        self._guards: list[torch.Tensor] = []

    def allocate(self, size_bytes: int) -> torch.Tensor:
        memory = self._allocate(size_bytes + 2 * _GUARD_BYTES + -size_bytes % 8)
        self._guards += [memory[:_GUARD_BYTES].fill_(_GUARD), memory[_GUARD_BYTES + size_bytes :].fill_(_GUARD)]
        return memory[_GUARD_BYTES : _GUARD_BYTES + size_bytes]

    def check(self) -> None:
        if self._guards and (torch.cat(self._guards) != _GUARD).any():
            raise WrongResultError("wrote outside its buffers")


def poison(tensors: Iterable[torch.Tensor]) -> None:
    """They are fp32."""
    for tensor in tensors:
        tensor.view(torch.int32).fill_(_POISON)


def require_poisoned(arenas: Iterable[torch.Tensor]) -> None:
    ends = [end for arena in arenas for end in arena.view(torch.int32).aminmax()]
    if ends and (torch.stack(ends) != _POISON).any():
        raise WrongResultError("wrote outside its outputs")
