import json

import pytest
import safetensors

from tonnage.core.errors import InputError
from tonnage.core.files.safetensors_header import read_header


def file_of(spans, data_bytes):
    entries = {f"t{i}": {"dtype": "U8", "shape": [b - a], "data_offsets": [a, b]} for i, (a, b) in enumerate(spans)}
    header = json.dumps(entries).encode()
    return len(header).to_bytes(8, "little") + header + bytes(data_bytes)


@pytest.mark.parametrize(
    ("spans", "data_bytes"),
    [
        pytest.param([(0, 4), (8, 12)], 12, id="a gap"),
        pytest.param([(4, 8)], 8, id="a gap at the start"),
        pytest.param([(0, 8), (4, 12)], 12, id="an overlap"),
        pytest.param([(0, 4), (0, 4)], 8, id="the same bytes twice"),
        pytest.param([(0, 4)], 6, id="a tail"),
        pytest.param([(0, 4)], 3, id="cut short"),
    ],
)
def test_a_file_that_the_library_refuses_is_refused(tmp_path, spans, data_bytes):
    (path := tmp_path / "m.safetensors").write_bytes(file_of(spans, data_bytes))
    with pytest.raises(safetensors.SafetensorError):
        safetensors.deserialize(path.read_bytes())
    with pytest.raises(InputError, match=r"m\.safetensors .*download it again"):
        read_header(path)


def test_tensors_may_be_empty_or_listed_in_any_order(tmp_path):
    (path := tmp_path / "m.safetensors").write_bytes(file_of([(4, 8), (4, 4), (0, 4)], 8))
    assert read_header(path).keys() == dict(safetensors.deserialize(path.read_bytes())).keys()
