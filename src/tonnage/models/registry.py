"""From a model's files to its description."""

from collections import Counter
from collections.abc import Callable
from dataclasses import replace

from tonnage.core.model_files import ModelFiles
from tonnage.core.options import FloatType, Options
from tonnage.models import llama, mistral
from tonnage.models.config import Config, load_config
from tonnage.models.safetensors_header import FLOAT_TYPES, read_header
from tonnage.models.spec import Attention, ModelSpec

Family = Callable[[Config, str, FloatType], ModelSpec]

# architecture: (model_type, family)
FAMILIES: dict[str, tuple[str, Family]] = {
    "LlamaForCausalLM": ("llama", llama.describe),
    "LLaMAForCausalLM": ("llama", llama.describe),
    "MistralForCausalLM": ("mistral", mistral.describe),
}

_DTYPES = {"bfloat16": "bf16", "float16": "fp16", "float32": "fp32"}


def load_spec(files: ModelFiles, options: Options) -> ModelSpec:
    config = load_config(files, options)
    architecture = _architecture(config)
    if config.has("quantization_config"):
        config.section("quantization_config").refuse("quant_method", "Tonnage reads only unquantized checkpoints")
    spec = FAMILIES[architecture][1](config, architecture, options.dtype or _stored_dtype(config, files))
    if options.disable_sliding_window:  # as in vLLM: the context shrinks to where the window hides nothing
        mixers = (layer.mixer for layer in spec.layers)
        windows = [mixer.window for mixer in mixers if isinstance(mixer, Attention) and mixer.window]
        spec = replace(spec, max_context=min([spec.max_context, *windows]))
    return spec


def _architecture(config: Config) -> str:
    if not config.values.get("architectures"):
        by_type = {model_type: name for name, (model_type, _) in reversed(FAMILIES.items())}
        return str(config.choice("model_type", by_type))
    names = config.values["architectures"]
    for name in names if isinstance(names, list) else [names]:
        if isinstance(name, str) and name in FAMILIES:
            return name
    config.refuse("architectures", f"Tonnage supports {', '.join(FAMILIES)}")


def _stored_dtype(config: Config, files: ModelFiles) -> FloatType:
    """The type that the config states; else that of the weights at hand; else fp32, which loses nothing."""
    for key in ("dtype", "torch_dtype"):
        if config.has(key):
            stated: FloatType = config.choice(key, _DTYPES)
            return stated
    sizes = Counter[FloatType]()
    if config_path := files.path("config.json"):
        for path in config_path.parent.glob("[!.]*.safetensors"):
            for tensor in read_header(path).values():
                if tensor.dtype in FLOAT_TYPES:
                    sizes[FLOAT_TYPES[tensor.dtype]] += tensor.size_bytes
    return max(sizes, key=sizes.__getitem__, default="fp32")
