"""`DraftSpec`: the small model that proposes tokens for the served one to verify."""

from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from tonnage.core.files.model_files import ModelFiles

if TYPE_CHECKING:
    from tonnage.spec.model import ModelSpec


@dataclass(frozen=True)
class DraftSpec:
    """A draft model: its own spec, and the files that hold its weights."""

    spec: "ModelSpec"
    files: ModelFiles = field(compare=False, repr=False)
