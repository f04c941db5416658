import functools

import pytest

from tests.support.quantized_models import FORMATS, quantize
from tests.support.tiny_models import build


@pytest.fixture(scope="session")
def plain(tmp_path_factory):
    """The tiny model of this name, built once. Tests do not change it."""
    return functools.cache(lambda name: build(name, tmp_path_factory.mktemp(name)))


@pytest.fixture(scope="session")
def quantized(plain, tmp_path_factory):
    """The same, in one of FORMATS."""
    return functools.cache(lambda name, kind: quantize(plain(name), tmp_path_factory.mktemp(name) / "q", FORMATS[kind]))
