import pytest

from tests.support.tiny_models import build


@pytest.fixture(scope="package")
def llama(tmp_path_factory):
    """Four layers, so that three stages are uneven."""
    return build("llama", tmp_path_factory.mktemp("llama"), num_hidden_layers=4)
