"""Tensor and pipeline parallelism as the layers see it: a rank's place, and its collectives."""

from dataclasses import dataclass
from typing import Protocol

from tonnage.kernels.interface import Tensor


class Communicator(Protocol):
    """The collectives between ranks.

    Tensors are contiguous. On a GPU, each call only launches work, in order with the kernels.
    """

    def all_reduce(self, x: Tensor) -> None:
        """Replace x with its sum over the ranks of this stage."""

    def broadcast(self, x: Tensor) -> None:
        """Replace x with that of the stage's first rank."""

    def send(self, x: Tensor, rank: int) -> None: ...

    def receive(self, x: Tensor, rank: int) -> None: ...


@dataclass(frozen=True)
class Peers:
    """This rank's place in the tensor and pipeline groups. A model on one rank has no `Peers`."""

    rank: int
    tp_size: int  # the ranks of each pipeline stage
    communicator: Communicator

    @property
    def tp_rank(self) -> int:
        return self.rank % self.tp_size
