"""One rank: allocates what the plan lists, loads the weights, records the decoder, and replays it for each step."""

import contextlib
import itertools
import logging
import time
from collections.abc import Iterator, Sequence

import numpy as np

from tonnage.core.errors import SpillError
from tonnage.core.jobs import TokenLogprobs
from tonnage.core.model_files import ModelFiles
from tonnage.core.options import Options
from tonnage.core.sizes import format_bytes
from tonnage.kernels.choose import choose_backend
from tonnage.kernels.interface import Draw, StepSize
from tonnage.layers.decoder import Decoder
from tonnage.layers.frame import Memory, SpilledPagesNeeded, WeightsNeeded
from tonnage.models.spec import ModelSpec
from tonnage.planner.plan import RankPlan
from tonnage.runner.checkpoint import Checkpoint, RandomWeights, TensorSource
from tonnage.runner.descriptor import Descriptor
from tonnage.runner.draws import next_draw
from tonnage.runner.loader import Loader
from tonnage.runner.progress import loading_progress
from tonnage.runner.tiers import Tiers
from tonnage.runner.weight_stream import WeightStream
from tonnage.scheduler.pages import Move, Page
from tonnage.scheduler.scheduler import Step, Work

logger = logging.getLogger("tonnage")


class Runner:
    def __init__(self, files: ModelFiles, spec: ModelSpec, plan: RankPlan, options: Options) -> None:
        self._plan, self._vocab_size = plan, spec.vocab_size
        self._backend = backend = choose_backend(plan, options)
        logger.info("Kernels: %s", backend.name)
        with contextlib.ExitStack() as resources:
            source: TensorSource = (
                RandomWeights()
                if options.dummy_weights
                else Checkpoint(files.name, files.weight_paths(spec.weight_stem), spec)
            )
            resources.callback(source.close)
            pool = backend.allocate(plan.buffers["kv_cache"]).reshape(plan.pool_pages, plan.cache.page_bytes)
            self.tiers = self.stream = None
            if plan.staging_pages:
                self.tiers = resources.enter_context(contextlib.closing(Tiers(plan, backend, pool)))
            if plan.streamed_layers:
                self.stream = resources.enter_context(contextlib.closing(WeightStream(plan, backend)))

            started, total_bytes = time.monotonic(), plan.buffers["weights"] + plan.streamed_bytes
            self._loader = Loader(spec, plan, backend, source)
            with loading_progress(total_bytes) as advance:
                weights = self._loader.load(self.stream, advance)
            logger.info("Loaded %s of weights in %.1f s", format_bytes(total_bytes), time.monotonic() - started)

            self._descriptor = Descriptor(plan, backend)
            self._selection = backend.mirror(plan.buffers["selection"])
            selection = backend.view(self._selection.device, "int32")
            self._drawn = backend.view(backend.allocate(plan.buffers["drawn"]), "int32")
            memory = Memory(pool, self._descriptor.fields, selection, self.tiers.staged if self.tiers else None)
            self._decoder = Decoder(spec, plan, backend, weights, memory)
            self._resources = resources.pop_all()
        self._weight_pauses = [pause for pause in self._decoder.pauses if isinstance(pause, WeightsNeeded)]
        self._spill_pauses = [pause for pause in self._decoder.pauses if isinstance(pause, SpilledPagesNeeded)]

    def move(self, moves: Sequence[Move]) -> dict[Page, SpillError]:
        """Returns the pages that were lost on the way."""
        return self.tiers.move(moves) if self.tiers and moves else {}

    def run(self, step: Step) -> list[list[TokenLogprobs]]:
        """For each piece of work: its newly scored prompt tokens, then a token for each draft and one more."""
        tokens = self._descriptor.write(step.work)
        if not self._plan.embedding_resident:
            self._loader.embed(tokens, self._decoder.hidden)
        self._forward(step)

        results: list[list[TokenLogprobs]] = [[] for _ in step.work]
        wanted, head, selection = self._draws(step.work), self._decoder.head, self._selection.host.view(np.int32)
        while some := list(itertools.islice(wanted, self._plan.step.logit_rows)):
            owners, rows, draws = zip(*some, strict=True)
            selection[: 1 + len(rows)] = len(rows), *rows
            self._backend.send(self._selection, 0, len(self._selection.host))
            self._backend.expect(StepSize(len(rows)))
            head.run(0, len(head))
            read = self._backend.sample(self._decoder.logits, draws, self._drawn)
            for owner, result in zip(owners, read(), strict=True):
                results[owner].append(result)
        return results

    def close(self) -> None:
        """Gives the memory back at once, even if something still refers to the runner."""
        self._resources.close()
        vars(self).clear()
        self.tiers = self.stream = None
        self._resources = contextlib.ExitStack()

    def _forward(self, step: Step) -> None:
        """One native call, unless the host has to fetch something on the way."""
        body, position = self._decoder.body, 0
        tiers = self.tiers if step.spilled else None
        try:
            if tiers:
                tiers.begin(step.work[0].request.tables, self._spill_pauses)
            for pause in self._decoder.pauses if tiers else self._weight_pauses:
                body.run(position, position := pause.position)
                if isinstance(pause, WeightsNeeded) and self.stream:
                    self.stream.bring(pause.layer)
                elif isinstance(pause, SpilledPagesNeeded) and tiers:
                    tiers.attend(pause)
            body.run(position, len(body))
        finally:
            if tiers:
                tiers.end()
            if self.stream:
                self.stream.rewind()

    def _draws(self, work: Sequence[Work]) -> Iterator[tuple[int, int, Draw]]:
        """(index in `work`, row of the step, draw) for each row that needs logits."""
        first_row = 0
        for index, (request, start, rows) in enumerate(work):
            end, job = start + rows, request.job
            for position in range(max(start, request.unscored.start), min(end, request.unscored.stop)):
                top_count = min(job.sampling.prompt_logprobs or 0, self._vocab_size)
                yield index, first_row + position - start, Draw(request.tokens[position + 1], top_count)
            if end == len(request.tokens) and job.max_tokens:
                for length in range(end - request.drafts, end + 1):
                    yield index, first_row + length - 1 - start, next_draw(request, length, self._vocab_size)
            first_row += rows
