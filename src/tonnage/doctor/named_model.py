"""The model that a log names, and its config, if that can be had quickly."""

import contextlib
import os
import re
import threading

from tonnage.core.errors import InputError, TonnageError
from tonnage.core.files.model_files import ModelFiles
from tonnage.core.options import Options
from tonnage.doctor.launch import Launch
from tonnage.models.estimate import PlanningSpec, describe_for_planning

_PATIENCE_SECONDS = 3


def hub_name(logged: str) -> str:
    """The path of a cached copy on the machine that failed tells the model's id."""
    if os.path.isdir(logged):
        return logged
    if cached := re.search(r"models--([\w.-]+?)--([\w.-]+)", logged):
        return f"{cached[1]}/{cached[2]}"
    if scoped := re.search(r"modelscope[/\\].{0,200}?([\w.-]+)[/\\]([\w.-]+)[/\\]?$", logged):
        return f"{scoped[1]}/{scoped[2].replace('___', '.')}"
    return logged


def describe(model: str, launch: Launch | None = None) -> PlanningSpec:
    """The model as the launch's flags make it. Where Tonnage refuses those, that is its obstacle."""
    if launch is None:
        return describe_for_planning(ModelFiles.open(model), Options())
    try:
        args = launch.engine_args()
        files = ModelFiles.open(model, revision=args.revision)
        files.config_files = ModelFiles.open(args.hf_config_path) if args.hf_config_path else None
        return describe_for_planning(files, args.to_options())
    except InputError as error:
        if not launch.flags:
            raise
        return describe(model)._replace(obstacle=str(error))


def describe_if_at_hand(model: str, launch: Launch | None) -> PlanningSpec | None:
    """A diagnosis does not wait for a slow network, and does without a config that is missing or gated."""
    is_here = os.path.isdir(model) or (model.endswith(".gguf") and os.path.isfile(model))
    if not is_here and not re.fullmatch(r"\w[\w.-]*/\w[\w.-]*(:[\w.-]+)?", model):
        return None
    found: list[PlanningSpec] = []

    def look() -> None:
        with contextlib.suppress(TonnageError):
            found.append(describe(model, launch))

    thread = threading.Thread(target=look, daemon=True)
    thread.start()
    thread.join(_PATIENCE_SECONDS)
    return found[0] if found else None
