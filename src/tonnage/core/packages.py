"""The packages that only some models and devices need."""

import importlib.util

from tonnage.core.errors import InputError

_IMPORTED_AS = {"pillow": "PIL"}


def require_packages(purpose: str, *packages: str, otherwise: str = "") -> None:
    """Refuse `purpose` unless the packages are installed. It imports none of them."""
    if missing := [name for name in packages if not importlib.util.find_spec(_IMPORTED_AS.get(name, name))]:
        raise InputError(
            f"{purpose} needs {' and '.join(missing)}: run `pip install {' '.join(missing)}`"
            + (f", or {otherwise}" if otherwise else "")
        )
