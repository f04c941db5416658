"""The named buffers of a step. They are sized by the chunk, never by the context."""

from collections.abc import Iterator
from dataclasses import dataclass

from tonnage.core.options import KvType
from tonnage.core.sizes import KIB, round_up
from tonnage.planner.memory.gpu_scratch import GpuScratch
from tonnage.spec.kv_layout import KV_VALUE_BYTES, HeadShape, head_shape
from tonnage.spec.lora import lora_matrices, low_ranks
from tonnage.spec.model import Attention, Branch, DenseMlp, LatentAttention, LinearAttention, ModelSpec, Moe
from tonnage.spec.weight_layout import BLOCK
from tonnage.spec.weights import Matrix

# Logits exist for this many rows at a time. From there on, the product waits on arithmetic, not on its weights.
_CPU_LOGIT_ROWS, _GPU_LOGIT_ROWS = 32, 128


@dataclass(frozen=True)
class StepShape:
    """The most that one step holds."""

    rows: int
    sequences: int
    groups: int
    table_slots: int  # of one group, over all its sequences
    state_pages: int  # of one sequence
    on_gpu: bool
    texts: bool = False  # it says which text of a pair each row is from
    adapter_slots: int = 0

    @property
    def logit_rows(self) -> int:
        return min(_GPU_LOGIT_ROWS if self.on_gpu else _CPU_LOGIT_ROWS, self.rows)

    def fields(self) -> dict[str, tuple[int, ...]]:
        """The step descriptor: int32 arrays that a recording reads, by name and shape."""
        return {
            "rows": (1,),
            "span_count": (1,),
            "tokens": (self.rows,),
            "positions": (self.rows,),
            "lengths": (self.rows,),  # of each row's sequence, as far as it is known
            "texts": (self.rows * self.texts,),
            "adapter_order": (self.rows * bool(self.adapter_slots),),  # see Routes
            "adapter_starts": (self.adapter_slots + 1,),
            "spans": (self.sequences, 3),
            "ranges": (self.groups, self.sequences, 3),
            "state_slots": (self.sequences, self.state_pages),
            "slots": (self.groups, self.table_slots),
        }


class Activations:
    """What a model needs, whatever the size of its steps."""

    def __init__(self, spec: ModelSpec, kv_dtype: KvType, *, summed: bool) -> None:
        """With `summed`, the spec is one of several shares, whose outputs are added up."""
        self._vocab_size = 0 if spec.pooler else spec.vocab_size
        self._share_tokens = spec.head.rows if summed and not spec.pooler else 0
        adapters = lora_matrices(spec, range(len(spec.layers)))
        matrices = [*adapters, *(weight for weight in spec.weights if isinstance(weight, Matrix))]
        self._widths = {
            "hidden": spec.hidden_size,
            "branch": spec.hidden_size if summed else 0,
            "angles": sum(2 * len(rope.frequencies) for rope in spec.ropes),
            # The left operand of a product, in the order in which the kernel reads it.
            "shared_scratch": max(round_up(matrix.inputs, BLOCK) for matrix in matrices),
            "low_rank": max((low.down.rows for low in low_ranks(spec, range(len(spec.layers))).values()), default=0),
            # The host's copies of a step's final states, and of the step before it.
            "states": 2 * spec.hidden_size if spec.pooler else 0,
        }
        self._experts = 0
        for branch in (branch for layer in spec.layers for branch in layer.branches):
            for name, width in _row_widths(branch, spec.hidden_size):
                self._widths[name] = max(self._widths.get(name, 0), width)
            if isinstance(branch.body, Moe):
                self._experts = max(self._experts, branch.body.router.rows)
        self._thread_bytes = _thread_scratch_bytes(spec, kv_dtype)
        self._gpu_scratch = GpuScratch(spec, adapters)

    def sizes(self, shape: StepShape, threads: int) -> dict[str, int]:
        sizes = {name: 4 * shape.rows * width for name, width in self._widths.items() if width}
        if self._vocab_size:
            sizes["logits"] = 4 * shape.logit_rows * self._vocab_size
        if self._share_tokens:
            sizes["logit_share"] = 4 * shape.logit_rows * self._share_tokens
        if shape.on_gpu:
            del sizes["shared_scratch"]
            sizes |= self._gpu_scratch.sizes(shape.rows, shape.logit_rows)
        else:
            sizes["thread_scratch"] = threads * self._thread_bytes
        if self._experts:
            sizes["expert_starts"] = 4 * (self._experts + 1)
        return sizes


def _row_widths(branch: Branch, hidden: int) -> Iterator[tuple[str, int]]:
    """Values per row. Branches run one after another, so they share buffers by name."""
    if not branch.is_plain:
        yield "branch", hidden
    match body := branch.body:
        case Attention():
            yield from (("wide", body.qkv.rows), ("mixed", body.out.columns), ("log_sums", body.heads))
        case LatentAttention():
            latent, rank = body.latent.rows, body.expand_values.columns
            yield "narrow", max(latent, body.query_down.rows if body.query_down else 0)
            yield from (("wide", body.heads * latent), ("parts", body.heads * rank), ("log_sums", body.heads))
            yield "mixed", max(body.query.rows, body.out.columns)
            yield "shared_scratch", body.heads * round_up(max(rank, body.expand_keys.inputs), BLOCK)
        case LinearAttention():
            yield from (("wide", body.qkv.rows), ("mixed", body.norm.size))
        case DenseMlp():
            yield "wide", _inner_width(body)
        case Moe():
            top_k, inner = body.routing.top_k, body.experts.down.columns
            yield from (("narrow", body.router.rows), ("expert_weights", top_k), ("expert_order", top_k))
            yield from (("wide", top_k * inner), ("parts", top_k * hidden))
            yield "shared_scratch", top_k * round_up(max(hidden, inner), BLOCK)
            yield "wide", _inner_width(body.shared) if body.shared else 0


def _inner_width(mlp: DenseMlp) -> int:
    return mlp.gate_up.rows if mlp.gates_apart else mlp.down.columns


def _thread_scratch_bytes(spec: ModelSpec, kv_dtype: KvType) -> int:
    """The largest need of a product's partial sums, of the sampler, of sorting a panel's columns, and of attention."""
    needs = [192 * KIB, 8 * round_up(spec.vocab_size, 16)]
    matrices = (weight for weight in spec.weights if isinstance(weight, Matrix))
    needs += [BLOCK * round_up(m.inputs, BLOCK) for m in matrices if m.quantized and m.quantized.permuted]
    for mixer in (layer.mixer for layer in spec.layers):
        if isinstance(mixer, Attention | LatentAttention):
            needs.append(_attention_scratch_bytes(head_shape(mixer), mixer.heads, KV_VALUE_BYTES[kv_dtype]))
    return round_up(max(needs), 4 * KIB)


def _attention_scratch_bytes(shape: HeadShape, query_heads: int, value_bytes: int) -> int:
    """A band of queries and their sums; for a latent cache, also eight pages turned into values."""
    band_rows, size = max(96, query_heads // shape.heads) + 1, round_up(shape.size, BLOCK)
    return band_rows * (8 * size + 68) + 20 * KIB + (8 * BLOCK * size * value_bytes if shape.latent else 0)
