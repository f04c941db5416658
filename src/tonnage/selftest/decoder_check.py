"""Checks a case's forward pass: call by call against fp32, and then as the runner runs it, fused and in graphs."""

import itertools
from typing import Any, NamedTuple

import numpy as np
import torch

from tonnage.core.sizes import ceil_div
from tonnage.kernels.interface import Backend, Tensor
from tonnage.layers.decoder import Decoder
from tonnage.layers.graph_builder import Memory, Staged, Weights
from tonnage.layers.peers import Peers
from tonnage.runner.batch import Batch
from tonnage.runner.metadata import BatchMetadata
from tonnage.selftest import compare
from tonnage.selftest.calls import Call, Recorder, routed_by
from tonnage.selftest.cases import Case, with_fused_ends
from tonnage.selftest.lockstep import Choices, Lockstep
from tonnage.selftest.memory import GuardedMemory
from tonnage.selftest.steps import PoolLayout, Step, Tables
from tonnage.selftest.watch import Watch, WrongResultError
from tonnage.spec.kv_layout import PAGE_TOKENS, SpilledLayout

# Over a whole layer, errors add up; and keys that differ in their last bits may round to different bytes in the cache.
_WHOLE_LAYER = 4
_BYTE_CACHE_LIMIT, _LOOSEST_LIMIT = 0.3, 0.4
_STAGED_PAGES = 20


class _Alone:
    """A `Communicator` with no other rank."""

    def all_reduce(self, x: Tensor, rank: int = 0) -> None: ...

    broadcast = send = receive = all_reduce


class _Expected(NamedTuple):
    """The reference's results for a step."""

    carried: list[torch.Tensor]
    choices: list[Choices]


class Side:
    """The case's forward pass on one back end, with its pool and its batch metadata."""

    def __init__(self, case: Case, backend: Backend, weights: Weights, watch: Watch | None) -> None:
        plan, self._case = case.plan, case
        self._layout = PoolLayout(plan.cache, case.steps[0])
        self.pool = backend.allocate(plan.pool_pages * max(64, plan.cache.page_bytes)).reshape(plan.pool_pages, -1)
        self.metadata, self.recorder = BatchMetadata(plan, backend), Recorder(backend, watch)
        staged = None
        if any(step.spilled for step in case.steps):
            table = backend.view(backend.allocate(4 * (3 + _STAGED_PAGES)), "int32")
            layout = SpilledLayout(*[self.pool.shape[1]] * 3)
            staged = Staged(self.pool.reshape(-1), layout, table[:3].reshape(1, 3), table[3:])
        self._staged, recorder = staged, self.recorder
        memory, peers = Memory(self.pool, self.metadata.fields, staged), Peers(0, 2, _Alone())
        stand_in: Any = recorder
        spec = with_fused_ends(case.spec)
        self.decoder = Decoder(spec, plan, stand_in, weights, memory, peers if case.tensor_parallel else None)
        self.history = self.pool[: self._layout.first_written].clone()

    def begin(self, step: Step, copies: int) -> None:
        tables, first = self._layout.tables(step, copies), self._layout.first_written
        sources = torch.tensor(tables.sources, dtype=torch.int64, device=self.pool.device)
        self.pool[first : first + len(sources)] = self.history[sources]
        if self._staged and step.spilled:
            _, first_page, _ = tables.ranges[0]
            earlier = tables.slots[: step.spans[0].position // PAGE_TOKENS - first_page][:_STAGED_PAGES]
            slots = [self._layout.history[0] if slot < 0 else -1 for slot in earlier]
            self._staged.ranges[0] = torch.tensor([0, first_page, len(slots)])
            self._staged.slots[: len(slots)] = torch.tensor(slots, dtype=torch.int32)
        adapters = self._case.plan.step.adapter_slots
        slots_by_span = [None if span % 3 == 1 else span % max(1, adapters) for span in range(len(step.spans))]
        self.metadata.write(_batch(self._case, step, copies, tables), slots_by_span * copies if adapters else [])

    def require_history_intact(self) -> None:
        if not torch.equal(self.pool[: len(self.history)], self.history):
            raise WrongResultError("wrote to a page that is not its sequence's")

    def end(self, step: Step, copies: int) -> None:
        """The first step's pages become the history. Each step's last state does too, so the next step checks it."""
        layout, tables = self._layout, self._layout.tables(step, copies)
        if step == self._case.steps[0]:
            self.history[layout.history.start : layout.history.stop] = self.pool[tables.slots]
        self.history[layout.state.start : layout.state.stop] = self.pool[tables.state_slots[-1]]
        self.pool[: len(self.history)] = self.history


def check_decoder(case: Case, tested: Side, oracle: Side, memory: GuardedMemory, watch: Watch, limit: float) -> None:
    lockstep = Lockstep(tested.recorder, oracle.recorder, memory, watch, limit)
    expected = {step: _check_each_call(step, tested, oracle, lockstep, watch) for step in case.steps}

    # The host hands over the reference's choices after each router, as rounding in earlier calls could change them.
    body = [call for call, _ in lockstep.pairs if _in_body(call, tested)]
    routers = [call for call in body if routed_by(call)]
    cuts, program = [call.last for call in routers], tested.decoder.body
    limit = min(_WHOLE_LAYER * max(map(lockstep.limit_of, body)), _LOOSEST_LIMIT)
    limit = limit if case.plan.cache.dtype in ("fp32", "bf16", "fp16") else max(limit, _BYTE_CACHE_LIMIT)
    for field in tested.metadata.fields.values():
        field.zero_()
    with watch.testing("the fused kernels, as they were compiled and captured"):
        program.prepare(cuts, decodes=True)
    lockstep.poison_all()
    for step in (step for step in case.steps if not step.spilled):
        tested.begin(step, step.copies)
        with watch.testing(f"the fused kernels at {step}"):
            for index, (first, last) in enumerate(itertools.pairwise([0, *cuts, len(program)])):
                program.run(first, last)
                if index < len(routers):
                    expected[step].choices[index].write(routers[index].arguments["routes"], step.copies)
            for actual, wanted in zip(tested.decoder.carried, expected[step].carried, strict=True):
                compare.require_close(actual[: step.rows * step.copies], wanted, limit)
            lockstep.require_no_stray_write(body)
            tested.require_history_intact()
        tested.end(step, step.copies)


def _check_each_call(step: Step, tested: Side, oracle: Side, lockstep: Lockstep, watch: Watch) -> _Expected:
    tested.begin(step, step.copies)
    oracle.begin(step, 1)
    pairs = [(call, twin) for call, twin in lockstep.pairs if step.spilled or _in_body(call, tested)]
    choices = [lockstep.check(call, twin, step) for call, twin in pairs]
    with watch.testing(f"a kernel at {step}"):
        tested.require_history_intact()
    tested.end(step, step.copies)
    oracle.end(step, 1)
    return _Expected([x[: step.rows].clone() for x in oracle.decoder.carried], list(filter(None, choices)))


def _in_body(call: Call, side: Side) -> bool:
    """The other calls merge spilled pages."""
    return call.program is side.recorder.calls[0].program


def _batch(case: Case, step: Step, copies: int, tables: Tables) -> Batch:
    random, shape = np.random.default_rng([step.rows, step.copies]), case.plan.step
    held = min((table.parts[0] for table in case.spec.token_tables), key=lambda part: part.rows)
    tokens = held.start + random.integers(held.rows, size=step.rows)
    tokens[-1] = held.start + held.rows - 1
    positions = np.concatenate([np.arange(position, position + rows) for rows, position in step.spans])
    last_visible, first_row = positions.copy(), 0
    for rows, _ in step.spans:  # as if an image began at each span's second row
        image = slice(first_row + 1, first_row + min(rows - 1, 1 + shape.bidirectional_tokens))
        last_visible[image] = positions[image].max(initial=0)
        first_row += rows
    axes = (positions + random.integers(0, 9, (3, step.rows))).astype(np.int32)
    unused: dict[str, Any] = dict.fromkeys(Batch._fields, ())
    return Batch(**unused)._replace(
        tokens=tokens.tolist() * copies,
        spans=tables.spans,
        lengths=[position + rows for _, rows, position in tables.spans],
        ranges=[tables.ranges],
        slots=tables.slots,
        state_slots=tables.state_slots,
        mrope_positions=np.tile(axes, copies),
        last_visible=last_visible.tolist() * copies,
        second_texts=[position + ceil_div(rows, 2) for _, rows, position in tables.spans] if shape.texts else [],
    )
