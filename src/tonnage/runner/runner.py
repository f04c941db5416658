"""The model runner: it allocates the plan, loads the weights, records the decoder, and replays it for each step."""

import bisect
import contextlib
import functools
import itertools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from tonnage.core.errors import TonnageError
from tonnage.core.files.model_files import ModelFiles
from tonnage.core.options import Options
from tonnage.core.sequences import TokenLogprobs
from tonnage.kernels.choose import choose_backend
from tonnage.kernels.cuda.choice import KernelChoice
from tonnage.kernels.interface import SampleRequest, Tensor
from tonnage.layers.decoder import Decoder
from tonnage.layers.graph_builder import (
    CachesWritten,
    DeepstackNeeded,
    ExpertsChosen,
    ExpertsNeeded,
    HostHook,
    ImagesNeeded,
    Memory,
    SpilledPagesNeeded,
    Tail,
    WeightsNeeded,
)
from tonnage.layers.peers import Peers
from tonnage.planner.plan import RankPlan
from tonnage.runner.batch import Batch, Failure, PageCopy, StepOutput, joined_copies
from tonnage.runner.experts import offloaded_experts
from tonnage.runner.images import load_encoder, write_images
from tonnage.runner.loader.checkpoint import Checkpoint, RandomWeights, TensorSource
from tonnage.runner.loader.gguf_checkpoint import GgufCheckpoint
from tonnage.runner.loader.weights import Loader
from tonnage.runner.logits import LogitsProcessor
from tonnage.runner.lora import LoraSlots
from tonnage.runner.metadata import BatchMetadata
from tonnage.runner.offload.kv_tiers import Tiers
from tonnage.runner.offload.weight_stream import WeightStream
from tonnage.runner.pooling import FinalStates
from tonnage.scheduler.pages import DEVICE
from tonnage.spec.model import ModelSpec
from tonnage.spec.sharding import shard


class Usage(NamedTuple):
    """A rank's I/O and memory, in bytes. Traffic is since the start; memory is of processes besides the engine's."""

    spill_written: int = 0
    spill_read: int = 0
    weight_read: int = 0
    expert_read: int = 0
    expert_lookups: int = 0  # this and the next are counts
    expert_hits: int = 0
    host: int = 0
    peak_host: int = 0


def open_weights(files: ModelFiles, whole: ModelSpec, options: Options) -> TensorSource:
    if options.dummy_weights:
        return RandomWeights()
    if files.gguf:
        return GgufCheckpoint(files.gguf.downloaded(), whole)
    return Checkpoint(files.name, files.weight_paths(whole.weight_stem), whole)


class Runner:
    """One rank's model runner: a batch goes in, and sampled tokens or pooled states come out."""

    failure = None  # it cannot fail between steps, as ranks in other processes can

    def __init__(
        self,
        source: TensorSource,
        whole: ModelSpec,
        plan: RankPlan,
        options: Options,
        advance: Callable[[int], None],
        peers: Peers | None = None,
        choice: KernelChoice | None = None,
        draft: "Runner | None" = None,
    ) -> None:
        """It takes `source` and `draft` over, and reports each further count of loaded bytes to `advance`."""
        with contextlib.ExitStack() as resources:
            resources.callback(source.close)
            self._draft = draft and resources.enter_context(contextlib.closing(draft))
            spec = shard(whole, peers.tp_rank, peers.tp_size) if peers else whole
            tp_peers = peers if peers and peers.tp_size > 1 else None
            self._plan, self._peers = plan, peers
            self._backend = backend = choose_backend(
                plan.device, options, buffers=plan.buffers, threads=plan.threads,
                graph_sizes=plan.graph_sizes, draft_graph_sizes=plan.draft_graph_sizes, choice=choice,
            )  # fmt: skip
            resources.callback(backend.close)
            self.kernels = backend.name
            pool = backend.allocate(plan.buffers["kv_cache"]).reshape(plan.pool_pages, plan.cache.page_bytes)
            self._pool = pool
            self._tiers = self._stream = self._adapters = self._logits = self._states = None
            if plan.staging_pages:
                self._tiers = resources.enter_context(contextlib.closing(Tiers(plan, backend, pool)))
            if plan.streamed_layers:
                self._stream = resources.enter_context(contextlib.closing(WeightStream(plan, backend)))
            self._encoder = load_encoder(spec, plan, source)
            self._loader = Loader(spec, plan, backend, source)
            weights = self._loader.load(self._stream, advance)
            self._experts = offloaded_experts(spec, plan, backend, self._loader)
            if self._experts:
                resources.callback(self._experts.close)
                self._experts.load(source, weights, advance)
            if spec.adapter_slots:
                self._adapters = LoraSlots(whole, spec, plan, backend)
                weights.matrices.update(self._adapters.matrices)

            self._metadata = BatchMetadata(plan, backend)
            exchange = self._experts.exchange.device if self._experts else None
            memory = Memory(pool, self._metadata.fields, self._tiers.staged if self._tiers else None, exchange)
            self._decoder = decoder = Decoder(spec, plan, backend, weights, memory, tp_peers)
            if self._experts:
                self._experts.bind(hook for hook in decoder.hooks if isinstance(hook, ExpertsNeeded))
            self._is_last = plan.layers.stop == len(spec.layers)
            if self._is_last and not spec.pooler:
                self._logits = LogitsProcessor(spec, plan, backend, weights, decoder.hidden_states, tp_peers)
            elif self._is_last and not (peers and peers.tp_rank):
                self._states = FinalStates(spec, backend, weights, memory.step["rows"], decoder.hidden_states)
            # On a GPU, the copies that dropping the rows without a result takes would cost what it saves.
            self._drops_rows = not peers and plan.device == "cpu"
            self._hooks = functools.cache(functools.partial(_hooks_for, decoder.hooks))
            self._spill_hooks = [hook for hook in decoder.hooks if isinstance(hook, SpilledPagesNeeded)]
            self._prepare()
            self._resources = resources.pop_all()

    def launch(self, batch: Batch) -> Callable[[], StepOutput]:
        """Returns a function that waits for the outcome. Even if a read fails, the peers are not left waiting.

        If the batch `samples_late`, `sample` must come before that function, and before the next launch.
        """
        peers, carried = self._peers, [tensor[: len(batch.tokens)] for tensor in self._decoder.carried]
        lost = self._move(batch.moves)
        adapter_slots, failed = self._adapters.bring(batch.adapters) if self._adapters else ([], [])
        self._metadata.write(batch, adapter_slots)
        if self._logits and min(batch.tokens) < 0:
            tokens = self._metadata.fields["tokens"][: len(batch.tokens)]
            self._logits.feed(tokens)
            if self._decoder.looked_up:  # the host reads their rows, so it waits here for the previous step to end
                fed = self._backend.read(self._backend.view(tokens, "float32"))()
                batch = batch._replace(tokens=fed.view(np.int32).tolist())
        if peers and self._plan.layers.start:
            for tensor in (*carried, *self._deepstack_from(self._plan.layers.start, batch)):
                peers.communicator.receive(tensor, peers.rank - peers.tp_size)
        drops_rows = self._drops_rows and len(batch.result_rows) < len(batch.tokens)
        hooks = self._hooks(batch.has_images, bool(batch.spilled), not batch.result_rows, drops_rows)
        error = self._forward(batch, hooks, failed)
        if peers and not self._is_last:
            for tensor in (*carried, *self._deepstack_from(self._plan.layers.stop, batch)):
                peers.communicator.send(tensor, peers.rank + peers.tp_size)
        rows = list(range(len(batch.result_rows))) if drops_rows else batch.result_rows
        reads: list[Callable[[], list[TokenLogprobs]]] = []
        self._unsampled = rows, reads
        if not batch.samples_late:
            self.sample(batch.sample_requests)
        states = self._states.launch(rows) if self._states and rows else lambda: None
        return lambda: StepOutput([result for read in reads for result in read()], states(), lost, failed, error)

    def sample(self, requests: Iterable[SampleRequest]) -> None:
        """Start the head and the sampler on the latest batch."""
        rows, reads = self._unsampled
        if self._logits:
            reads += self._logits.launch(rows, requests)

    def run_draft(self, batch: Batch) -> list[TokenLogprobs]:
        """Run a step of the draft model, and wait for its tokens."""
        assert self._draft
        return self._draft.launch(batch)().results

    def usage(self) -> Usage:
        spilled = (self._tiers.written_bytes, self._tiers.read_bytes) if self._tiers else (0, 0)
        experts = self._experts.store.traffic if self._experts else (0, 0, 0)
        return Usage(*spilled, self._stream.read_bytes if self._stream else 0, *experts)

    def close(self) -> None:
        """Gives the memory back at once, even if something still refers to the runner."""
        with self._resources:
            vars(self).clear()
            self._tiers = self._stream = self._experts = None
            self._resources = contextlib.ExitStack()

    def _deepstack_from(self, layer: int, batch: Batch) -> list[Tensor]:
        """The tower's further vectors, if this layer or a later one adds any."""
        deepstack = self._decoder.deepstack
        is_needed = batch.has_images and deepstack is not None and layer < deepstack.shape[1]
        return [deepstack[: len(batch.tokens)]] if is_needed else []

    def _prepare(self) -> None:
        body = self._decoder.body
        for images, spilled, no_result in itertools.product((False, True), repeat=3):
            body.prepare([hook.position for hook in self._hooks(images, spilled, no_result, False)])
        for hook in self._spill_hooks:
            hook.merge.prepare([])
        for add in (each.add for each in self._decoder.hooks if isinstance(each, DeepstackNeeded)):
            add.prepare([])
        body.prepare([hook.position for hook in self._hooks(False, False, False, False)], decodes=True)

    def _move(self, moves: list[PageCopy]) -> list[Failure]:
        """Make the copies in order. Returns those that failed, which only one to or from a lower tier can."""
        lost: list[Failure] = []
        for on_device, run in itertools.groupby(enumerate(moves), lambda entry: entry[1].tier == DEVICE):
            if on_device:
                for target, source, pages in joined_copies(move for _, move in run):
                    self._pool[target : target + pages] = self._pool[source : source + pages]
            elif self._tiers:
                lost += self._tiers.move(dict(run))
        return lost

    def _forward(self, batch: Batch, hooks: list[HostHook], failed: list[Failure]) -> str | None:
        """One native call, unless the host has to fetch something on the way. Returns why that failed, if it did."""
        body, hidden_states, position = self._decoder.body, self._decoder.hidden_states, 0
        tiers = self._tiers if batch.spilled else None
        rows: Sequence[int] = range(len(batch.tokens))  # those of the batch that the pass still has
        try:
            for table, out in self._decoder.looked_up.items():
                self._loader.embed(table, batch.tokens, out)
            if tiers:
                tiers.begin(batch.spilled, self._spill_hooks)
            for hook in hooks:
                body.run(position, hook.position)
                position = hook.position
                match hook:
                    case ImagesNeeded() if self._encoder:
                        failed += write_images(
                            batch, self._encoder, self._backend, hidden_states, self._decoder.deepstack
                        )
                    case DeepstackNeeded():
                        hook.add.run(0, len(hook.add))
                    case WeightsNeeded() if self._stream:
                        self._stream.bring(hook.layer)
                    case ExpertsChosen() if self._experts:
                        self._experts.send(hook, len(rows))
                    case ExpertsNeeded() if self._experts:
                        if unread := self._experts.bring(hook):
                            failed += _spans_of(batch, {rows[row]: why for row, why in unread.items()})
                    case SpilledPagesNeeded() if tiers:
                        tiers.attend(hook)
                    case CachesWritten() | Tail() if not batch.result_rows:
                        return None
                    case Tail():
                        for tensor in self._decoder.carried:
                            for place, row in enumerate(batch.result_rows):
                                tensor[place] = tensor[row]
                        rows = batch.result_rows
                        self._metadata.keep_rows(rows)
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


def _spans_of(batch: Batch, unread: Mapping[int, str]) -> list[Failure]:
    """From the rows whose experts could not be read."""
    first_rows = [first_row for first_row, _, _ in batch.spans]
    spans = {bisect.bisect_right(first_rows, row) - 1: why for row, why in unread.items()}
    return [Failure(span, why, is_disk_fault=True) for span, why in spans.items()]


def _hooks_for(hooks: list[HostHook], images: bool, spilled: bool, no_result: bool, drops_rows: bool) -> list[HostHook]:
    taken = {
        ImagesNeeded: images,
        DeepstackNeeded: images,
        WeightsNeeded: True,
        ExpertsChosen: True,
        ExpertsNeeded: True,
        SpilledPagesNeeded: spilled,
        CachesWritten: no_result,
        Tail: drops_rows,
    }
    return [hook for hook in hooks if taken[type(hook)]]
