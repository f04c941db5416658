"""`Outline`: the spec of a block that Tonnage can plan, but cannot run."""

from dataclasses import dataclass

from tonnage.spec.sublayers.buffers import Arena, BodySpec, Buffer
from tonnage.spec.sublayers.caches import HeadShape, PagedKv, RecurrentState
from tonnage.spec.weights.tensors import Matrix, Norm, Vector


@dataclass(frozen=True)
class Outline(BodySpec):
    """A block that is described by its sizes alone: its weights, how ranks share them, and what it caches."""

    replicated: tuple[Matrix | Norm | Vector, ...] = ()  # every rank holds them whole
    heads: int = 1
    by_head: tuple[Matrix, ...] = ()  # ranks share their outputs
    out: Matrix | None = None  # and its inputs
    kv_heads: int = 1
    by_kv_head: tuple[Matrix, ...] = ()
    kv_values: int = 0  # that a token caches for each KV head, key and value together
    window: int | None = None
    side_values: float = 0.0  # that a token caches besides, on every rank: an indexer's keys, or compressed KV
    head_state_values: int = 0  # of a recurrent state, for each head
    pending_tokens: int = 0  # whose projections wait to be compressed, as a state of fixed size
    pending_values: int = 0  # of each
    streams: int = 0  # the values of a token's hidden state, where that is wider than the model

    @property
    def kv_cache(self) -> PagedKv | None:
        shape = HeadShape(self.kv_heads, self.kv_values, latent=self.kv_values)
        return PagedKv(shape, self.window) if self.kv_values else None

    @property
    def states(self) -> dict[str, RecurrentState]:
        states = {
            "heads": RecurrentState(self.heads, 4 * self.head_state_values),
            "pending": RecurrentState(self.pending_tokens, 4 * self.pending_values),
        }
        return {name: state for name, state in states.items() if state.blocks and state.block_bytes}

    @property
    def buffers(self) -> dict[str, Buffer]:
        """An estimate: the outputs of all its projections at once."""
        weights = (*self.replicated, *self.by_head, *self.by_kv_head)
        return {
            "projected": Buffer(Arena.QKV, (sum(m.rows for m in weights if isinstance(m, Matrix)),)),
            "attn_out": Buffer(Arena.ATTN_OUT, (self.out.columns if self.out else 0,)),
            "streams": Buffer(Arena.HIDDEN_STATES, (self.streams,)),
        }
