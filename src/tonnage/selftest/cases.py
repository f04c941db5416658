"""The cases of a rank's self-test: small models, each with one of its distinct layers, its tables or its head.

They keep the real shapes, formats and step size, so they run the kernels that the model will, and fill Triton's cache.
"""

import math
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Literal

from tonnage.planner.plan import RankPlan
from tonnage.selftest.steps import LONGEST_CONTEXT, PoolLayout, Step, steps_for
from tonnage.spec.image_tower import ImageTower
from tonnage.spec.kv_layout import CacheGroup, CacheLayout
from tonnage.spec.layer import Body, Branch, Layer
from tonnage.spec.model import ModelSpec
from tonnage.spec.sharding import shard
from tonnage.spec.sublayers.mixers import Attention, Mixer
from tonnage.spec.sublayers.mlps import Moe
from tonnage.spec.weights.layout import bundle_bytes
from tonnage.spec.weights.tensors import Matrix, Weight

_SHORT_TABLE_ROWS = 64
# What differs between layers that run the same kernels.
_INCIDENTAL = re.compile(r"\b(module|name)='[^']*'|\bdecays=\([^)]*\)|(?<=kv_source=)\d+|(?<=copy=)\d+")
# These follow the free memory and the model's depth, and no kernel depends on their size.
_UNUSED_BUFFERS = ("kv_cache", "layer_staging", "adapters", "experts", "expert_staging", "expert_exchange")


@dataclass(frozen=True)
class Case:
    """One part of a model, as a model of its own."""

    name: str
    kind: Literal["decoder", "head"]
    spec: ModelSpec  # of a tensor-parallel shard
    plan: RankPlan
    steps: tuple[Step, ...]
    tensor_parallel: bool
    streamed: bool = False  # its weights keep the layout in which they are packed

    @property
    def signature(self) -> str:
        """All that its result depends on, besides the GPU and the code."""
        plan = self.plan
        sizes = (plan.step, plan.graph_sizes, plan.draft_graph_sizes, sorted(plan.buffers.items()), plan.cache)
        return repr((self.kind, self.spec, sizes, self.steps, self.tensor_parallel, self.streamed))


def cases_for(whole: ModelSpec, plan: RankPlan, context: int, tp_rank: int = 0, tp_size: int = 1) -> list[Case]:
    spec, context = shard(whole, tp_rank, tp_size), min(context, LONGEST_CONTEXT)
    steps = steps_for(plan.step.rows, context, causal=spec.causal, spills=plan.staging_pages > 0)

    def case(name: str, kind: Literal["decoder", "head"], part: ModelSpec) -> Case:
        own = tuple(step for step in steps if not step.spilled or any(layer.kv_cache for layer in part.layers))
        return Case(name, kind, part, _plan_for(part, plan, own), own, tp_size > 1)

    bare = replace(_with_short_tables(spec, spec.token_tables), layers=(), tower=_tower_for(spec, None))
    bare = replace(bare, head=bare.embedding)
    cases = []
    offloaded = plan.experts.layers if plan.experts else ()
    copied = offloaded if plan.experts and plan.experts.copied else ()
    for streamed in (False, True):
        indices = [index for index in plan.layers if (index in (*plan.streamed_layers, *copied)) == streamed]
        for index, layers in _distinct_layers(spec, indices):
            if index in offloaded and index not in copied and not _has_room(plan, spec, layers[-1]):
                layers = tuple(layer.map_bodies(_without_routed_experts) for layer in layers)
            part = replace(bare, layers=layers, tower=_tower_for(spec, index))
            cases.append(replace(case(f"layer {index}", "decoder", part), streamed=streamed))
    if plan.layers.start == 0:
        tables = _with_short_tables(spec, () if plan.embedding_resident else spec.offloadable_tables)
        embedding = replace(bare, embedding=tables.embedding, head=tables.embedding, layer_inputs=tables.layer_inputs)
        cases.append(case("the embedding", "decoder", embedding))
    if plan.layers.stop == len(spec.layers) and not spec.pooler:
        cases.append(case("the head", "head", replace(bare, head=spec.head, layer_inputs=None)))
    return cases


def with_steps(case: Case, steps: tuple[Step, ...]) -> Case:
    """The first step gives the history its size."""
    return replace(case, plan=_plan_for(case.spec, case.plan, steps), steps=steps)


def with_fused_ends(spec: ModelSpec) -> ModelSpec:
    """Experts also come first, so that their last kernel is fused with a mixer's first, as it is between two layers."""
    branches = spec.layers[-1].branches if spec.layers else ()
    if len(branches) < 2 or not (isinstance(branches[-1].body, Moe) and branches[-1].is_plain):
        return spec
    return replace(spec, layers=(*spec.layers[:-1], Layer((branches[-1], *branches))))


def _distinct_layers(spec: ModelSpec, indices: list[int]) -> Iterator[tuple[int, tuple[Layer, ...]]]:
    """Each layer with a branch unlike those before it. One that reads another's KV cache comes after that mixer."""
    seen: set[tuple[str, bool]] = set()
    for index in indices:
        layer, two_way = spec.layers[index], bool(spec.tower and index in spec.tower.bidirectional_layers)
        kinds = {(_INCIDENTAL.sub("", repr(branch)), two_way and _mixes(branch)) for branch in layer.branches}
        if kinds <= seen:
            continue
        seen |= kinds
        layers = [layer]
        if layer.kv_cache and layer.kv_cache.source is not None:
            layers.insert(0, Layer(tuple(filter(_mixes, spec.layers[layer.kv_cache.source].branches))))
        yield index, tuple(each.map_bodies(_with_ordinary_scores) for each in layers)


def _has_room(plan: RankPlan, spec: ModelSpec, layer: Layer) -> bool:
    return bundle_bytes(layer.weights, spec.dtype) <= plan.buffers["weights"] + plan.buffers["kv_cache"]


def _without_routed_experts(body: Body) -> Body:
    """The shared expert, or else one routed one, stands in for those that the CPU multiplies."""
    if not isinstance(body, Moe):
        return body
    experts = body.experts
    return body.shared or replace(experts, gate_up=experts.gate_up.expert(0), down=experts.down.expert(0))


def _mixes(branch: Branch) -> bool:
    return any(isinstance(body, Mixer) for body in branch.bodies)


def _with_ordinary_scores(body: Body) -> Body:
    """A model's own scale suits its trained weights. With random ones it may give scores that magnify rounding."""
    if not isinstance(body, Attention):
        return body
    source = None if body.kv_source is None else 0
    return replace(body, scale=1.5 / math.sqrt(body.head_dim), score_cap=body.score_cap and 4.0, kv_source=source)


def _with_short_tables(spec: ModelSpec, tables: tuple[Matrix, ...]) -> ModelSpec:
    def short(table: Matrix) -> Matrix:
        (part,) = table.parts
        rows = min(part.rows, _SHORT_TABLE_ROWS) if table in tables else part.rows
        return replace(table, parts=(replace(part, rows=rows, of_rows=part.module_rows),))

    inputs = spec.layer_inputs and replace(spec.layer_inputs, table=short(spec.layer_inputs.table))
    return replace(spec, embedding=short(spec.embedding), layer_inputs=inputs)


def _tower_for(spec: ModelSpec, layer: int | None) -> ImageTower | None:
    """It says how positions and masks look. No image is encoded."""
    if not spec.tower:
        return None
    two_way = frozenset((0, 1) if layer in spec.tower.bidirectional_layers else ())
    return replace(spec.tower, bidirectional_layers=two_way, deepstack_layers=0)


def _plan_for(spec: ModelSpec, real: RankPlan, steps: tuple[Step, ...]) -> RankPlan:
    layers, kv = range(len(spec.layers)), spec.layers[0].kv_cache if spec.layers else None
    cache = CacheLayout(real.cache.dtype, (CacheGroup(kv.window if kv else None, (0,), 0),), state_pages=2)
    cache = cache.for_layers(spec, layers) if spec.layers else replace(cache, state_pages=0)
    pool = PoolLayout(cache, steps[0])
    tables = [pool.tables(step, step.copies) for step in steps]
    shape = replace(
        real.step,
        sequences=max(real.step.sequences, *(len(each.spans) for each in tables)),
        groups=1,
        table_slots=max(1, *(len(each.slots) for each in tables)),
        state_pages=cache.state_pages,
    )
    first = spec.input_weights(embedding_resident=True, holds_head=True)
    last: tuple[Weight, ...] = (*spec.final_norm.vectors, spec.head)
    bundles = [last, first, *(layer.weights for layer in spec.layers)]
    buffers = {name: size for name, size in real.buffers.items() if name not in _UNUSED_BUFFERS}
    buffers["weights"] = sum(bundle_bytes(bundle, spec.dtype) for bundle in bundles)
    buffers["step"] = 4 * sum(map(math.prod, shape.fields().values()))
    decodes = [step for step in steps if step.rows == len(step.spans)]
    return replace(
        real,
        layers=layers,
        step=shape,
        graph_sizes=_graphs_for(decodes, real.graph_sizes),
        draft_graph_sizes=_graphs_for(set(steps).difference(decodes), real.draft_graph_sizes),
        buffers=buffers,
        cache=cache,
        pool_pages=pool.first_written + max(len(each.sources) for each in tables),
        embedding_resident=True,
        streamed_layers=(),
        host_buffers={},
        experts=None,
    )


def _graphs_for(steps: Iterable[Step], sizes: tuple[int, ...]) -> tuple[int, ...]:
    """Those of the sizes to which a step is padded."""
    padded = {next((size for size in sizes if size >= step.rows * step.copies), 0) for step in steps}
    return tuple(sorted(padded - {0}))
