"""Decoding from the 4-bit formats that people publish, against --quantization int4, at the mixture's shapes.

Published checkpoints keep their head in 16 bits. So that it weighs what it does in the whole Qwen3-30B-A3B, the
vocabulary is cut as the layers are, to a sixteenth. The codes are random.
"""

import json
import shutil
import tempfile
from collections.abc import Callable
from contextlib import ExitStack, closing
from pathlib import Path

import torch
from safetensors import safe_open
from safetensors.torch import save_file

from benchmarks.peer_tools import PEERS
from benchmarks.served import Served, decode_speed

_VOCABULARY, _TOKENS = 151_936 // 16, 128
_FLOATS = ["lm_head", "re:.*[.]gate$"]

Tensors = dict[str, torch.Tensor]


def _words(rows: int, columns: int) -> torch.Tensor:
    return torch.randint(-(1 << 31), 1 << 31, (rows, columns), dtype=torch.int32)


def _integers(outputs: int, inputs: int, qweight: torch.Tensor) -> Tensors:
    scales = torch.full((inputs // 128, outputs), 0.003, dtype=torch.float16)
    return {"qweight": qweight, "qzeros": _words(inputs // 128, outputs // 8), "scales": scales}


def _gptq(outputs: int, inputs: int) -> Tensors:
    middles = torch.full((inputs // 128, outputs // 8), 0x77777777, dtype=torch.int32)
    return _integers(outputs, inputs, _words(inputs // 8, outputs)) | {"qzeros": middles}


def _awq(outputs: int, inputs: int) -> Tensors:
    return _integers(outputs, inputs, _words(inputs, outputs // 8))


def _mxfp4(outputs: int, inputs: int) -> Tensors:
    scales = torch.full((outputs, inputs // 32), 120, dtype=torch.uint8)
    return {"weight_packed": _words(outputs, inputs // 8).view(torch.uint8), "weight_scale": scales}


def _nvfp4(outputs: int, inputs: int) -> Tensors:
    scales = torch.ones(outputs, inputs // 16).to(torch.float8_e4m3fn)
    return _mxfp4(outputs, inputs) | {"weight_scale": scales, "weight_global_scale": torch.tensor([128.0])}


def _fp4_settings(name: str, strategy: str, group: int) -> dict[str, object]:
    weights = {"num_bits": 4, "type": "float", "strategy": strategy, "group_size": group, "symmetric": True}
    groups = {"group_0": {"targets": ["Linear"], "weights": weights}}
    method = {"quant_method": "compressed-tensors", "format": f"{name}-pack-quantized"}
    return method | {"config_groups": groups, "ignore": _FLOATS}


_FORMATS: dict[str, tuple[dict[str, object], Callable[[int, int], Tensors]]] = {
    "GPTQ": ({"quant_method": "gptq", "bits": 4, "group_size": 128, "sym": True}, _gptq),
    "AWQ": ({"quant_method": "awq", "bits": 4, "group_size": 128, "version": "gemm", "zero_point": True}, _awq),
    "MXFP4": (_fp4_settings("mxfp4", "group", 32), _mxfp4),
    "NVFP4": (_fp4_settings("nvfp4", "tensor_group", 16), _nvfp4),
}


def measure(model: str, runs: int) -> None:
    with ExitStack() as stack:
        servers = {}
        for name in ("int4", *_FORMATS):
            with tempfile.TemporaryDirectory(dir=PEERS) as folder:
                _write(Path(model), Path(folder), name)
                flags = ["--max-model-len", 1024, *([] if name in _FORMATS else ["--quantization", name])]
                servers[name] = stack.enter_context(closing(Served(folder, *flags)))
        rounds = [[_speed(served, run) for served in servers.values()] for run in range(runs)]
    speeds = dict(zip(servers, map(max, zip(*rounds, strict=True)), strict=True))
    for name, speed in speeds.items():
        print(f"{name:<6}decode {speed:7.1f} tokens/s   {speed / speeds['int4']:.2f}x int4")


def _speed(served: Served, run: int) -> float:
    return decode_speed(list(served.arrivals([1000 + run], _TOKENS)))


def _write(source: Path, folder: Path, name: str) -> None:
    config = json.loads((source / "config.json").read_text()) | {"vocab_size": _VOCABULARY}
    settings, pack = _FORMATS.get(name, (None, None))
    tensors: Tensors = {}
    with safe_open(source / "model.safetensors", "pt") as stored:
        for key in stored.offset_keys():
            module = key.removesuffix(".weight")
            if pack and module.endswith("_proj"):
                packed = pack(*stored.get_slice(key).get_shape())
                tensors |= {f"{module}.{suffix}": tensor for suffix, tensor in packed.items()}
            else:
                tensors[key] = stored.get_tensor(key)[:_VOCABULARY]
    save_file(tensors, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(config | {"quantization_config": settings}))
    for file in source.glob("tokenizer*"):
        shutil.copy(file, folder)
