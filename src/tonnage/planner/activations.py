"""The named buffers of a step. They are sized by the chunk, never by the context."""

from collections.abc import Iterator
from dataclasses import dataclass

from tonnage.core.sizes import KIB, round_up
from tonnage.models.spec import Attention, Matrix, Mixer, Mlp, ModelSpec
from tonnage.planner.weights import BLOCK

# Logits exist for this many rows at a time. At 32 rows the product already waits on arithmetic, not on its weights.
LOGIT_ROWS = 32


@dataclass(frozen=True)
class StepShape:
    """The most that one step holds."""

    rows: int
    sequences: int
    groups: int
    table_slots: int  # of one group, over all its sequences

    @property
    def logit_rows(self) -> int:
        return min(LOGIT_ROWS, self.rows)

    def fields(self) -> dict[str, tuple[int, ...]]:
        """The step descriptor: int32 arrays that a recording reads, by name and shape."""
        return {
            "rows": (1,),
            "span_count": (1,),
            "tokens": (self.rows,),
            "positions": (self.rows,),
            "spans": (self.sequences, 3),
            "ranges": (self.groups, self.sequences, 3),
            "slots": (self.groups, self.table_slots),
        }


def activation_bytes(spec: ModelSpec, shape: StepShape, threads: int) -> dict[str, int]:
    widths = {"hidden": spec.hidden_size}
    for layer in spec.layers:
        for branch in layer.branches:
            for name, width in _row_widths(branch.body):
                widths[name] = max(widths.get(name, 0), width)
    ropes = {layer.mixer.rope for layer in spec.layers if layer.mixer}
    widths["angles"] = sum(2 * len(rope.frequencies) for rope in ropes)
    # The left operand of a product, in the order in which the kernel reads it.
    widths["shared_scratch"] = max(round_up(w.columns, BLOCK) for w in spec.weights() if isinstance(w, Matrix))
    sizes = {name: 4 * shape.rows * width for name, width in widths.items()}
    sizes["logits"] = 4 * shape.logit_rows * spec.vocab_size
    sizes["thread_scratch"] = threads * _thread_scratch_bytes(spec)
    return sizes


def _row_widths(body: Mixer | Mlp) -> Iterator[tuple[str, int]]:
    """Values per row. Branches run one after another, so they share buffers by name."""
    if isinstance(body, Attention):
        yield from (("wide", body.qkv.rows), ("mixed", body.out.columns), ("log_sums", body.heads))
    else:
        yield "wide", body.down.columns


def _thread_scratch_bytes(spec: ModelSpec) -> int:
    """The largest need of a product's partial sums, of attention's band of rows, and of the sampler."""
    needs = [192 * KIB, 8 * round_up(spec.vocab_size, 16)]
    for layer in spec.layers:
        if mixer := layer.mixer:
            band_rows = max(96, mixer.heads // mixer.kv_heads) + 1
            needs.append(band_rows * (8 * round_up(mixer.head_dim, BLOCK) + 68) + 20 * KIB)
    return round_up(max(needs), 4 * KIB)
