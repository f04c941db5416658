"""Tonnage under vLLM's names. Only `tonnage as-vllm` puts this package on the path."""

import logging
import sys
from importlib.machinery import ModuleSpec
from importlib.util import find_spec, module_from_spec
from types import ModuleType

if find_spec("tonnage") is None:
    raise ImportError(
        f"`tonnage as-vllm` needs Tonnage in the program's own environment: install it for {sys.executable}"
    )

from tonnage.cli.vllm_names import MODULES


def _module(name: str) -> ModuleType:
    if name not in sys.modules:
        parent, _, child = name.rpartition(".")
        sys.modules[name] = module_from_spec(ModuleSpec(name, None, is_package=True))
        setattr(_module(parent), child, sys.modules[name])
    return sys.modules[name]


for _name, _members in MODULES.items():
    vars(_module(_name)).update(_members)

# As vLLM does, log apart from the program, whose own settings would hide the plan.
logging.getLogger("tonnage").handlers = [logging.StreamHandler()]
logging.getLogger("tonnage").propagate = False
