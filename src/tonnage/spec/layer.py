"""`Layer`: one decoder layer, as the residual branches that hold its mixer and its MLP."""

from dataclasses import dataclass
from functools import cached_property

from tonnage.spec.buffers import BodySpec
from tonnage.spec.caches import PagedKv, RecurrentState
from tonnage.spec.mixers import Mixer
from tonnage.spec.mlps import DenseMlp, Moe
from tonnage.spec.traversal import weights_in
from tonnage.spec.weights import Matrix, Norm, Weight


@dataclass(frozen=True)
class Projection(BodySpec):
    """One GEMM, where architecture search has cut a mixer or an MLP down to that."""

    matrix: Matrix


Body = Mixer | DenseMlp | Moe | Projection


@dataclass(frozen=True)
class Branch:
    """A residual block: residual_scale * x + output_scale * output_norm(body(norm(x)))"""

    norm: Norm
    body: Body
    output_norm: Norm | None = None
    normalized_residual: bool = False  # the residual is norm(x), not x
    residual_scale: float = 1.0
    output_scale: float = 1.0

    @property
    def is_plain(self) -> bool:
        """Whether the body can add its output straight to x. A projection would still be reading x."""
        plain = Branch(self.norm, self.body, normalized_residual=self.normalized_residual)
        return self == plain and not isinstance(self.body, Projection)


@dataclass(frozen=True)
class Layer:
    """A decoder layer, as its branches in order: usually a mixer and then an MLP, but either may be absent."""

    branches: tuple[Branch, ...]

    @cached_property
    def mixer(self) -> Mixer | None:
        return next((branch.body for branch in self.branches if isinstance(branch.body, Mixer)), None)

    @property
    def kv_cache(self) -> PagedKv | None:
        return self.mixer.kv_cache if self.mixer else None

    @property
    def states(self) -> dict[str, RecurrentState]:
        return self.mixer.states if self.mixer else {}

    @cached_property
    def weights(self) -> tuple[Weight, ...]:
        return tuple(weights_in(self))
