import functools
import itertools
import json

import pytest

from tests.support.tiny_models import build
from tonnage.core.files.model_files import ModelFiles
from tonnage.core.options import Options
from tonnage.models.registry import load_spec


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """The model of this name, built once. Tests do not change it."""
    return functools.cache(lambda name: build(name, tmp_path_factory.mktemp(name)))


@pytest.fixture
def spec_of(tmp_path):
    """The spec of a folder that holds only this config."""
    folders = (tmp_path / f"config-{number}" for number in itertools.count())

    def load(config, filename="config.json", **options):
        (folder := next(folders)).mkdir()
        (folder / filename).write_text(json.dumps(config))
        return load_spec(ModelFiles.open(str(folder)), Options(**options))

    return load
