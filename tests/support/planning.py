"""Models and machines for planning, with no weights behind them."""

import functools
import json
import tempfile
from pathlib import Path

from tonnage.cli.command_line import read_command_line
from tonnage.cli.parser import FlagParser
from tonnage.core.files.model_files import ModelFiles
from tonnage.core.options import Options
from tonnage.core.sizes import GIB
from tonnage.models.registry import load_spec
from tonnage.planner.hardware.detect import Disk, Gpu, Hardware


def config(architecture="LlamaForCausalLM", **changes):
    """By default 13.5 GiB of weights, and 128 KiB of KV cache a token."""
    values = {"hidden_size": 4096, "intermediate_size": 14336, "num_hidden_layers": 32, "num_attention_heads": 32}
    values |= {"num_key_value_heads": 8, "vocab_size": 32000, "max_position_embeddings": 32768}
    return {"architectures": [architecture], "torch_dtype": "bfloat16", **values, **changes}


def save_config(folder, *architecture, **changes):
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config(*architecture, **changes)))
    return str(folder)


def spec_of(values, options):
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(values))
        return load_spec(ModelFiles.open(folder), options)


def model(*architecture, **changes):
    return spec_of(config(*architecture, **changes), Options())


def machine(ram_gib=256.0, gpus_gib=(), disk_gib=1000):
    gpus = tuple(Gpu("card", int(size * GIB), int(size * GIB)) for size in gpus_gib)
    return Hardware(4, int(ram_gib * GIB), int(ram_gib * GIB), 0, Disk(Path("/disk"), disk_gib * GIB), gpus)


@functools.cache
def options(*flags):
    return read_command_line(FlagParser("plan", ""), ["model", *map(str, flags)]).engine.to_options()
