"""`Layer`: one decoder layer, as the residual branches that hold its mixer and its MLP."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from functools import cached_property

from tonnage.spec.sublayers.buffers import Arena, BodySpec, Buffer
from tonnage.spec.sublayers.caches import PagedKv, RecurrentState
from tonnage.spec.sublayers.layer_inputs import InputGate
from tonnage.spec.sublayers.mixers import Mixer
from tonnage.spec.sublayers.mlps import DenseMlp, Moe
from tonnage.spec.sublayers.outline import Outline
from tonnage.spec.traversal import weights_in
from tonnage.spec.weights.tensors import Matrix, Norm, Vector, Weight


@dataclass(frozen=True)
class Projection(BodySpec):
    """One GEMM, where architecture search has cut a mixer or an MLP down to that."""

    matrix: Matrix


@dataclass(frozen=True)
class SideBySide(BodySpec):
    """Branches that all read the same x. The output is the sum of what each of them would add to x."""

    branches: tuple["Branch", ...]
    width: int  # of x

    @property
    def buffers(self) -> dict[str, Buffer]:
        return {"side_out": Buffer(Arena.SIDE_OUT, (self.width,))}


# Every rank ends up with the whole output of these. Of any other body, it has a partial sum.
WholeBody = Projection | InputGate | SideBySide
Body = Mixer | DenseMlp | Moe | WholeBody | Outline


@dataclass(frozen=True)
class Branch:
    """A residual block: scalar * (residual_scale * x + output_scale * output_norm(body(norm(x))))"""

    norm: Norm | None
    body: Body
    output_norm: Norm | None = None
    normalized_residual: bool = False  # the residual is norm(x), not x
    residual_scale: float = 1.0
    output_scale: float = 1.0
    scalar: Vector | None = None  # one value, which the checkpoint holds

    @property
    def bodies(self) -> tuple[Body, ...]:
        """Its body, and then those that lie side by side in that."""
        sides = self.body.branches if isinstance(self.body, SideBySide) else ()
        return (self.body, *(body for side in sides for body in side.bodies))

    @property
    def norms_apart(self) -> bool:
        """Whether norm(x) needs a buffer of its own. A body's GEMMs apply an RMSNorm themselves, but no LayerNorm."""
        return self.norm is not None and self.norm.centered and not self.normalized_residual

    @property
    def is_plain(self) -> bool:
        """Whether the body can add its output straight to x. A projection or a side would still be reading x."""
        plain = Branch(self.norm, self.body, normalized_residual=self.normalized_residual)
        return self == plain and not isinstance(self.body, Projection | SideBySide)


@dataclass(frozen=True)
class Layer:
    """A decoder layer, as its branches in order: usually a mixer and then an MLP, but either may be absent."""

    branches: tuple[Branch, ...]

    @cached_property
    def bodies(self) -> tuple[Body, ...]:
        return tuple(body for branch in self.branches for body in branch.bodies)

    def map_bodies(self, change: Callable[[Body], Body]) -> "Layer":
        """The layer with each mixer, MLP and other innermost body changed."""
        return Layer(_map_bodies(self.branches, change))

    @cached_property
    def mixer(self) -> Mixer | None:
        return next((body for body in self.bodies if isinstance(body, Mixer)), None)

    @cached_property
    def kv_cache(self) -> PagedKv | None:
        return next((body.kv_cache for body in self.bodies if body.kv_cache), None)

    @cached_property
    def states(self) -> dict[str, RecurrentState]:
        return {name: state for body in self.bodies for name, state in body.states.items()}

    @cached_property
    def weights(self) -> tuple[Weight, ...]:
        return tuple(weights_in(self))

    @cached_property
    def moe(self) -> Moe | None:
        return next((body for body in self.bodies if isinstance(body, Moe)), None)

    @cached_property
    def dense_weights(self) -> tuple[Weight, ...]:
        """All but the routed experts."""
        routed = self.moe.expert_matrices if self.moe else ()
        return tuple(weight for weight in self.weights if weight not in routed)


def _map_bodies(branches: Iterable[Branch], change: Callable[[Body], Body]) -> tuple[Branch, ...]:
    def changed(body: Body) -> Body:
        if isinstance(body, SideBySide):
            return replace(body, branches=_map_bodies(body.branches, change))
        return change(body)

    return tuple(replace(branch, body=changed(branch.body)) for branch in branches)
