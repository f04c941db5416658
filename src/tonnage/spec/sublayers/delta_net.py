"""The spec of a gated delta net: the recurrent mixer of Qwen3-Next and Qwen3.5."""

import itertools
from dataclasses import dataclass

from tonnage.core.sizes import round_up
from tonnage.spec.sublayers.buffers import Arena, BodySpec, Buffer
from tonnage.spec.sublayers.caches import RecurrentState
from tonnage.spec.sublayers.mlps import Activation
from tonnage.spec.weights.layout import BLOCK
from tonnage.spec.weights.tensors import Matrix, Norm, Vector


@dataclass(frozen=True)
class GatedDeltaNet(BodySpec):
    """Linear attention whose state decays by a gate and is corrected by the delta rule, after a short convolution.

    Each key head has a query and a key, which several value heads share. Each value head has a value, a gate z for its
    output, the logits b of its learning rate and a of its decay, and a state of key_dim x value_dim.
    """

    qkvz: Matrix
    ba: Matrix  # kept as floats
    # Both matrices give all that belongs to the first key head, then to the next. Or else all of q, then all of k...
    interleaved: bool
    key_heads: int
    key_dim: int
    heads: int  # of values
    value_dim: int
    conv: Vector  # [tap, channel], with the channels of q, k and v in the order in which `qkvz` gives them
    conv_activation: Activation
    a_log: Vector  # by value head
    dt_bias: Vector
    norm: Norm  # of each head's output
    gate_activation: Activation  # of z
    out: Matrix
    # Above 1, `out` has its columns in tiles of so many key heads: the first value head of each, then the second...
    # A GGUF file's quantized blocks span two heads in that order, so its columns cannot be put back.
    out_tile_heads: int = 1

    @property
    def group(self) -> int:
        """The value heads of one key head."""
        return self.heads // self.key_heads

    @property
    def conv_width(self) -> int:
        """The channels of q, k and v for each key head."""
        return 2 * self.key_dim + self.group * self.value_dim

    @property
    def taps(self) -> int:
        return self.conv.size // (self.key_heads * self.conv_width)

    @property
    def states(self) -> dict[str, RecurrentState]:
        return {
            "conv": RecurrentState(self.key_heads, 4 * (self.taps - 1) * self.conv_width),
            "delta": RecurrentState(self.heads, 4 * self.key_dim * round_up(self.value_dim, BLOCK)),
        }

    @property
    def buffers(self) -> dict[str, Buffer]:
        return {
            "qkvz": Buffer(Arena.QKV, (self.qkvz.rows,)),
            "ba": Buffer(Arena.LSE, (self.ba.rows,)),
            "attn_out": Buffer(Arena.ATTN_OUT, (self.out.columns,)),
        }


def conv_weights(name: str, channels: tuple[int, ...], taps: int, groups: int) -> Vector:
    """A checkpoint has all `channels` of q, then of k, then of v. A projection gives them in `groups` of all three."""
    starts = list(itertools.accumulate(channels, initial=0))
    rows = tuple(
        range(start + count * group // groups, start + count * (group + 1) // groups)
        for group in range(groups)
        for start, count in zip(starts, channels, strict=False)
    )
    return Vector(name, starts[-1] * taps, rows=rows, of_shape=(starts[-1], taps))
