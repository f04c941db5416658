"""ggml's blocks reach a back end as the file has them, whatever share of a module is asked for."""

from dataclasses import dataclass

import numpy as np
import pytest

from tests.support.kernel_rig import Rig, matrix_of
from tonnage.kernels.torch_weights import weights_of
from tonnage.kernels.weight_tiles import random_blocks
from tonnage.runner.loader.checkpoint import RandomWeights
from tonnage.runner.loader.quantized_module import BlockModule
from tonnage.spec.weights.formats import GGML_BLOCKS, Ggml
from tonnage.spec.weights.layout import weight_bytes

gguf = pytest.importorskip("gguf")
BUFFER = np.empty(1 << 16, np.uint8)


@dataclass(frozen=True)
class Held(BlockModule):
    data: np.ndarray

    def blocks(self, rows, within, buffer):
        for first in range(0, len(rows), 7):
            yield first, self.data[rows[first : first + 7], within.start : within.stop]


def packed(module, rows, columns):
    rig = Rig("reference")
    matrix = rig.blank_matrix(matrix_of(len(rows), len(columns), module.format))
    for tile in module.tiles(rows, columns, BUFFER):
        rig.backend.pack_tile(matrix, tile)
    return weights_of(matrix).numpy()


@pytest.mark.parametrize("number", GGML_BLOCKS)
def test_a_share_of_a_module_has_the_values_and_the_size_of_the_file(number):
    form = Ggml(number)
    data = random_blocks(form, np.random.default_rng(0), 64, 768, 1)
    module, values = Held("m", form, 64, 768, data), gguf.dequantize(data, gguf.GGMLQuantizationType[number.upper()])
    assert weight_bytes(matrix_of(64, 768, form), "bf16") == data.size
    np.testing.assert_array_equal(packed(module, range(5, 50), range(256, 768)), values[5:50, 256:])
    floats = np.zeros((45, 500), np.float32)
    for first, piece in module.floats(range(5, 50), range(100, 600), BUFFER):
        floats[first : first + len(piece)] = piece
    np.testing.assert_array_equal(floats, values[5:50, 100:600])


@pytest.mark.parametrize("number", GGML_BLOCKS)
def test_dummy_blocks_are_small_and_centred(number):
    matrix = matrix_of(64, 768, Ggml(number))
    values = packed(RandomWeights().quantized(matrix, matrix.parts[0]), range(64), range(256, 768))
    assert 0.018 < values.std() < 0.023 and abs(values.mean()) < 0.002
