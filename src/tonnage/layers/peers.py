"""A rank's place among the others, and what it trades with them."""

from dataclasses import dataclass
from typing import Protocol

from tonnage.kernels.interface import Tensor


class Communicator(Protocol):
    """Tensors are contiguous. On a GPU, each call only launches work, in order with the kernels."""

    def add_up(self, x: Tensor) -> None:
        """Replace x with its sum over the ranks of this stage."""

    def broadcast(self, x: Tensor) -> None:
        """Replace x with that of the stage's first rank."""

    def send(self, x: Tensor, rank: int) -> None: ...

    def receive(self, x: Tensor, rank: int) -> None: ...


@dataclass(frozen=True)
class Peers:
    """A lone rank has none."""

    rank: int
    shares: int  # the ranks of each stage
    links: Communicator

    @property
    def share(self) -> int:
        return self.rank % self.shares
