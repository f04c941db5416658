"""Tonnage under vLLM's names. Only `tonnage as-vllm` puts this package on the path."""

import logging
import sys
from importlib.machinery import ModuleSpec
from importlib.util import find_spec, module_from_spec
from pathlib import Path
from types import ModuleType

if find_spec("tonnage") is None:
    raise ImportError(
        f"`tonnage as-vllm` needs Tonnage in the program's own environment: install it for {sys.executable}"
    )

from tonnage.cli.vllm_names import MODULES
from tonnage.core.log import TimedFormatter


def _module(name: str) -> ModuleType:
    if name not in sys.modules:
        parent, _, child = name.rpartition(".")
        sys.modules[name] = module_from_spec(ModuleSpec(name, None, is_package=True))
        # The modules that `python -m` runs are files.
        sys.modules[name].__path__ = [str(Path(__file__).parents[1].joinpath(*name.split(".")))]
        setattr(_module(parent), child, sys.modules[name])
    return sys.modules[name]


for _name, _members in MODULES.items():
    vars(_module(_name)).update(_members)

# As vLLM does, log apart from the program, whose own settings would hide the plan.
_handler = logging.StreamHandler()
_handler.setFormatter(TimedFormatter())
logging.getLogger("tonnage").handlers = [_handler]
logging.getLogger("tonnage").propagate = False
