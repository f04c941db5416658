"""A LoRA adapter as PEFT saves it, checked against a model's description."""

import math
import re
from dataclasses import dataclass
from pathlib import Path

from tonnage.core.errors import InputError
from tonnage.core.files.file_versions import FileVersion
from tonnage.core.files.model_files import ModelFiles
from tonnage.core.files.safetensors_header import FLOAT_TYPES, StoredTensor, read_header
from tonnage.core.files.text_files import read_json_object
from tonnage.models.common.config import Config
from tonnage.spec.lora import adapted_matrices
from tonnage.spec.model import ModelSpec
from tonnage.spec.sublayers.mixers import Attention

_CONFIG, _WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
_TENSOR = re.compile(r"(?:base_model\.model\.)?(?P<module>.+)\.(?P<half>lora_[AB])(?:\.default)?\.weight")
_MERGE = "merge the adapter into the model"
# Any other setting that is switched on is refused: PEFT keeps adding variants that are more than B A x.
_HONOURED = (
    "peft_type r lora_alpha use_rslora rank_pattern alpha_pattern init_lora_weights "
    "target_modules exclude_modules layers_to_transform layers_pattern"
)
_FOR_TRAINING = (
    "base_model_name_or_path revision task_type inference_mode auto_mapping peft_version runtime_config "
    "lora_dropout fan_in_fan_out megatron_core qalora_group_size merge_weights lora_dtype lorap_lr_ratio lorap_emb_lr "
    "loftq_config eva_config corda_config astra_config lora_ga_config"  # these count only with their start
)
_SHOWN_BY_TENSORS = "bias lora_bias modules_to_save trainable_token_indices ensure_weight_tying"  # which are refused
_KNOWN = f"{_HONOURED} {_FOR_TRAINING} {_SHOWN_BY_TENSORS}".split()
# The values of init_lora_weights that leave the base model as it is.
_PLAIN_STARTS = ("true", "false", "none", "gaussian", "eva", "orthogonal", "mica", "nora")


@dataclass(frozen=True)
class PeftAdapter:
    """A LoRA adapter's tensors and scales, checked against the model. It holds no weights."""

    name: str
    version: FileVersion  # of its files, from before anything was read
    tensors: dict[str, StoredTensor]  # by `module.lora_A` and `module.lora_B`, with the model's own names
    scales: dict[str, float]  # of each B

    @property
    def rank(self) -> int:
        return max(self.tensors[name].shape[1] for name in self.scales)

    def digest(self) -> bytes:
        return self.version.digest()


def stated_rank(files: ModelFiles) -> int:
    """The highest, from the config alone."""
    config = _read_config(files.name, _config_path(files))
    patterns = config.get_section("rank_pattern")
    return max([config.get_int("r", 8), *map(patterns.get_int, patterns.values)])


def read_adapter(files: ModelFiles, spec: ModelSpec) -> PeftAdapter:
    """Reads no weight."""
    config_path = _config_path(files)
    if (weights_path := files.path(_WEIGHTS)) is None:
        raise InputError(f"{files.name} has no {_WEIGHTS}: save the adapter again with safe_serialization=True")
    version = FileVersion.now(config_path, weights_path)
    config = _read_config(files.name, config_path)

    tensors, stored_modules = {}, {}
    for stored, tensor in read_header(weights_path).items():
        if not (match := _TENSOR.fullmatch(stored)):
            raise InputError(f"{files.name} has the tensor {stored!r:.200}, which is no LoRA matrix: {_MERGE}")
        module = spec.tensor_name(match["module"])
        tensors[f"{module}.{match['half']}"], stored_modules[module] = tensor, match["module"]
    if not tensors:
        raise InputError(f"{weights_path} holds no tensors: save the adapter again")

    matrices = adapted_matrices(spec, range(len(spec.layers)))
    shapes = {part.module: (part.module_rows, matrix.module_columns) for matrix in matrices for part in matrix.parts}
    scales = {}
    for module, stored in stored_modules.items():
        if module not in shapes and _is_never_run(spec, module):
            continue
        if module not in shapes:
            raise InputError(
                f"{files.name} adapts {stored!r:.200}, which is not one of this model's attention or dense MLP "
                f"matrices: check that it was made for this model, or {_MERGE}"
            )
        rank = _checked_rank(files.name, module, tensors, *shapes[module])
        _require_targeted(config, stored)
        if config.has("r") and _setting_for(config, stored, "r", "rank_pattern") != rank:
            config.refuse("r", f"with rank_pattern, it should give {stored!r:.200} its tensors' rank of {rank}")
        divisor = math.sqrt(rank) if config.get_bool("use_rslora", False) else rank
        scales[f"{module}.lora_B"] = _setting_for(config, stored, "lora_alpha", "alpha_pattern") / divisor
    if not scales:
        raise InputError(f"{files.name} adapts only matrices that the model never runs: check that it was made for it")
    return PeftAdapter(files.name, version, tensors, scales)


def _is_never_run(spec: ModelSpec, module: str) -> bool:
    """Whether it projects keys or values in a layer that reads another's cache. Some trainers still adapt those."""
    mixers = (layer.mixer for layer in spec.layers)
    readers = (mixer for mixer in mixers if isinstance(mixer, Attention) and mixer.kv_source is not None)
    parents = {mixer.out.parts[0].module.rpartition(".")[0] for mixer in readers}
    return module.rpartition(".")[0] in parents and f"{module}.".startswith(spec.unused_prefixes)


def _config_path(files: ModelFiles) -> Path:
    if (path := files.path(_CONFIG)) is None:
        raise InputError(f"{files.name} has no {_CONFIG}: give the folder or the Hugging Face id of a PEFT adapter")
    return path


def _read_config(name: str, path: Path) -> Config:
    config = Config(read_json_object(path), f"{name}/{_CONFIG}")
    config.get_choice("peft_type", {"LORA": None}, "LORA")
    notes = [key for key in config.values if key.startswith("unsloth_")]
    config.require_only([*_KNOWN, *notes], f"Tonnage runs plain LoRA, so {_MERGE}")
    if str(config.values.get("init_lora_weights")).lower() not in _PLAIN_STARTS:
        config.refuse("init_lora_weights", f"that may change the base model, so convert it to plain LoRA or {_MERGE}")
    return config


def _require_targeted(config: Config, module: str) -> None:
    """PEFT would leave this module's tensors unread, and vLLM would apply them."""
    layer = re.search(r"\.(\d+)\.", module)
    layers = config.values.get("layers_to_transform")
    layers = layers if isinstance(layers, list) else [layers]
    reason = f"that leaves out {module}, which the adapter has tensors for: correct it, or save the adapter again"
    if config.values.get("target_modules") not in (None, "all-linear") and not _names(config, "target_modules", module):
        config.refuse("target_modules", reason)
    if config.has("exclude_modules") and _names(config, "exclude_modules", module):
        config.refuse("exclude_modules", reason)
    if layer and layers not in ([], [None]) and int(layer[1]) not in layers:
        config.refuse("layers_to_transform", reason)


def _names(config: Config, key: str, module: str) -> bool:
    """The setting is a regular expression for whole names, or a list of their ends."""
    pattern = config.values[key]
    if not isinstance(pattern, str):
        return any(f".{module}".endswith(f".{end}") for end in config.get_list(key).values.values())
    try:
        return bool(re.fullmatch(pattern, module))
    except re.error:
        config.refuse(key, "it is no regular expression")


def _checked_rank(name: str, module: str, tensors: dict[str, StoredTensor], rows: int, columns: int) -> int:
    a, b = tensors.get(f"{module}.lora_A"), tensors.get(f"{module}.lora_B")
    if a is None or b is None:
        raise InputError(f"{name} lacks {module}.lora_{'B' if a else 'A'}: save the adapter again")
    if wrong := next((tensor.dtype for tensor in (a, b) if tensor.dtype not in FLOAT_TYPES), None):
        raise InputError(f"{name}: {module} is {wrong!r:.40}; it should be {', '.join(FLOAT_TYPES)}")
    rank = a.shape[0] if a.shape else 0
    if not rank or (a.shape, b.shape) != ((rank, columns), (rows, rank)):
        raise InputError(
            f"{name}: {module} has the shapes {list(b.shape)} and {list(a.shape)}, but the model's matrix is "
            f"{[rows, columns]}: check that it was made for this model"
        )
    return rank


def _setting_for(config: Config, module: str, key: str, patterns_key: str) -> float:
    """The rank or the alpha. The keys of its patterns are regular expressions for the end of a module's name."""
    patterns = config.get_section(patterns_key)
    for pattern in patterns.values:
        try:
            if re.fullmatch(rf"(.*\.)?({pattern})", module):
                return patterns.get_float(pattern, positive=False)
        except re.error:
            patterns.refuse(pattern, "its name is no regular expression")
    return config.get_float(key, 8, positive=False)
