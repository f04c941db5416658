import pytest

from tests.support.kernel_rig import BUILDS


@pytest.fixture(params=BUILDS)
def build(request):
    return request.param
