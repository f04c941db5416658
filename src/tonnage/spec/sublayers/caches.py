"""The terms in which a mixer declares what it keeps between steps. `spec/kv_layout.py` lays that out in pages."""

from typing import NamedTuple


class HeadShape(NamedTuple):
    """The shape of one token's KV cache in one layer: a key and a value of `size` for each head.

    With a `latent`, it caches only the key, and that many of the key's first values serve as the value.
    """

    heads: int
    size: int
    latent: int = 0


class PagedKv(NamedTuple):
    """The keys and values that a layer attends over. With a `window`, a token sees that many, itself included.

    With a `source`, it stores none, and reads those of that earlier layer, which has the same shape and window.
    """

    shape: HeadShape
    window: int | None = None
    source: int | None = None


class RecurrentState(NamedTuple):
    """A state of fixed size for each sequence, in fp32: so many equal blocks, such as one for each head.

    A block lies whole in one page, so keep it small: a page of a large model has about a MiB. Kernels update the blocks
    in place, and take them as zeros at position 0. The engine copies whole pages to save and restore a state.
    """

    blocks: int
    block_bytes: int
