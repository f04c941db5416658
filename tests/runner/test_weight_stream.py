import errno
import os
from contextlib import closing
from types import SimpleNamespace

import pytest

from tests.support.far_device import FarDevice
from tonnage.core.errors import SpillError
from tonnage.runner.offload.weight_stream import WeightStream

SIZES = {1: 8192, 3: 4096, 4: 12288, 6: 4096, 7: 8192}


@pytest.fixture(params=[(1, False), (2, False), (5, False), (5, True)])
def saved(request, tmp_path):
    """That many layers, on disk or in RAM, each filled with its number, and the place where each runs from."""
    layers = tuple(SIZES)[: request.param[0]]
    tier = {"weights_on_host": request.param[1], "streamed_bytes": sum(SIZES.values()), "disk_folder": tmp_path}
    plan = SimpleNamespace(streamed_layers=layers, buffers={"layer_staging": 2 * 12288}, **tier)
    with closing(WeightStream(plan, FarDevice())) as stream:
        places = {}
        for layer in layers:
            places[layer] = stream.blank_buffer(layer)[: SIZES[layer]]
            assert not places[layer].any()
            places[layer][:] = layer
            stream.save(layer, SIZES[layer])
        yield stream, places


def run_pass(stream, places, layers=None):
    try:
        for layer in list(places)[:layers]:
            stream.bring(layer)
            assert (places[layer] == layer).all()
            places[layer][:] = 0
    finally:
        stream.rewind()


def test_each_layer_is_in_its_place_when_it_runs(saved):
    stream, places = saved
    for _ in range(3):
        run_pass(stream, places)
    assert stream.read_bytes == 3 * sum(SIZES[layer] for layer in places)


def test_a_pass_that_stops_midway_does_not_upset_the_next(saved):
    for layers in (3, 0, 1, None):
        run_pass(*saved, layers)


@pytest.mark.parametrize("saved", [(1, False), (2, False), (5, False)], indirect=True)
def test_a_fault_that_has_passed_fails_no_later_pass(saved, monkeypatch):
    def failing(*_):
        raise OSError(errno.EIO, "Input/output error")

    with monkeypatch.context() as patch:
        patch.setattr(os, "preadv", failing)
        with pytest.raises(SpillError, match="Input/output error"):
            run_pass(*saved)
        saved[0]._reader.submit(int).result()  # by now the reads ahead have met the fault too
    run_pass(*saved)
