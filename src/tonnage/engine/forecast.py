"""The body of `tonnage plan`: what `serve` would do with some flags, on this machine or on named GPUs."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from tonnage.config import flag_values as read
from tonnage.config.engine_args import EngineArgs
from tonnage.config.environment import refused_variables
from tonnage.config.flag_table import Constraint, Flag
from tonnage.config.plan_flags import BANDWIDTH_FLAGS, without_refused
from tonnage.config.serve_command import serve_command
from tonnage.config.speech_flags import speech_spec
from tonnage.core.errors import InputError
from tonnage.core.files.model_files import ModelFiles
from tonnage.core.options import FloatType, Options
from tonnage.core.sizes import GIB
from tonnage.core.terminal import command_lines, wrapped
from tonnage.engine.startup.draft_model import with_draft_model
from tonnage.engine.startup.preflight import deviations, hardware_here, open_model
from tonnage.models.estimate import describe_for_planning
from tonnage.models.whisper import WhisperSpec
from tonnage.planner.hardware.bandwidth import measure_ram_gb_s
from tonnage.planner.hardware.detect import Gpu, detect_hardware
from tonnage.planner.hardware.gpus import find_gpus, why_unsupported
from tonnage.planner.ladder import make_plan
from tonnage.planner.plan import Plan
from tonnage.planner.remedies import format_speed
from tonnage.planner.report import render_plan, render_sizing, render_traffic
from tonnage.planner.sizing import Sizing, described_machines, plan_for_gpus, size_every_gpu, with_more_ram
from tonnage.planner.speech import plan_speech, plan_speech_for_gpus, size_speech_on_every_gpu
from tonnage.planner.traffic import Traffic, plan_traffic

_BANDWIDTH = Flag(read.number, must_be=Constraint("in GB/s, from 0.01 to 100,000", lambda rate: 0.01 <= rate <= 1e5))


def plan(
    model: str, *, gpu: str | None = None, gpu_count: int | None = None, concurrency: int | None = None, **flags: Any
) -> dict[str, Any]:
    """What `tonnage plan --json` prints. The other keywords are its bandwidths, and those of `LLM`."""
    refusals: dict[str, str] = {}
    bandwidths = {name: flags.pop(name, None) for name in BANDWIDTH_FLAGS}

    def plan_with(kept: dict[str, Any]) -> Forecast:
        return forecast(EngineArgs(model=model, **kept), gpu, gpu_count, kept, concurrency, bandwidths)

    return without_refused(plan_with, flags, refusals).refusing(refusals).to_json()


@dataclass(frozen=True)
class Forecast:
    """The result of `tonnage plan`: a plan or a table of GPUs, with notes and the command that would serve it."""

    name: str
    answer: Plan | Sizing
    obstacles: tuple[str, ...]  # why `serve` would not start, whatever the memory
    notes: tuple[str, ...]
    command: list[str] | None  # quoted for a shell; None if Tonnage cannot serve this
    traffic: Traffic | None = None  # for --concurrency
    guess: str | None = None  # what was assumed, if the model's weights and caches are not known exactly

    @property
    def _first_lines(self) -> tuple[str, ...]:
        return (*self.obstacles, self.guess) if self.guess else self.obstacles

    def refusing(self, refusals: Mapping[str, str]) -> "Forecast":
        """With the reasons for which `serve` would refuse some flags."""
        lines = [f"`serve` would refuse a flag: {reason}." for reason in refusals.values() if reason]
        return replace(self, obstacles=(*self.obstacles, *lines), command=None) if lines else self

    def to_json(self) -> dict[str, Any]:
        return self.answer.to_json() | {
            "obstacles": list(self.obstacles),
            "exact": self.guess is None,
            "notes": [*self._first_lines, *self.notes],
            "command": self.command and " ".join(self.command),
            "traffic": self.traffic and self.traffic.to_json(),
        }

    def to_text(self) -> str:
        if isinstance(self.answer, Plan):
            sections = [render_plan(self.answer, self.name, self._first_lines)]
        else:
            sections = [render_sizing(self.answer, self.name, self._first_lines)]
        if self.traffic:
            sections.append(render_traffic(self.traffic))
        if self.notes:
            sections.append("\n".join(["Notes:", *(line for note in self.notes for line in wrapped(note, "  - "))]))
        if self.command:
            sections.append("\n".join(["Run:", *command_lines(self.command)]))
        return "\n\n".join(sections)


_Answer = tuple[Plan, tuple[str, ...]]  # with notes


class _Model(NamedTuple):
    """A model of any kind, and the plans that can be asked of it."""

    dtype: FloatType
    obstacles: tuple[str, ...]
    notes: tuple[str, ...]
    here: Callable[[], _Answer]
    on_gpus: Callable[[Sequence[Gpu]], Plan]
    on_every_gpu: Callable[[], Sizing]
    traffic: Callable[[Sequence[Gpu], int], Traffic] | None = None
    guess: str | None = None


def forecast(
    args: EngineArgs,
    gpu: object,
    gpu_count: object,
    given: Mapping[str, Any],
    concurrency: object,
    bandwidths: Mapping[str, object],
) -> Forecast:
    """Plans a model without loading it. `given` holds the flags as the user wrote them, for the command."""
    every = str(gpu).strip().lower() == "all"
    gpus = _named_gpus(None if every else gpu, gpu_count)
    rates = {name: _BANDWIDTH.check(name, value) for name, value in bandwidths.items() if value is not None}
    files, options = open_model(args)
    options = replace(options, **rates)
    speech = speech_spec(args, files, options)
    model = _speech_model(speech, options) if speech else _text_model(files, options)
    traffic = None if concurrency is None else _traffic(model, args, concurrency, None if every else gpus)
    if every:
        return Forecast(files.name, model.on_every_gpu(), model.obstacles, model.notes, None, guess=model.guess)
    answer, advice = (model.on_gpus(gpus), ()) if gpus else model.here()
    unsupported = {card.name: reason for card in gpus if (reason := why_unsupported(card))}
    obstacles = (
        *model.obstacles,
        *(f"`serve` would refuse a variable: {reason}." for reason in refused_variables()),
        *(f"Tonnage cannot run on the {name}, as {why}." for name, why in unsupported.items()),
    )
    notes = (*model.notes, *advice, *deviations(model.dtype, answer, options))
    runs = answer.fits and not obstacles
    command = serve_command(args.model, given) if runs else None
    return Forecast(files.name, answer, obstacles, notes, command, traffic, model.guess)


def _traffic(model: _Model, args: EngineArgs, concurrency: object, gpus: Sequence[Gpu] | None) -> Traffic:
    """`gpus` is None for --gpu all."""
    requests = Flag(read.positive_size).check("concurrency", concurrency)
    if gpus is None:
        problem = "needs one kind of GPU, not --gpu all; its options then say how many"
    elif model.traffic is None:
        problem = "is for text models; a speech model's plan says how many requests run at once"
    elif requests > args.max_num_queued_reqs:
        problem = f"is more than the queue's {args.max_num_queued_reqs:,}: add --max-num-queued-reqs {requests}"
    else:
        return model.traffic(gpus, requests)
    raise InputError(f"--concurrency {problem}", "concurrency")


def _text_model(files: ModelFiles, options: Options) -> _Model:
    described = describe_for_planning(files, options)
    spec, assumed = with_draft_model(described.spec, files, options), "; ".join(described.assumptions)

    def here() -> _Answer:
        """`serve` does not measure its RAM, as the probe's buffer is in no plan."""
        hardware = hardware_here(options)
        if not (spec.pooler or options.on_ray or options.ram_bandwidth):
            hardware = replace(hardware, ram_gb_s=measure_ram_gb_s(hardware))
        plan = make_plan(spec, hardware, options)
        if not (larger := with_more_ram(spec, hardware, options, plan)):
            return plan, ()
        size_bytes, other = larger
        speed = f": {format_speed(other.decode_speed)} tokens/s" if other.decode_speed else ""
        return plan, (f"On a machine with {size_bytes // GIB:,} GiB of RAM free, no weight would be on disk{speed}.",)

    def traffic(gpus: Sequence[Gpu], requests: int) -> Traffic:
        hardware = described_machines(gpus, options) if gpus else hardware_here(options)
        return plan_traffic(spec, hardware, options, requests, can_add_gpus=bool(gpus))

    return _Model(
        spec.dtype,
        (f"Tonnage cannot run this model, as {described.obstacle}.",) if described.obstacle else (),
        described.notes,
        here,
        lambda gpus: plan_for_gpus(spec, gpus, options),
        lambda: size_every_gpu(spec, options),
        traffic,
        f"Its memory is not known exactly: the plan assumes that {assumed}." if assumed else None,
    )


def _speech_model(spec: WhisperSpec, options: Options) -> _Model:
    return _Model(
        spec.dtype,
        (),
        (),
        lambda: (plan_speech(spec, detect_hardware(options), options), ()),
        lambda gpus: plan_speech_for_gpus(spec, gpus, options),
        lambda: size_speech_on_every_gpu(spec, options),
    )


def _named_gpus(gpu: object, gpu_count: object) -> tuple[Gpu, ...]:
    count = None if gpu_count is None else Flag(read.integer).check("gpu_count", gpu_count)
    if gpu is None and count is not None:
        raise InputError("--gpu-count needs one kind of GPU: add --gpu NAME, or leave the count out", "gpu_count")
    return () if gpu is None else find_gpus(str(gpu), count)
