"""A `ModelSpec` to plan with, for a model that Tonnage cannot run: that of a planned family, or else an estimate."""

from dataclasses import replace
from typing import NamedTuple

from tonnage.core.errors import InputError
from tonnage.core.files.model_files import ModelFiles
from tonnage.core.options import Options
from tonnage.models.common import towers
from tonnage.models.common.builder import CheckpointLayout
from tonnage.models.common.config import Config, UnknownArchitectureError
from tonnage.models.common.vit import rough_parameters
from tonnage.models.config_files import load_config, stated_dtype
from tonnage.models.planned import ordinary
from tonnage.models.planned.builder import OutlineBuilder
from tonnage.models.planned.formats import float_experts, roughly_quantized, with_formats
from tonnage.models.planned.keys import architecture_name, unread_keys, unread_keys_note
from tonnage.models.planned.table import KNOWN_KEYS, PLANNED, planned_family
from tonnage.models.quantization.apply import QuantizationFlagError
from tonnage.models.quantization.schemes import UnknownQuantizationError
from tonnage.models.quantization.settings import find_settings
from tonnage.models.registry import fit_windows, load_spec
from tonnage.spec.model import ModelSpec
from tonnage.spec.traversal import map_matrices


class PlanningSpec(NamedTuple):
    """A spec to plan with, and what was assumed if it is only an estimate."""

    spec: ModelSpec
    obstacle: str | None = None  # why Tonnage cannot run it
    assumptions: tuple[str, ...] = ()  # with any, the sizes of its weights or its caches may be wrong
    notes: tuple[str, ...] = ()


def describe_for_planning(files: ModelFiles, options: Options) -> PlanningSpec:
    """The model's own spec, or an estimate if Tonnage lacks its architecture or its quantization format."""
    try:
        return PlanningSpec(load_spec(files, options))
    except UnknownQuantizationError:
        settings = find_settings(load_config(files, options), files)
        spec, assumption = roughly_quantized(load_spec(files, options, as_floats=True), settings)
        return PlanningSpec(spec, "it does not read this quantization format", (assumption,))
    except UnknownArchitectureError as unknown:
        if files.gguf:  # an estimate would not know the types of its tensors
            raise
        config = load_config(files, options)
        if family := planned_family(config):
            return _as_planned_family(files, options, config, family)
        return _as_ordinary_decoder(files, options, config, unknown.param)


def _as_planned_family(files: ModelFiles, options: Options, whole: Config, family: str) -> PlanningSpec:
    name, is_wrapped = architecture_name(whole), whole.has("text_config")
    text = whole.get_section("text_config") if is_wrapped else whole
    layout = CheckpointLayout(prefix="language_model." if is_wrapped else "")
    dtype = options.dtype or stated_dtype(whole) or "bf16"
    b = OutlineBuilder(text.with_defaults(**whole.values), name, dtype, layout, find_settings(whole, files))
    spec = PLANNED[family](b)
    notes = ["Its weights and caches follow from its architecture. Its activations and speed are rough."]
    if whole.has("vision_config"):
        spec = replace(spec, tower_parameters=rough_parameters(whole.get_section("vision_config"), spec.hidden_size))
        notes.append("The plan is for text: its image encoder counts in the parameters, roughly, but gets no memory.")
    if is_wrapped:
        spec = towers.with_tower(spec, spec.tower_parameters)
    quantized, of_formats = with_formats(spec, whole, files, options)
    # The settings of these checkpoints do not mention the matrices to which the family itself gives a format.
    given = {matrix.parts[0].module: matrix for matrix in spec.matrices if matrix.quantized}
    spec = map_matrices(quantized, lambda matrix: given.get(matrix.parts[0].module, matrix)) if given else quantized
    unread = [key for key in unread_keys(text) if not KNOWN_KEYS.match(key)]
    assumptions = (*sorted(b.assumptions), *of_formats, *unread_keys_note(unread), *float_experts(spec, b.settings))
    spec = fit_windows(spec, options.disable_sliding_window)
    return PlanningSpec(spec, f"it does not implement {name} yet", assumptions, tuple(notes))


def _as_ordinary_decoder(files: ModelFiles, options: Options, config: Config, param: str | None) -> PlanningSpec:
    try:
        spec, assumptions = ordinary.Estimator(files, options, config).describe()
    except QuantizationFlagError:
        raise
    except InputError as error:
        name = f"{config.values.get('architectures') or config.values.get('model_type')!s:.80}".strip("[']")
        raise InputError(f"Tonnage cannot run {name}, nor plan it as an ordinary decoder: {error}", param) from None
    spec = fit_windows(spec, options.disable_sliding_window)
    return PlanningSpec(spec, f"it does not implement {architecture_name(config)}", assumptions)
