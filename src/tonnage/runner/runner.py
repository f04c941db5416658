"""One rank: allocates what the plan lists, loads the weights, records the decoder, and replays it for each step."""

import contextlib
import itertools
from collections.abc import Callable
from typing import NamedTuple

from tonnage.core.errors import TonnageError
from tonnage.core.model_files import ModelFiles
from tonnage.core.options import Options
from tonnage.kernels.choose import choose_backend
from tonnage.layers.decoder import Decoder
from tonnage.layers.frame import Memory, SpilledPagesNeeded, WeightsNeeded
from tonnage.layers.peers import Peers
from tonnage.models.sharding import shard
from tonnage.models.spec import ModelSpec
from tonnage.planner.plan import RankPlan
from tonnage.runner.batch import Batch, Outcome
from tonnage.runner.checkpoint import Checkpoint, RandomWeights, TensorSource
from tonnage.runner.descriptor import Descriptor
from tonnage.runner.head import Head
from tonnage.runner.loader import Loader
from tonnage.runner.tiers import Tiers
from tonnage.runner.weight_stream import WeightStream
from tonnage.scheduler.pages import Move, Page
from tonnage.scheduler.request import Table


class Usage(NamedTuple):
    """In bytes. Traffic is since the start; memory counts only processes besides the engine's own."""

    spill_written: int = 0
    spill_read: int = 0
    weight_read: int = 0
    host: int = 0
    peak_host: int = 0


def open_weights(files: ModelFiles, whole: ModelSpec, options: Options) -> TensorSource:
    if options.dummy_weights:
        return RandomWeights()
    return Checkpoint(files.name, files.weight_paths(whole.weight_stem), whole)


class Runner:
    failure = None  # it cannot fail between steps, as ranks in other processes can

    def __init__(
        self,
        source: TensorSource,
        whole: ModelSpec,
        plan: RankPlan,
        options: Options,
        advance: Callable[[int], None],
        peers: Peers | None = None,
    ) -> None:
        """It takes `source` over, and reports each further count of loaded bytes to `advance`."""
        with contextlib.ExitStack() as resources:
            resources.callback(source.close)
            spec = shard(whole, peers.share, peers.shares) if peers else whole
            sharers = peers if peers and peers.shares > 1 else None
            self._plan, self._peers = plan, peers
            backend = choose_backend(plan, options)
            resources.callback(backend.close)
            self.kernels = backend.name
            pool = backend.allocate(plan.buffers["kv_cache"]).reshape(plan.pool_pages, plan.cache.page_bytes)
            self._tiers = self._stream = self._head = None
            if plan.staging_pages:
                self._tiers = resources.enter_context(contextlib.closing(Tiers(plan, backend, pool)))
            if plan.streamed_layers:
                self._stream = resources.enter_context(contextlib.closing(WeightStream(plan, backend)))
            self._loader = Loader(spec, plan, backend, source)
            weights = self._loader.load(self._stream, advance)

            self._descriptor = Descriptor(plan, backend)
            memory = Memory(pool, self._descriptor.fields, self._tiers.staged if self._tiers else None)
            self._decoder = Decoder(spec, plan, backend, weights, memory, sharers)
            if plan.layers.stop == len(spec.layers):
                self._head = Head(spec, plan, backend, weights, self._decoder.hidden, sharers)
            self._weight_pauses = [pause for pause in self._decoder.pauses if isinstance(pause, WeightsNeeded)]
            self._spill_pauses = [pause for pause in self._decoder.pauses if isinstance(pause, SpilledPagesNeeded)]
            self._prepare()
            self._resources = resources.pop_all()

    def launch(self, batch: Batch) -> Callable[[], Outcome]:
        """Returns a function that waits for the outcome. Even if a read fails, the peers are not left waiting."""
        lost, peers, hidden = self._move(batch), self._peers, self._decoder.hidden[: len(batch.tokens)]
        self._descriptor.write(batch)
        if self._head and min(batch.tokens) < 0:
            self._head.feed(self._descriptor.fields["tokens"][: len(batch.tokens)])
        if peers and self._plan.layers.start:
            peers.links.receive(hidden, peers.rank - peers.shares)
        # On a GPU, the copies that narrowing takes would cost what it saves.
        narrows = not (peers or self._plan.step.on_gpu) and len(batch.logit_rows) < len(batch.tokens)
        error = self._forward(batch, narrows)
        if narrows:
            batch = batch._replace(logit_rows=list(range(len(batch.logit_rows))))
        if peers and not self._head:
            peers.links.send(hidden, peers.rank + peers.shares)
        reads = self._head.launch(batch) if self._head else []
        return lambda: Outcome([result for read in reads for result in read()], lost, error)

    def usage(self) -> Usage:
        spilled = (self._tiers.written_bytes, self._tiers.read_bytes) if self._tiers else (0, 0)
        return Usage(*spilled, self._stream.read_bytes if self._stream else 0)

    def close(self) -> None:
        """Gives the memory back at once, even if something still refers to the runner."""
        with self._resources:
            vars(self).clear()
            self._tiers = self._stream = None
            self._resources = contextlib.ExitStack()

    def _prepare(self) -> None:
        body = self._decoder.body
        body.prepare([pause.position for pause in self._decoder.pauses])
        for pause in self._spill_pauses:
            pause.merge.prepare([])
        body.prepare([pause.position for pause in self._weight_pauses], decodes=True)

    def _move(self, batch: Batch) -> list[tuple[int, str]]:
        if not (self._tiers and batch.moves):
            return []
        moves = [Move(Page(move[0], move[1]), *move[1:]) for move in batch.moves]
        lost = self._tiers.move(moves)
        return [(index, str(lost[move.page])) for index, move in enumerate(moves) if move.page in lost]

    def _forward(self, batch: Batch, narrows: bool) -> str | None:
        """One native call, unless the host has to fetch something on the way. Returns why that failed, if it did."""
        body, position = self._decoder.body, 0
        tiers = self._tiers if batch.spilled else None
        try:
            if not (self._plan.embedding_resident or self._plan.layers.start):
                self._loader.embed(batch.tokens, self._decoder.hidden)
            if tiers:
                tiers.begin(_spilled_tables(batch), self._spill_pauses)
            for pause in self._decoder.pauses if tiers else self._weight_pauses:
                body.run(position, position := pause.position)
                if isinstance(pause, WeightsNeeded) and self._stream:
                    self._stream.bring(pause.layer)
                elif isinstance(pause, SpilledPagesNeeded) and tiers:
                    tiers.attend(pause)
            if narrows:
                body.run(position, position := self._decoder.tail)
                self._narrow(batch.logit_rows)
            if batch.logit_rows or not narrows:
                body.run(position, len(body))
        except TonnageError as error:
            for exchange in itertools.dropwhile(lambda at: at < position, self._decoder.exchanges):
                body.run(exchange, exchange + 1)
            return str(error)
        finally:
            if tiers:
                tiers.end()
            if self._stream:
                self._stream.rewind()
        return None

    def _narrow(self, rows: list[int]) -> None:
        """Go on with these rows alone, moved to the top."""
        hidden = self._decoder.hidden
        for place, row in enumerate(rows):
            hidden[place] = hidden[row]
        self._descriptor.keep_rows(len(rows))


def _spilled_tables(batch: Batch) -> list[Table]:
    return [
        Table(batch.ranges[group][0][1], [Page(group, slot, tier) for tier, slot in places])
        for group, places in enumerate(batch.spilled)
    ]
