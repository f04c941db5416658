"""`ModelSpec`: a model's architecture as frozen data, layer by layer. The planner sums it and the decoder runs it."""

import itertools
from dataclasses import dataclass
from functools import cached_property

from tonnage.core.files.model_files import WeightStem
from tonnage.core.options import FloatType
from tonnage.spec.draft import DraftSpec
from tonnage.spec.image_tower import ImageTower
from tonnage.spec.layer import Body, Layer
from tonnage.spec.pooler import Pooler
from tonnage.spec.sublayers.buffers import Arena, Buffer
from tonnage.spec.sublayers.layer_inputs import LayerInputs
from tonnage.spec.sublayers.mixers import Attention, PagedMixer
from tonnage.spec.sublayers.outline import Outline
from tonnage.spec.sublayers.rope import QueryScaling, Rope
from tonnage.spec.traversal import weights_in
from tonnage.spec.weights.tensors import Matrix, Norm, Weight


@dataclass(frozen=True)
class AdapterSlots:
    """The LoRA slots: this many adapters at a time, each of up to this rank."""

    count: int
    rank: int


@dataclass(frozen=True)
class ModelSpec:
    """A whole model, or one rank's shard of it: its embedding, its layers and its `lm_head`. It holds no tensors."""

    architecture: str
    dtype: FloatType  # of the weights in memory that are not quantized
    max_context: int
    embedding: Matrix
    layers: tuple[Layer, ...]
    final_norm: Norm  # its `factor` stands for one on the logits, before their cap
    head: Matrix  # equal to `embedding` when the two are tied, and in a pooling model, which has none
    # Tables whose rows are added to the token's: by position, from the first row of the part on; and by text of a pair.
    position_embedding: Matrix | None = None
    text_embedding: Matrix | None = None
    layer_inputs: LayerInputs | None = None
    ngram_tables: tuple[Matrix, ...] = ()  # indexed by hashes of the last tokens, in models that are only planned
    pooler: Pooler | None = None  # makes it a pooling model
    tower: ImageTower | None = None  # if it is served images
    adapter_slots: AdapterSlots | None = None
    draft: DraftSpec | None = None  # a model of its own, which is no part of this one's weights
    embedding_scale: float = 1.0
    embedding_norm: Norm | None = None  # of a token's row, before `embedding_scale`
    query_scaling: QueryScaling | None = None  # in every `Attention`
    logit_cap: float | None = None  # logits become cap * tanh(logit / cap)
    tower_parameters: int = 0  # of an image encoder and its projector, which text does not use
    unused_prefixes: tuple[str, ...] = ()  # of the checkpoint's tensors that are left unread: towers, MTP layers
    prefix_aliases: tuple[tuple[str, str], ...] = ()  # (stored, ours); the first that fits renames a tensor
    head_module: str = "lm_head"  # where a checkpoint stores its head, which it may do even if the head is tied
    interleaved_gate_up: bool = False  # in a fused `experts.gate_up_proj`, the outputs of gate and up alternate
    weight_stem: WeightStem = "model"  # the files that use these names

    @property
    def vocab_size(self) -> int:
        return self.embedding.parts[0].module_rows

    @property
    def hidden_size(self) -> int:
        return self.embedding.columns

    @property
    def tied(self) -> bool:
        return self.head == self.embedding

    @property
    def added_embeddings(self) -> tuple[Matrix, ...]:
        return tuple(table for table in (self.position_embedding, self.text_embedding) if table)

    @property
    def token_tables(self) -> tuple[Matrix, ...]:
        """The tables that have a row for each token."""
        return (self.embedding, self.layer_inputs.table) if self.layer_inputs else (self.embedding,)

    @property
    def tables(self) -> tuple[Matrix, ...]:
        return (*self.token_tables, *self.added_embeddings, *self.ngram_tables)

    @cached_property
    def offloadable_tables(self) -> tuple[Matrix, ...]:
        """The tables that a plan may leave in the checkpoint, where each step reads its tokens' rows."""
        by_token = (table for table in self.token_tables if table != self.head)
        return (*by_token, *self.ngram_tables)

    def input_weights(self, *, embedding_resident: bool, holds_head: bool) -> tuple[Weight, ...]:
        """The weights of the first pipeline stage that come before its layers. A tied table is held once."""
        elsewhere = (*(() if embedding_resident else self.offloadable_tables), *((self.head,) if holds_head else ()))
        others = weights_in((self.layer_inputs.projection, self.layer_inputs.norm)) if self.layer_inputs else ()
        norm = self.embedding_norm.vectors if self.embedding_norm else ()
        return (*(table for table in self.tables if table not in elsewhere), *norm, *others)

    @cached_property
    def stage_bounds(self) -> tuple[int, ...]:
        """Where a pipeline stage may start or stop: never between a layer and one that reads its KV cache."""
        caches = enumerate(layer.kv_cache for layer in self.layers)
        inside = (range(kv.source + 1, index + 1) for index, kv in caches if kv and kv.source is not None)
        return tuple(sorted(set(range(len(self.layers) + 1)).difference(itertools.chain(*inside))))

    @cached_property
    def caching_layers(self) -> int:
        """The count of layers before the last ones that all read other layers' KV caches. One stage holds those."""
        caches = (layer.kv_cache for layer in reversed(self.layers))
        readers = itertools.takewhile(lambda kv: kv and kv.source is not None, caches)
        return len(self.layers) - len(list(readers))

    @cached_property
    def causal(self) -> bool:
        return all(layer.mixer.causal for layer in self.layers if isinstance(layer.mixer, Attention))

    @property
    def bidirectional_tokens(self) -> int:
        """The most tokens of an image that see each other; 0 if each sees only those before it."""
        return self.tower.tile_rows if self.tower and self.tower.bidirectional_layers else 0

    @cached_property
    def weights(self) -> tuple[Weight, ...]:
        """Every weight, once."""
        inner = (weight for layer in self.layers for weight in layer.weights)
        first, head = self.input_weights(embedding_resident=True, holds_head=False), () if self.tied else (self.head,)
        return (*first, *inner, *self.final_norm.vectors, *head)

    @cached_property
    def matrices(self) -> tuple[Matrix, ...]:
        return tuple(weight for weight in self.weights if isinstance(weight, Matrix))

    @cached_property
    def gemm_matrices(self) -> tuple[Matrix, ...]:
        """Those that are multiplied, and not only indexed."""
        return tuple(matrix for matrix in self.matrices if matrix == self.head or matrix not in self.tables)

    @cached_property
    def bodies(self) -> tuple[Body, ...]:
        """Every layer's mixers and MLPs, in order."""
        return tuple(body for layer in self.layers for body in layer.bodies)

    @cached_property
    def side_values(self) -> float:
        """What a token caches in its `Outline`s' side caches, as the mean over the layers that have a KV cache."""
        total = sum(body.side_values for body in self.bodies if isinstance(body, Outline))
        return total and total / max(1, sum(bool(layer.kv_cache) for layer in self.layers))

    def buffers(self, *, tensor_parallel: bool) -> dict[str, Buffer]:
        """The decoder's own activations, besides those of its bodies and adapters."""
        buffers = {"hidden_states": Buffer(Arena.HIDDEN_STATES, (self.hidden_size,))}
        if tensor_parallel or not all(branch.is_plain for layer in self.layers for branch in layer.branches):
            buffers["branch_out"] = Buffer(Arena.BRANCH_OUT, (self.hidden_size,))
        if any(branch.norms_apart for layer in self.layers for branch in layer.branches):
            buffers["normed"] = Buffer(Arena.SIDE_OUT, (self.hidden_size,))
        if self.layer_inputs:
            buffers |= self.layer_inputs.buffers
        if self.ropes:
            buffers["cos_sin"] = Buffer(Arena.COS_SIN, (sum(2 * len(rope.frequencies) for rope in self.ropes),))
        if self.tower and self.tower.deepstack_layers:
            buffers["deepstack"] = Buffer(Arena.DEEPSTACK, (self.tower.deepstack_layers, self.hidden_size))
        return buffers

    @property
    def parameters_apart(self) -> int:
        """Those that the decoder does not run."""
        return self.tower_parameters + (self.pooler.parameters if self.pooler else 0)

    @cached_property
    def parameters(self) -> int:
        return self.parameters_apart + sum(weight.parameters for weight in self.weights)

    def tensor_name(self, stored: str) -> str:
        """What this description calls a tensor of the checkpoint."""
        fitting = (
            ours + stored.removeprefix(theirs) for theirs, ours in self.prefix_aliases if stored.startswith(theirs)
        )
        return next(fitting, stored)

    @cached_property
    def ropes(self) -> tuple[Rope, ...]:
        """The distinct ones that rotate anything."""
        ropes = (layer.mixer.rope for layer in self.layers if isinstance(layer.mixer, PagedMixer))
        return tuple(dict.fromkeys(rope for rope in ropes if rope.frequencies))
