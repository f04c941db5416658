import os
from contextlib import closing

import numpy as np
import pytest
from safetensors.numpy import save

from tonnage.core.errors import InputError
from tonnage.core.files.safetensors_header import read_header
from tonnage.runner.loader.tensor_files import TensorFiles

OLD, NEW = (save({"t": np.full(4, value, np.uint8)}) for value in (1, 2))


@pytest.fixture
def source(tmp_path):
    (path := tmp_path / "m.safetensors").write_bytes(OLD)
    os.utime(path, (0, 0))
    with closing(TensorFiles("m", read_header(path))) as opened:
        yield opened


def test_a_file_that_is_overwritten_in_place_is_never_read(source, tmp_path):
    (tmp_path / "m.safetensors").write_bytes(NEW)
    with pytest.raises(InputError, match="overwritten while it was in use"):
        source.read("t", 0, np.empty(4, np.uint8))


def test_a_file_that_is_replaced_by_renaming_keeps_its_values(source, tmp_path):
    (tmp_path / "new").write_bytes(NEW)
    (tmp_path / "new").replace(tmp_path / "m.safetensors")
    source.read("t", 0, values := np.empty(4, np.uint8))
    assert values.tolist() == [1] * 4
