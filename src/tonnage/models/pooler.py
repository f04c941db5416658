"""How a pooling model turns a prompt's final states into its result."""

from dataclasses import dataclass

from tonnage.core.jobs import Pooling


@dataclass(frozen=True)
class Pooler:
    pooling: Pooling
    parameters: int = 0  # of the layers after pooling, which the host keeps in fp32
