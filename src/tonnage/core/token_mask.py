"""A set of tokens as a bitmask: token t is bit t % 32 of int32 word t // 32. Tokens past its end are not in it."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

TokenMask = NDArray[np.int32]


def mask_of(tokens: Sequence[int]) -> TokenMask:
    """There is at least one token."""
    ids = np.array(tokens, np.int32)
    flags = np.zeros(ids.max() // 32 * 32 + 32, bool)
    flags[ids] = True
    return np.packbits(flags, bitorder="little").view(np.int32)


def has_token(mask: TokenMask, token: int) -> bool:
    return token // 32 < len(mask) and bool(int(mask[token // 32]) >> token % 32 & 1)


def tokens_in(mask: TokenMask) -> NDArray[np.intp]:
    return np.flatnonzero(np.unpackbits(mask.view(np.uint8), bitorder="little"))
