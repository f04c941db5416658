"""The model registry: finds a config's family, and builds its `ModelSpec`."""

from collections import Counter
from collections.abc import Collection
from dataclasses import replace

from tonnage.core.errors import InputError
from tonnage.core.files.model_files import ModelFiles
from tonnage.core.files.safetensors_header import FLOAT_TYPES, stored_names, stored_tensors
from tonnage.core.options import FloatType, Options
from tonnage.models.common import mistral_format
from tonnage.models.common.builder import CheckpointLayout, SpecBuilder
from tonnage.models.common.config import Config, UnknownArchitectureError
from tonnage.models.common.image_processor import ImageProcessorConfig
from tonnage.models.config_files import config_filename, load_config, stated_dtype
from tonnage.models.families.table import FAMILIES, Family, family_of
from tonnage.models.gguf.formats import with_gguf_formats
from tonnage.models.planned.table import planned_family
from tonnage.models.pooling import with_pooler
from tonnage.models.quantization.apply import with_int8_activations, with_quantization
from tonnage.models.tied_head import with_stored_head
from tonnage.spec.layer import Body
from tonnage.spec.lora import with_adapter_slots
from tonnage.spec.model import AdapterSlots, ModelSpec
from tonnage.spec.sublayers.mixers import Attention


def load_spec(files: ModelFiles, options: Options, *, as_floats: bool = False) -> ModelSpec:
    """Builds a model's spec from its config. `as_floats` leaves the quantization out."""
    config = load_config(files, options)
    architecture, family = _architecture(config)
    spec = with_pooler(_described(files, options, config, architecture, family), family, config, files, options)
    if spec.tied and not (spec.pooler or options.dummy_weights or files.gguf):
        spec = with_stored_head(spec, files)
    if spec.tower and not options.dummy_weights and _lacks_tower(files, spec):
        raise InputError(
            f"the config of {files.name} describes an image tower, but its weights hold none: "
            "serve text alone, with --language-model-only"
        )
    if files.gguf:
        spec = with_gguf_formats(spec, files.gguf, options)
    elif options.load_format == "gguf":
        raise InputError(
            f"--load-format is gguf, but {files.name} names no GGUF file: give the file, or add its quantization, "
            "as in org/name:Q4_K_M",
            "load_format",
        )
    elif not as_floats:
        spec = with_quantization(spec, config, files, options.quantization)
    if options.int8_activations and not as_floats:
        spec = with_int8_activations(spec)
    if options.max_loras:
        spec = with_adapter_slots(spec, AdapterSlots(options.max_loras, options.max_lora_rank))
    return fit_windows(spec, options.disable_sliding_window)


def _architecture(config: Config) -> tuple[str, Family]:
    config = config.raising(UnknownArchitectureError)
    if planned_family(config):
        reason = "Tonnage cannot serve this architecture yet, though `tonnage plan` shows the memory that it needs"
        config.refuse("architectures" if config.values.get("architectures") else "model_type", reason)
    if not config.values.get("architectures"):
        by_type = {family.model_type: name for name, family in reversed(FAMILIES.items())}
        name = config.get_choice("model_type", by_type)
        return name, FAMILIES[name]
    names = config.values["architectures"]
    for name in names if isinstance(names, list) else [names]:
        if family := family_of(name, config.values.get("model_type")):
            return name, family
    config.refuse("architectures", f"Tonnage supports {', '.join(FAMILIES)}, and Whisper")


def _described(files: ModelFiles, options: Options, config: Config, architecture: str, family: Family) -> ModelSpec:
    if options.load_format == "mistral" and not family.has_mistral_format:
        raise InputError(f"--load-format mistral is for Mistral's models, not {architecture}: leave it out")
    layout = (
        mistral_format.LAYOUT
        if family.has_mistral_format and _reads_consolidated(files, options)
        else CheckpointLayout()
    )
    dtype = options.dtype or stated_dtype(config) or _stored_dtype(files) or family.usual_dtype
    builder = SpecBuilder(config, architecture, dtype, layout)
    spec = family.describe(builder)
    if family.tower and spec.tower_parameters and not options.language_model_only:
        max_tokens = options.max_model_len if isinstance(options.max_model_len, int) else None
        processor = ImageProcessorConfig.load(files, options.mm_processor_kwargs, options.max_image_pixels, max_tokens)
        spec = replace(spec, tower=family.tower(builder, spec, processor))
    return spec


def _lacks_tower(files: ModelFiles, spec: ModelSpec) -> bool:
    """Copies for text often keep the whole config. Only the headers can prove it, as an index may be stale."""

    def is_text_alone(names: Collection[str]) -> bool:
        return bool(names) and not any("visual" in name or "vision" in name for name in names)

    stem = spec.weight_stem
    try:
        return is_text_alone(stored_names(files, stem)) and is_text_alone(stored_tensors(files, [stem]))
    except InputError:  # a plan needs no weights, and loading says what is wrong with them
        return False


def _reads_consolidated(files: ModelFiles, options: Options) -> bool:
    """Unless the user chose, the weights are those in the config's format; the others only if they alone are there."""
    if options.load_format == "mistral":
        return True
    if options.load_format == "auto" and config_filename(files, options) == "params.json":
        return files.has_weights("consolidated") or not files.has_weights("model")
    return not files.has_weights("model") and files.has_weights("consolidated")


def _stored_dtype(files: ModelFiles) -> FloatType | None:
    """That of most of the weights."""
    sizes = Counter[FloatType]()
    for tensor in stored_tensors(files).values():
        if tensor.dtype in FLOAT_TYPES:
            sizes[FLOAT_TYPES[tensor.dtype]] += tensor.size_bytes
    return max(sizes, key=sizes.__getitem__, default=None)


def fit_windows(spec: ModelSpec, disabled: bool) -> ModelSpec:
    """A window that holds the whole context is no window. As in vLLM, disabling them shrinks the context to fit."""
    mixers = (layer.mixer for layer in spec.layers)
    windows = [mixer.window for mixer in mixers if isinstance(mixer, Attention) and mixer.window]
    context = min([spec.max_context, *windows]) if disabled else spec.max_context

    def fitted(body: Body) -> Body:
        return replace(body, window=None) if isinstance(body, Attention) and (body.window or 0) >= context else body

    return replace(spec, layers=tuple(layer.map_bodies(fitted) for layer in spec.layers), max_context=context)
