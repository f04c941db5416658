"""Rotary position embeddings (RoPE), as the kernels take them, and the scaling of queries by position."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Rope:
    """RoPE's frequencies. Pair i of a head turns by position * frequencies[i]; its remaining values do not turn."""

    frequencies: tuple[float, ...]
    amplitude: float = 1.0  # scales the cosines and sines
    interleaved: bool = False  # pair i is values (2i, 2i + 1), not (i, i + len(frequencies))
    # LongRoPE: all positions of a sequence that has more than `short_tokens` tokens rotate by these instead.
    long_frequencies: tuple[float, ...] = ()
    short_tokens: int = 0
    axes: tuple[int, ...] = ()  # M-RoPE: a position has several axes, and pair i turns by that of axes[i]


@dataclass(frozen=True)
class QueryScaling:
    """Keeps attention sharp in a long context: a query is multiplied by 1 + beta * ln(1 + position // interval)."""

    beta: float
    interval: int
