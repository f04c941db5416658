"""Quantizes a tiny model's checkpoint in each format, and keeps the weights that the codes stand for.

compressed-tensors and transformers pack their own formats. The packers of GPTQ, AWQ, AutoRound and ModelOpt are
plain code, which tests/runner/test_packings.py compares with those formats' libraries.
"""

import re
import shutil
from dataclasses import dataclass
from functools import cached_property
from types import SimpleNamespace

import torch
from compressed_tensors.compressors import ModelCompressor
from compressed_tensors.quantization import QuantizationConfig, apply_quantization_config
from compressed_tensors.quantization.utils import calculate_qparams
from transformers import FineGrainedFP8Config
from transformers.integrations.finegrained_fp8 import Fp8Dequantize, Fp8Quantize

from tests.support.tiny_models import TinyModel

ROUTERS_AND_HEAD = ["re:.*[.]gate$", "lm_head"]
E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])


@dataclass
class QuantizedModel:
    stored: TinyModel  # its reference is the model before quantization
    floats: dict  # the checkpoint, dequantized

    @property
    def folder(self):
        return self.stored.folder

    def change_settings(self, **changes):
        config = self.stored.config
        self.stored.rewrite(config | {"quantization_config": config["quantization_config"] | changes})

    @cached_property
    def dequantized(self):
        """As transformers runs it."""
        plain = TinyModel(self.folder.with_name(f"{self.folder.name}-floats"), None)
        plain.folder.mkdir()
        plain.rewrite({k: v for k, v in self.stored.config.items() if k != "quantization_config"}, self.floats)
        plain.reference = type(self.stored.reference).from_pretrained(plain.folder, attn_implementation="eager")
        return plain


def quantize(model, folder, packer):
    """A copy of the model, in the format of `packer`."""
    shutil.copytree(model.folder, folder)
    copy = TinyModel(folder, model.reference)
    return QuantizedModel(copy, packer(copy))


def _each_module(settings, pack, skip=r".*(embed_tokens|lm_head|\.gate)$"):
    """`pack(module, weight)` gives the module's tensors and its dequantized weight."""

    def packer(model):
        floats = model.tensors
        stored = dict(floats)
        for name, weight in floats.items():
            if weight.ndim == 2 and not re.match(skip, module := name.removesuffix(".weight")):
                tensors, floats[name] = pack(module, stored.pop(name))
                stored = {f"{module}.{key}": tensor for key, tensor in tensors.items()} | stored
        model.rewrite(model.config | {"quantization_config": settings}, stored)
        return floats

    return packer


def rounded(weight, bits, group_size, sym, desc_act=False):
    """Codes [row, column], scales and zeros [row, group], each column's group, and the weights that they stand for."""
    columns, top, random = weight.shape[1], 2**bits - 1, torch.Generator().manual_seed(weight.flatten().argmax().item())
    groups = torch.arange(columns) // (columns if group_size == -1 else group_size)
    if desc_act:
        groups = groups[torch.randperm(columns, generator=random)]
    sizes = torch.stack([weight[:, groups == group].abs().amax(1) for group in groups.unique()], 1)
    scales = (2 * sizes / top).half()
    zeros = torch.full(scales.shape, 2 ** (bits - 1))
    if not sym:
        zeros += torch.randint(-2, 3, zeros.shape, generator=random)
        zeros[1::16], zeros[2::16] = 0, top  # the ends of the range, where GPTQ's first format wraps
    codes = (weight / scales[:, groups] + zeros[:, groups]).round().clamp(0, top).long()
    return codes, scales, zeros, groups, (codes - zeros[:, groups]) * scales[:, groups].float()


def _words(codes, bits, order=None):
    """Along the last axis."""
    codes = torch.nn.functional.pad(codes, (0, -codes.shape[1] % (32 // bits)))
    return sum(codes[:, index :: 32 // bits] << bits * place for place, index in enumerate(order or range(32 // bits)))


def gptq_tensors(weight, bits, group_size, sym, desc_act, checkpoint_format):
    codes, scales, zeros, groups, floats = rounded(weight, bits, group_size, sym, desc_act)
    qzeros = _words(zeros.T, bits) - (_words(torch.ones_like(zeros.T), bits) if checkpoint_format == "gptq" else 0)
    tensors = {"qweight": _words(codes, bits).T.int(), "qzeros": qzeros.int(), "scales": scales.T}
    return tensors | {"g_idx": groups.int()}, floats


def awq_tensors(weight, group_size, sym=False):
    codes, scales, zeros, _, floats = rounded(weight, 4, group_size, sym)
    qweight, qzeros = (_words(values.T, 4, (0, 2, 4, 6, 1, 3, 5, 7)).int() for values in (codes, zeros))
    return {"qweight": qweight, "qzeros": qzeros, "scales": scales.T}, floats


def gptq(bits=4, group_size=32, sym=True, desc_act=False, checkpoint_format="gptq", everything=False):
    """With `everything`, the head and the routers are quantized too, and all modules have a bias, as of old."""
    own = {"bits": bits, "group_size": group_size, "sym": sym, "desc_act": desc_act}
    own["checkpoint_format"] = checkpoint_format

    def pack(_, weight):
        tensors, floats = gptq_tensors(weight, **own)
        return tensors | ({"bias": torch.zeros(len(weight)).half()} if everything else {}), floats

    settings = {"quant_method": "gptq", "lm_head": everything, **own}
    return _each_module(settings, pack, ".*embed_tokens") if everything else _each_module(settings, pack)


def awq(group_size=32):
    settings = {"quant_method": "awq", "bits": 4, "group_size": group_size, "version": "gemm", "zero_point": True}
    return _each_module(settings, lambda _, weight: awq_tensors(weight, group_size))


def fp8(block=None):
    """Without a block, one scale for a tensor, under vLLM's names."""
    config = FineGrainedFP8Config(weight_block_size=block)
    quantizer = SimpleNamespace(quantization_config=config)

    def pack(_, weight):
        rows, columns = block or weight.shape
        padded = torch.nn.functional.pad(weight, (0, -weight.shape[1] % columns, 0, -len(weight) % rows))
        codes, scales = Fp8Quantize(quantizer).convert({"m.weight": padded}).values()
        scales = scales.half().float()  # as Tonnage keeps them
        floats = Fp8Dequantize(quantizer)._dequantize_one(codes, scales)
        codes, floats = (tensor[: len(weight), : weight.shape[1]] for tensor in (codes, floats))
        if block:
            return {"weight": codes, "weight_scale_inv": scales}, floats
        return {"weight": codes, "weight_scale": scales.reshape(()), "input_scale": torch.tensor(0.5)}, floats

    return _each_module({"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": block}, pack)


def auto_round(packing="auto_gptq", sym=True):
    """The keys have 8 bits, if the packing allows, and the first layer's `o_proj` and the head are left as floats."""
    wide = {"bits": 4 if packing == "auto_awq" else 8, "group_size": 64, "sym": not sym}
    settings = {"quant_method": "auto-round", "packing_format": f"auto_round:{packing}", "data_type": "int"}
    settings |= {"bits": 4, "group_size": 32, "sym": sym, "block_name_to_quantize": "model.layers"}
    settings["extra_config"] = {r".*k_proj.*": wide, "model.layers.0.self_attn.o_proj": {"bits": 16, "data_type": "fp"}}

    def pack(module, weight):
        own = wide if module.endswith("k_proj") else settings
        if packing == "auto_awq":
            return awq_tensors(weight, own["group_size"], own["sym"])
        layout = "gptq" if packing == "auto_gptq" else "gptq_v2"
        tensors, floats = gptq_tensors(weight, own["bits"], own["group_size"], own["sym"], False, layout)
        return {name: tensor for name, tensor in tensors.items() if name != "g_idx"}, floats

    return _each_module(settings, pack, r".*(embed_tokens|lm_head|\.gate|\.0\.self_attn\.o_proj)$")


def fp4_codes(values):
    """The nearest codes, two in a byte, and their values."""
    codes = (values[..., None] - E2M1).abs().argmin(-1)
    return (codes[..., ::2] | codes[..., 1::2] << 4).to(torch.uint8), E2M1[codes]


def modelopt_tensors(weight, algorithm):
    if algorithm == "FP8":
        scale = (weight.abs().max() / 440).bfloat16().float()  # which Tonnage keeps exactly
        codes = (weight / scale).to(torch.float8_e4m3fn)
        return {"weight": codes, "weight_scale": scale, "input_scale": torch.tensor(0.5)}, codes.float() * scale
    whole = weight.abs().max() / (6 * 448)
    scales = (weight.unflatten(1, (-1, 16)).abs().amax(2) / 6 / whole).clamp(max=448).to(torch.float8_e4m3fn)
    by_column = (scales.float() * whole).repeat_interleave(16, 1)
    codes, values = fp4_codes(weight / by_column)
    tensors = {"weight": codes, "weight_scale": scales, "weight_scale_2": whole, "input_scale": torch.tensor(0.5)}
    return tensors, values * by_column


def modelopt(algorithm):
    settings = {"quant_method": "modelopt", "quant_algo": algorithm, "ignore": ["lm_head", "*.layers.1.self_attn*"]}
    skip = r".*(embed_tokens|embeddings|lm_head|\.gate|\.1\.self_attn\..*)$"
    return _each_module(settings, lambda _, weight: modelopt_tensors(weight, algorithm), skip)


def modelopt_mixed(model):
    """As NVIDIA's checkpoints: mixers in FP8, and MLPs and the head in NVFP4. A layer's experts have one entry."""
    layers = {}

    def pack(module, weight):
        algorithm = "FP8" if re.search(r"attn|mixer\.(in|out)_proj", module) else "W4A16_NVFP4"
        layers[re.sub(r"(?<=experts)\.\d.*", "", module)] = {"quant_algo": algorithm}
        return modelopt_tensors(weight, algorithm)

    settings = {"quant_method": "modelopt", "quant_algo": "MIXED_PRECISION", "quantized_layers": layers}
    return _each_module(settings, pack, r".*(embed_tokens|embeddings|gate|in_proj_[ab]|visual.*)$")(model)


def scheme(targets=("Linear",), activations=None, **weights):
    return {"targets": list(targets), "weights": weights, "input_activations": activations}


def compressed(*schemes, ignore=ROUTERS_AND_HEAD):
    """The library picks the modules, packs them, writes the settings and unpacks them again."""

    @torch.no_grad()
    def packer(model):
        floats = model.tensors
        tree = _module_tree(floats)
        config = QuantizationConfig(config_groups={f"group_{i}": s for i, s in enumerate(schemes)}, ignore=ignore)
        apply_quantization_config(tree, config, show_progress=False)
        for module in tree.modules():
            if hasattr(module, "quantization_scheme"):
                _calibrate(module)
        compressor = ModelCompressor.from_pretrained_model(tree)
        compressor.compress_model(tree)
        model.rewrite(tensors={name: t for name, t in floats.items() if t.ndim != 2} | tree.state_dict())
        compressor.quantization_config.ignore = ignore  # with its patterns, which the library would spell out
        compressor.update_config(model.folder)
        compressor.decompress_model(tree)
        return floats | {name: tensor.float() for name, tensor in tree.state_dict().items() if name in floats}

    return packer


def _module_tree(tensors):
    tree = torch.nn.Module()
    for name, weight in tensors.items():
        if weight.ndim == 2:
            *path, leaf, _ = name.split(".")
            parent = tree
            for step in path:
                if step not in parent._modules:
                    parent.add_module(step, torch.nn.Module())
                parent = parent._modules[step]
            module = torch.nn.Embedding(*weight.shape) if "embed" in leaf else torch.nn.Linear(*weight.T.shape, False)
            module.weight.data = weight.clone()
            parent.add_module(leaf, module)
    return tree


def _calibrate(module):
    args, weight = module.quantization_scheme.weights, module.weight
    rows = len(weight) if args.strategy == "tensor" else 1
    rows, columns = args.block_structure or (rows, max(args.group_size or 0, 0) or weight.shape[1])
    padded = torch.nn.functional.pad(weight, (0, -weight.shape[1] % columns, 0, -len(weight) % rows))
    blocks = padded.unflatten(1, (-1, columns)).unflatten(0, (-1, rows))
    whole = None
    if args.strategy == "tensor_group":  # a power of two, as the library unpacks FP4 to bf16; modules differ in it
        whole = (6 * 448 / weight.abs().max()).log2().floor().exp2()[None] / 2 ** (weight.argmax() % 3)
        module.weight_global_scale.copy_(whole)
    scales, zeros = calculate_qparams(blocks.amin((1, 3)), blocks.amax((1, 3)), args, whole)
    module.weight_scale.copy_(scales.bfloat16().view_as(module.weight_scale))
    module.weight_zero_point.copy_(zeros.view_as(module.weight_scale))


_W4 = {"num_bits": 4, "strategy": "group", "group_size": 32}
_FP8 = {"num_bits": 8, "type": "float"}
_NVFP4 = {"num_bits": 4, "type": "float", "strategy": "tensor_group", "group_size": 16}
_MX = {"type": "float", "strategy": "group", "group_size": 32, "scale_dtype": torch.uint8, "zp_dtype": torch.uint8}
_BY_TOKEN = {"num_bits": 8, "strategy": "token", "dynamic": True}

FORMATS = {
    "gptq": gptq(),
    "gptq, whole rows": gptq(group_size=-1, sym=False),
    "gptq, act-order": gptq(group_size=64, sym=False, desc_act=True, everything=True),
    "gptq, 8 bits": gptq(bits=8, sym=False),
    "gptq v2": gptq(sym=False, checkpoint_format="gptq_v2"),
    "gptq v2, 8 bits, act-order": gptq(bits=8, desc_act=True, checkpoint_format="gptq_v2"),
    "awq": awq(),
    "w4a16": compressed(scheme(**_W4, actorder="weight")),
    "w4a16, asymmetric": compressed(scheme(("Linear", "Embedding"), **_W4, symmetric=False), ignore=[]),
    "w4a16, per tensor": compressed(scheme(num_bits=4, strategy="tensor", symmetric=False)),
    "w8a16": compressed(scheme(num_bits=8, strategy="channel", symmetric=False)),
    "w8a8": compressed(scheme(activations={"num_bits": 8, "symmetric": False}, num_bits=8, strategy="channel")),
    "w8a8, asymmetric": compressed(scheme(activations=_BY_TOKEN, num_bits=8, strategy="channel", symmetric=False)),
    "w8a8 fp8, per tensor": compressed(scheme(activations=_FP8, **_FP8, strategy="tensor")),
    "w8a8 fp8, per channel": compressed(scheme(activations=_BY_TOKEN | _FP8, **_FP8, strategy="channel")),
    "w8a8 fp8, per block": compressed(scheme(activations=_FP8, **_FP8, strategy="block", block_structure=[64, 64])),
    "mixed": compressed(
        scheme(**_W4),
        scheme(["re:.*(k_proj|up_proj|kv_b_proj)$"], num_bits=8, strategy="channel"),
        scheme(["model.layers.0.mlp.up_proj"], _FP8, **_FP8, strategy="tensor"),
        ignore=[*ROUTERS_AND_HEAD, "model.layers.1.self_attn.v_proj", r"re:.*\.0\.self_attn\.o_"],
    ),
    "fp8, per tensor": fp8(),
    "fp8, per block": fp8([64, 64]),
    "nvfp4": compressed(scheme(activations=_NVFP4 | {"dynamic": "local"}, **_NVFP4)),
    "mxfp4": compressed(scheme(num_bits=4, **_MX)),
    "mixed floats": compressed(
        scheme(**_NVFP4),
        scheme(["re:.*(k_proj|up_proj|kv_b_proj)$"], num_bits=4, **_MX),
        scheme(["re:.*down_proj$"], num_bits=8, **_MX),
        scheme(["re:.*o_proj$"], _BY_TOKEN | _FP8, **_FP8, strategy="channel"),
    ),
    "modelopt nvfp4": modelopt("NVFP4"),
    "modelopt fp8": modelopt("FP8"),
    "modelopt mixed": modelopt_mixed,
    "auto-round": auto_round(),
    "auto-round, asymmetric": auto_round("gptqmodel", sym=False),
    "auto-round, awq": auto_round("auto_awq", sym=False),
}
