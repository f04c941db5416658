"""The LM head and sampling: logits for the rows that need them, gathered on the stage's first rank."""

import itertools
from collections.abc import Callable, Iterable

import numpy as np

from tonnage.core.sequences import TokenLogprobs
from tonnage.kernels.interface import Backend, SampleRequest, StepSize, Tensor
from tonnage.layers.graph_builder import Weights
from tonnage.layers.peers import Peers
from tonnage.planner.plan import RankPlan
from tonnage.spec.model import ModelSpec
from tonnage.spec.sharding import vocab_shard


class LogitsProcessor:
    """Computes logits a few rows at a time, gathers them over the tensor-parallel ranks, and samples."""

    def __init__(
        self,
        spec: ModelSpec,
        plan: RankPlan,
        backend: Backend,
        weights: Weights,
        hidden_states: Tensor,
        peers: Peers | None,
    ) -> None:
        """`peers` is None unless the stage has several ranks."""
        self._backend, self._peers, self._rows = backend, peers, plan.step.logit_rows
        self._sampled = backend.view(backend.allocate(plan.buffers["drawn"]), "int32")
        self._selection = backend.allocate_staged(plan.buffers["selection"])  # a count, then the rows
        self._logits = backend.view(backend.allocate(plan.buffers["logits"]), "float32").reshape(self._rows, -1)
        out = self._logits[:, : spec.head.rows]
        self._shards: list[tuple[range, Tensor]] = []  # each share's tokens, and the buffer in which its logits travel
        if peers:
            buffer = backend.view(backend.allocate(plan.buffers["logit_share"]), "float32")
            for tokens in (vocab_shard(spec, tp_rank, peers.tp_size) for tp_rank in range(peers.tp_size)):
                self._shards.append((tokens, buffer[: self._rows * len(tokens)].reshape(self._rows, -1)))
            out = self._shards[peers.tp_rank][1] if peers.tp_rank else out

        selection, self._lm_head = backend.view(self._selection.device, "int32"), backend.record()
        matrix, norm = weights.matrices[spec.head], weights.norm(spec.final_norm)
        self._lm_head.linear(
            selection[:1], out, hidden_states, matrix, select=selection[1:], norm=norm, cap=spec.logit_cap
        )
        self._lm_head.prepare([])
        backend.sample(self._logits, [SampleRequest()], self._sampled)()  # so that no request waits for it to compile

    def launch(
        self, logit_rows: list[int], requests: Iterable[SampleRequest]
    ) -> list[Callable[[], list[TokenLogprobs]]]:
        """Returns the functions that wait for the results, in order."""
        backend, selection, requests, reads = self._backend, self._selection.host.view(np.int32), iter(requests), []
        for first in range(0, len(logit_rows), self._rows):
            rows = logit_rows[first : first + self._rows]
            selection[: 1 + len(rows)] = len(rows), *rows
            backend.send(self._selection, 0, len(self._selection.host))
            backend.expect(StepSize(len(rows)))
            self._lm_head.run(0, len(self._lm_head))
            if self._gather(len(rows)):
                reads.append(
                    backend.sample(self._logits, [*itertools.islice(requests, len(rows))], self._sampled[first:])
                )
        return reads

    def feed(self, tokens: Tensor) -> None:
        """Fill in the tokens that the previous batch drew."""
        if self._peers:
            self._peers.communicator.broadcast(self._sampled)
        self._backend.feed(tokens, self._sampled)

    def _gather(self, rows: int) -> bool:
        """Returns whether the logits are now here."""
        if not (peers := self._peers):
            return True
        if peers.tp_rank:
            peers.communicator.send(self._shards[peers.tp_rank][1][:rows], peers.rank - peers.tp_rank)
            return False
        for rank, (tokens, part) in enumerate(self._shards[1:], peers.rank + 1):
            peers.communicator.receive(part[:rows], rank)
            self._logits[:rows, tokens.start : tokens.stop] = part[:rows]
        return True
