"""The sizes of published models, and the quantized formats that they come in."""

from tests.support.kernel_rig import matrix_of
from tonnage.spec.weights.formats import Affine, Mxfp4, Nvfp4

FORMATS = {
    "GPTQ": Affine("int4", 128, "gptq"),
    "AWQ": Affine("int4", 128, "awq", zero_points=True),
    "int4 by 32": Affine("int4", 32, "pack_quantized", zero_points=True),
    "int8 by row": Affine("int8", None, "unpacked"),
    "GPTQ, 8 bits": Affine("int8", 64, "gptq", zero_points=True),
    "FP8 by row": Affine("fp8", None, "unpacked", fp8_activations=True),
    "FP8 by block": Affine("fp8", 128, "unpacked", block_rows=128, fp8_activations=True),
    "MXFP8": Affine("fp8", 32, "mxfp8"),
    "MXFP4": Mxfp4("fp4_packed"),
    "NVFP4": Nvfp4("fp4_packed"),
}


def _dense(hidden, qkv, attention, intermediate):
    return [(qkv, hidden, 1), (hidden, attention, 1), (2 * intermediate, hidden, 1), (hidden, intermediate, 1)]


def _moe(hidden, qkv, attention, intermediate, experts):
    attention, mlp = _dense(hidden, qkv, attention, 0)[:2], _dense(hidden, 0, 0, intermediate)[2:]
    return [*attention, *((outputs, inputs, experts) for outputs, inputs, _ in mlp)]


# Each matrix's outputs, inputs and experts.
MODELS = {
    "Llama 3 8B and Mistral 7B": [*_dense(4096, 6144, 4096, 14336), (128256, 4096, 1)],
    "Llama 3 70B": _dense(8192, 10240, 8192, 28672),
    "Mistral Small 3.1": _dense(5120, 6144, 4096, 32768),
    "Qwen2.5 7B": _dense(3584, 4608, 3584, 18944),
    "Qwen3 32B": _dense(5120, 10240, 8192, 25600),
    "Qwen3.5 27B": [*_dense(5120, 14336, 6144, 17408), (16384, 5120, 1)],
    "GLM-4 9B": _dense(4096, 4608, 4096, 13696),
    "Phi-3 mini": _dense(3072, 9216, 3072, 8192),
    "SmolLM3 3B": _dense(2048, 3072, 2048, 11008),
    "Gemma 2 9B": _dense(3584, 8192, 4096, 14336),
    "Gemma 3 27B": _dense(5376, 8192, 4096, 21504),
    "Gemma 4 26B": [*_moe(2816, 8192, 4096, 704, 128), (4224, 2816, 1), (2816, 2112, 1)],
    "Mixtral 8x7B": _moe(4096, 6144, 4096, 14336, 8),
    "Qwen3 30B": _moe(2048, 5120, 4096, 768, 128),
    "Qwen3-Next 80B": [*_moe(2048, 9216, 4096, 512, 512), (12288, 2048, 1)],
    "gpt-oss 120B": _moe(2880, 5120, 4096, 2880, 128),
    "MiniMax Text 01": _moe(6144, 10240, 8192, 9216, 32),
    "DeepSeek V3": [*_moe(7168, 576, 16384, 2048, 256), (1536, 7168, 1), (24576, 1536, 1)],
}


def matrices(model, form):
    """Those whose rows hold whole groups, as only they are published in that format."""
    quantized = FORMATS[form]
    return [
        matrix_of(outputs, inputs, quantized, count=experts, bias=model.startswith("gpt-oss"))
        for outputs, inputs, experts in MODELS[model]
        if inputs % (quantized.group or 1) == 0
    ]
