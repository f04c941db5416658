"""The activation memory of a step: what the layers declare, the logits, and the back end's scratch.

It is sized by the chunk, never by the context.
"""

from dataclasses import dataclass

from tonnage.core.options import DeviceKind, KvType
from tonnage.kernels.cpu.scratch import CpuScratchSizes
from tonnage.kernels.cuda.scratch import CudaScratchSizes
from tonnage.spec.lora import low_ranks
from tonnage.spec.model import ModelSpec
from tonnage.spec.sublayers.buffers import Arena
from tonnage.spec.sublayers.rope import QueryScaling

# Logits exist for this many rows at a time. From there on, the GEMM waits on arithmetic, not on its weights.
_LOGIT_ROWS = {"cpu": 32, "cuda": 128}
# In a plan's buffers, these come before the layers' own.
_LISTED_FIRST = (Arena.HIDDEN_STATES, Arena.BRANCH_OUT, Arena.COS_SIN, "shared_scratch", Arena.LORA, "states")


@dataclass(frozen=True)
class StepShape:
    """The capacity of a step: the most rows, sequences and page-table slots that it holds."""

    rows: int
    sequences: int
    groups: int
    table_slots: int  # over all groups and sequences
    state_pages: int  # of one sequence
    device: DeviceKind
    texts: bool = False  # it says which text of a pair each row is from
    adapter_slots: int = 0
    mrope: bool = False  # images give positions three axes
    bidirectional_tokens: int = 0  # of the longest range whose tokens see each other
    query_scaling: QueryScaling | None = None

    @property
    def logit_rows(self) -> int:
        return min(_LOGIT_ROWS[self.device], self.rows)

    def fields(self) -> dict[str, tuple[int, ...]]:
        """The batch metadata: int32 arrays that a recorded program reads, by name and shape."""
        return {
            "rows": (1,),
            "span_count": (1,),
            "tokens": (self.rows,),
            "positions": (self.rows,),
            "mrope_positions": (3, self.rows if self.mrope else 0),
            "last_visible": (self.rows if self.bidirectional_tokens else 0,),  # see Program.attend
            "query_scales": (self.rows if self.query_scaling else 0, 1),  # the bits of fp32 values
            "lengths": (self.rows,),  # of each row's sequence, as far as it is known
            "texts": (self.rows if self.texts else 0,),
            "adapter_order": (self.rows if self.adapter_slots else 0,),  # see Routes
            "adapter_starts": (self.adapter_slots + 1,),
            "spans": (self.sequences, 3),
            "ranges": (self.groups, self.sequences, 3),
            "state_slots": (self.sequences, self.state_pages),
            "slots": (self.table_slots,),
        }


class Activations:
    """A model's activation memory, as a function of the size of its steps."""

    def __init__(self, spec: ModelSpec, kv_dtype: KvType, *, tensor_parallel: bool) -> None:
        """With `tensor_parallel`, the spec is one rank's shard."""
        buffers = [
            *spec.buffers(tensor_parallel=tensor_parallel).values(),
            *(buffer for body in spec.bodies for buffer in body.buffers.values()),
            *(low_rank.buffer for low_rank in low_ranks(spec, range(len(spec.layers))).values()),
        ]
        self._row_bytes: dict[str, int] = {}
        self._fixed_bytes: dict[str, int] = {}
        for buffer in buffers:
            sizes = self._row_bytes if buffer.per_row else self._fixed_bytes
            sizes[buffer.arena] = max(sizes.get(buffer.arena, 0), buffer.size_bytes)
        self._logit_row_bytes: dict[str, int] = {}
        if spec.pooler:  # the host's copies of a step's final states, and of the step before it
            self._row_bytes["states"] = 2 * 4 * spec.hidden_size
        else:
            self._logit_row_bytes["logits"] = 4 * spec.vocab_size
            if tensor_parallel:
                self._logit_row_bytes["logit_share"] = 4 * spec.head.rows
        self._cpu_scratch, self._cuda_scratch = CpuScratchSizes(spec, kv_dtype), CudaScratchSizes(spec)

    def cpu_scratch_bytes(self, rows: int, threads: int) -> dict[str, int]:
        """For the CPU's kernels behind a GPU."""
        return self._cpu_scratch.scratch_bytes(rows, threads)

    def sizes(self, shape: StepShape, threads: int) -> dict[str, int]:
        """Bytes by the name of the plan's buffer."""
        sizes: dict[str, int] = dict.fromkeys(_LISTED_FIRST, 0)
        sizes |= {name: shape.rows * size for name, size in self._row_bytes.items()}
        sizes |= {name: shape.logit_rows * size for name, size in self._logit_row_bytes.items()}
        if shape.device == "cuda":
            sizes |= self._cuda_scratch.scratch_bytes(shape.rows, shape.logit_rows)
        else:
            sizes |= self._cpu_scratch.scratch_bytes(shape.rows, threads)
        for name, size in self._fixed_bytes.items():
            sizes[name] = max(sizes.get(name, 0), size)
        return {str(name): size for name, size in sizes.items() if size}
