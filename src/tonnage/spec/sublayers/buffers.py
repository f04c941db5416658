"""The terms in which a layer declares its activations. The planner sums the declarations, and `layers/` gets them."""

import math
from enum import StrEnum
from typing import Literal, NamedTuple

from tonnage.spec.sublayers.caches import PagedKv, RecurrentState
from tonnage.spec.weights.tensors import Matrix

BufferType = Literal["float32", "int32"]
_VALUE_BYTES: dict[BufferType, int] = {"float32": 4, "int32": 4}


class Arena(StrEnum):
    """One allocation of the plan, as large as the largest buffer in it. The value is its key in `plan --json`.

    Layers run one after another, so they share the arenas; each is named for its usual content. Two buffers that are
    live at once must lie in different arenas.
    """

    HIDDEN_STATES = "hidden"
    BRANCH_OUT = "branch"
    SIDE_OUT = "side_branch"  # and the output of a LayerNorm before a body
    LAYER_INPUTS = "layer_inputs"
    COS_SIN = "angles"
    DEEPSTACK = "deepstack"
    LORA = "low_rank"
    QKV = "wide"  # and an MLP's intermediate values
    ATTN_OUT = "mixed"
    LSE = "log_sums"
    ROUTER_LOGITS = "narrow"  # and MLA's compressed vectors
    EXPERT_OUT = "parts"
    EXPERT_WEIGHTS = "expert_weights"
    EXPERT_ORDER = "expert_order"
    EXPERT_STARTS = "expert_starts"


class Buffer(NamedTuple):
    """An activation tensor: [row, *shape] with a row for each token of a step, or just `shape` if not `per_row`."""

    arena: Arena
    shape: tuple[int, ...]
    dtype: BufferType = "float32"
    per_row: bool = True

    @property
    def size_bytes(self) -> int:
        """Of `shape`."""
        return math.prod(self.shape) * _VALUE_BYTES[self.dtype]


class GroupedGemm(NamedTuple):
    """A GEMM in which each row goes to `choices` of the matrix's experts."""

    matrix: Matrix
    choices: int
    shares_input: bool = False  # a row's choices all read one vector, and not one each


class BodySpec:
    """The base of every mixer's and MLP's spec: what it needs besides its weights, in a step and between steps."""

    @property
    def kv_cache(self) -> PagedKv | None:
        """Only one of a layer's bodies may have this."""
        return None

    @property
    def states(self) -> dict[str, RecurrentState]:
        """Its recurrent states, by the names that its code in `layers/` uses."""
        return {}

    @property
    def buffers(self) -> dict[str, Buffer]:
        """Its activations, by the names that its code in `layers/` uses."""
        return {}

    @property
    def grouped_gemms(self) -> tuple[GroupedGemm, ...]:
        """A back end sizes its scratch by these. It finds the plain GEMMs among the weights."""
        return ()

    @property
    def gated_width(self) -> int:
        """The most values of a row that a GEMM activates and multiplies by others. A GPU stages both in scratch."""
        return 0
