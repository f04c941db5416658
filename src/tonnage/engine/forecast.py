"""What `serve` would do with some flags, on this machine or on GPUs that are only named."""

import json
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from tonnage.core.errors import InputError
from tonnage.core.lora_request import LoRARequest
from tonnage.core.model_files import ModelFiles
from tonnage.core.options import Options
from tonnage.core.shown import command_lines, model_word, shell_word, wrapped
from tonnage.engine import flag_values as read
from tonnage.engine.args import EngineArgs
from tonnage.engine.flag_table import Flag, spelling
from tonnage.engine.preflight import open_model, plan_here
from tonnage.engine.speech_flags import speech_spec
from tonnage.models.ordinary import Described, describe_for_planning
from tonnage.models.whisper import WhisperSpec
from tonnage.planner.catalogue import find_gpu, split_count, why_unsupported
from tonnage.planner.hardware import Gpu, detect_hardware
from tonnage.planner.plan import Plan
from tonnage.planner.report import render_plan, render_sizing
from tonnage.planner.sizing import Sizing, plan_for_gpus, size_every_gpu
from tonnage.planner.speech import plan_speech, plan_speech_for_gpus, size_speech_on_every_gpu

# A secret is never shown. The shell stops with an error if its variable is unset.
_SECRETS = {"hf_token": '"${HF_TOKEN:?}"', "api_key": '"${VLLM_API_KEY:?}"'}


def plan(model: str, *, gpu: str | None = None, gpu_count: int | None = None, **flags: Any) -> dict[str, Any]:
    """What `tonnage plan --json` prints. The other keywords are those of `LLM`."""
    return forecast(EngineArgs(model=model, **flags), gpu, gpu_count, flags).to_json()


@dataclass(frozen=True)
class Forecast:
    name: str
    answer: Plan | Sizing
    notes: tuple[str, ...]
    command: list[str] | None  # quoted for a shell; None if Tonnage cannot serve this

    def to_json(self) -> dict[str, Any]:
        return self.answer.to_json() | {"notes": list(self.notes), "command": self.command and " ".join(self.command)}

    def to_text(self) -> str:
        answer = self.answer
        sections = [render_plan(answer, self.name) if isinstance(answer, Plan) else render_sizing(answer, self.name)]
        if self.notes:
            sections.append("\n".join(["Notes:", *(line for note in self.notes for line in wrapped(note, "  - "))]))
        if self.command:
            sections.append("\n".join(["Run:", *command_lines(self.command)]))
        return "\n\n".join(sections)


class _Model(NamedTuple):
    """A model of any kind, and the three plans that can be asked of it."""

    dtype: str
    notes: tuple[str, ...]
    here: Callable[[], Plan]
    on_gpus: Callable[[Gpu, int], Plan]
    on_every_gpu: Callable[[], Sizing]


def forecast(args: EngineArgs, gpu: object, gpu_count: object, given: Mapping[str, Any]) -> Forecast:
    """`given` holds the flags as the user wrote them, for the command."""
    name, count = _asked_gpus(gpu, gpu_count)
    card = find_gpu(name) if name and name != "all" else None
    files, options = open_model(args)
    speech = speech_spec(args, files, options)
    model = _speech_model(speech, options) if speech else _text_model(files, options)
    if name == "all":
        return Forecast(files.name, model.on_every_gpu(), model.notes, None)
    answer, notes = model.on_gpus(card, count) if card else model.here(), [*model.notes]
    if reason := card and why_unsupported(card):
        notes.append(f"Tonnage cannot run on this GPU, as {reason}; the plan shows what it would take.")
    runs = answer.fits and not notes
    if answer.model.dtype != model.dtype:
        notes.append("This GPU has no bf16 arithmetic, so the model runs in fp16.")
    command = ["tonnage", "serve", model_word(args.model), *_flag_words(given)] if runs else None
    return Forecast(files.name, answer, tuple(notes), command)


def _text_model(files: ModelFiles, options: Options) -> _Model:
    described = describe_for_planning(files, options)
    spec = described.spec
    return _Model(
        spec.dtype,
        tuple(_model_notes(described)),
        lambda: plan_here(spec, options),
        lambda gpu, count: plan_for_gpus(spec, gpu, count, options),
        lambda: size_every_gpu(spec, options),
    )


def _speech_model(spec: WhisperSpec, options: Options) -> _Model:
    return _Model(
        spec.dtype,
        (),
        lambda: plan_speech(spec, detect_hardware(options), options),
        lambda gpu, count: plan_speech_for_gpus(spec, gpu, count, options),
        lambda: size_speech_on_every_gpu(spec, options),
    )


def _asked_gpus(gpu: object, gpu_count: object) -> tuple[str | None, int]:
    count = None if gpu_count is None else Flag(read.integer).check("gpu_count", gpu_count)
    name, count = split_count(None if gpu is None else str(gpu), count)
    every = name is not None and name.lower() == "all"
    if count is not None and (name is None or every):
        raise InputError("--gpu-count needs one kind of GPU: add --gpu NAME, or leave the count out", "gpu_count")
    return "all" if every else name, count or 1


def _model_notes(described: Described) -> Iterator[str]:
    if described.obstacle:
        yield f"Tonnage cannot run this model, as {described.obstacle}."
        yield f"The plan assumes that {'; '.join(described.assumptions)}."


def _flag_words(given: Mapping[str, Any]) -> Iterator[str]:
    for name, value in given.items():
        if value is None or (name == "hf_token" and value is False):
            continue
        if isinstance(value, bool):
            yield spelling(name if value else f"no_{name}")
        elif name in _SECRETS:
            yield from (spelling(name), _SECRETS[name])
        else:
            yield spelling(name)
            yield from map(_value_word, value if isinstance(value, list | tuple) else [value])


def _value_word(value: object) -> str:
    if isinstance(value, LoRARequest):
        value = {"name": value.name, "path": value.path}
    return shell_word(json.dumps(value, default=str) if isinstance(value, Mapping) else str(value))
