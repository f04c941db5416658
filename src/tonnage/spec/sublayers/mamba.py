"""The spec of Mamba-2: the recurrent mixer of Nemotron-H and Nemotron 3."""

import math
from dataclasses import dataclass

from tonnage.core.sizes import round_up
from tonnage.spec.sublayers.buffers import Arena, BodySpec, Buffer
from tonnage.spec.sublayers.caches import RecurrentState
from tonnage.spec.sublayers.mlps import Activation
from tonnage.spec.weights.layout import BLOCK
from tonnage.spec.weights.tensors import Matrix, Norm, Vector


@dataclass(frozen=True)
class Mamba2(BodySpec):
    """A selective state-space layer, after a short convolution.

    Each head has an input x, a gate z for its output, the logit dt of its time step, and a state of state_dim x
    head_dim. The heads of a group share b, which writes to their states, and c, which reads them.
    """

    in_proj: Matrix  # all of z, then all of x, b, c and dt
    groups: int
    heads: int
    head_dim: int
    state_dim: int
    conv: Vector  # [tap, channel], with the channels of x, b and c
    conv_bias: Vector | None
    conv_activation: Activation
    a_log: Vector  # by head
    dt_bias: Vector
    d: Vector
    norm: Norm  # of each group's gated outputs. Its weights are those of all ranks' heads
    out: Matrix
    min_dt: float = 0.0
    max_dt: float = math.inf

    @property
    def conv_channels(self) -> int:
        return self.heads * self.head_dim + 2 * self.groups * self.state_dim

    @property
    def taps(self) -> int:
        return self.conv.size // self.conv_channels

    @property
    def states(self) -> dict[str, RecurrentState]:
        """The convolution's channels are cut into as many blocks as there are groups, only to keep those small."""
        return {
            "conv": RecurrentState(self.groups, 4 * (self.taps - 1) * self.conv_channels // self.groups),
            "ssm": RecurrentState(self.heads, 4 * self.state_dim * round_up(self.head_dim, BLOCK)),
        }

    @property
    def buffers(self) -> dict[str, Buffer]:
        return {
            "zxbcdt": Buffer(Arena.QKV, (self.in_proj.rows,)),
            "scan_out": Buffer(Arena.ATTN_OUT, (self.out.columns,)),
        }
