import pytest

from tonnage.core.errors import InputError
from tonnage.core.packages import require_packages


def test_a_missing_package_is_named_with_its_command():
    require_packages("reading images", "torch", "pillow")
    with pytest.raises(InputError, match=r"^seeing needs not_there: run `pip install not_there`, or do without$"):
        require_packages("seeing", "torch", "not_there", otherwise="do without")
