"""A checkpoint's scales for an FP8 KV cache, which holds keys and values divided by them."""

import math
from collections.abc import Iterator

from tonnage.core.errors import InputError
from tonnage.core.files.safetensors_header import FLOAT_TYPES
from tonnage.layers.graph_builder import KvScales
from tonnage.planner.plan import RankPlan
from tonnage.runner.loader.checkpoint import PlainCheckpoint, TensorSource, read_float32
from tonnage.spec.model import ModelSpec
from tonnage.spec.sublayers.mixers import Attention, PagedMixer

_MAX_HEADS = 4096
_SMALLEST, _LARGEST = 1e-12, 1e12  # beyond these, scaling would overflow the activations


def read_kv_scales(source: TensorSource, spec: ModelSpec, plan: RankPlan) -> dict[int, KvScales]:
    """By layer of the stage; none unless the cache is FP8."""
    if not (plan.cache.dtype.startswith("fp8") and isinstance(source, PlainCheckpoint)):
        return {}
    mixers = {index: spec.layers[index].mixer for index in plan.layers}
    return {index: _of_mixer(source, mixer) for index, mixer in mixers.items() if isinstance(mixer, PagedMixer)}


def _of_mixer(checkpoint: PlainCheckpoint, mixer: PagedMixer) -> KvScales:
    """1 for any that the checkpoint lacks. A latent is both key and value, and takes the keys' scale."""
    projections = [part.module for part in (mixer.qkv if isinstance(mixer, Attention) else mixer.latent).parts]
    keys = _read(checkpoint, _names(projections, "k"))
    return KvScales(keys, _read(checkpoint, _names(projections, "v")) if isinstance(mixer, Attention) else keys)


def _names(projections: list[str], kind: str) -> Iterator[str]:
    attention = projections[0].rpartition(".")[0]
    yield f"{attention}.{kind}_scale"  # compressed-tensors, and FP8
    yield f"{attention}.attn.{kind}_scale"  # as vLLM names it
    yield from (f"{module}.{kind}_scale" for module in (f"{attention}.{kind}_proj", *projections))  # ModelOpt
    yield f"{attention}.{kind}_proj.output_scale"  # the first versions of compressed-tensors, and Quark
    yield f"{attention}.kv_scale"  # AutoFP8


def _read(checkpoint: PlainCheckpoint, names: Iterator[str]) -> float:
    """Of scales for each head, the largest serves them all: a float keeps its precision under a larger scale."""
    name = next((name for name in names if name in checkpoint.tensors), None)
    if name is None:
        return 1.0
    tensor, advice = checkpoint.tensors[name], "without --kv-cache-dtype fp8 it is not read"
    if tensor.dtype not in FLOAT_TYPES or not 1 <= math.prod(tensor.shape) <= _MAX_HEADS:
        raise InputError(f"{checkpoint.model}: {name} should be a float, or one for each head; {advice}")
    scale = float(read_float32(checkpoint, name, tensor.shape).max())
    if not _SMALLEST <= scale <= _LARGEST:
        raise InputError(f"{checkpoint.model}: {name} is {scale:g}, which is no scale; {advice}")
    return scale
