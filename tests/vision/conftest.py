import functools

import pytest

from tests.support import tiny_image_models
from tests.support.tiny_vision import build


@pytest.fixture(scope="session")
def tiny_vision(tmp_path_factory):
    """The model of this name, built once. Tests do not change it."""
    return functools.cache(lambda name: build(name, tmp_path_factory.mktemp(name)))


@pytest.fixture(scope="session")
def tiny_images(tmp_path_factory):
    """The same, for the models whose images change the decoder."""
    return functools.cache(lambda name: tiny_image_models.build(name, tmp_path_factory.mktemp(name)))
