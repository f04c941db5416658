"""Where peers are built and kept, and how their tools are run."""

import os
import subprocess
import sys
from pathlib import Path
from typing import Any

from huggingface_hub import hf_hub_download, snapshot_download

PEERS = Path(os.environ.get("PEERS") or Path.home() / ".cache" / "tonnage-peers")
_CONSTRAINTS = Path(__file__).parents[1] / "constraints.txt"


def output_of(*command: object, **settings: Any) -> str:
    words = list(map(str, command))
    done = subprocess.run(words, stdout=subprocess.PIPE, text=True, **{"stderr": subprocess.PIPE, **settings})
    if done.returncode:
        sys.exit(f"{' '.join(words)} failed:\n{(done.stderr or done.stdout)[-2000:]}")
    return str(done.stdout)


def virtual_environment(name: str, *packages: str) -> Path:
    """Its `bin` folder. A peer's packages never mix with ours."""
    folder = PEERS / name
    if not (folder / "installed").exists():
        output_of(sys.executable, "-m", "venv", folder)
        output_of(folder / "bin" / "pip", "install", "--constraint", _CONSTRAINTS, "torch", *packages)
        output_of(folder / "bin" / "pip", "uninstall", "--yes", "torchvision")  # it fails to import beside a CPU torch
        (folder / "installed").touch()
    return folder / "bin"


def model_folder(model: str) -> str:
    if Path(model).is_dir():
        return model
    commit = Path(hf_hub_download(model, "config.json")).parent.name  # as Tonnage finds it, so that the two agree
    return snapshot_download(model, revision=commit, allow_patterns=["*.json", "*.jinja", "*.txt", "*.safetensors"])
