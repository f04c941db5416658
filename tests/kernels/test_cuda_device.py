"""The calls that only a GPU can run, against stand-ins that have the signatures of torch's own."""

import contextlib
import gc
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
import triton

from tonnage.core.errors import DoesNotFitError, TonnageError
from tonnage.kernels.cuda import device

pytestmark = pytest.mark.slow

_CALLS = ("current_device", "current_stream", "empty_cache", "get_device_properties", "graph_pool_handle")
_CALLS += ("mem_get_info", "set_device", "stream", "synchronize", "cudart", "CUDAGraph", "Event", "Stream")


@pytest.fixture
def gpu(monkeypatch):
    """Its memory is the host's."""
    for name in _CALLS:
        monkeypatch.setattr(torch.cuda, name, mock.create_autospec(getattr(torch.cuda, name)))
    torch.cuda.stream.return_value = contextlib.nullcontext()
    torch.cuda.current_stream.return_value = torch.cuda.Stream()
    torch.cuda.mem_get_info.return_value = (1 << 20, 1 << 30)
    torch.cuda.get_device_properties.return_value = SimpleNamespace(
        name="L4", major=8, minor=9, multi_processor_count=58
    )
    torch.cuda.cudart().cudaHostRegister.return_value = torch.cuda.cudart().cudaError.success
    utilities = SimpleNamespace(get_device_properties=lambda _: {"max_shared_mem": 101376})
    monkeypatch.setattr(triton.runtime, "driver", SimpleNamespace(active=SimpleNamespace(utils=utilities)))
    host, product = torch.device("cpu"), torch.mm
    with monkeypatch.context() as patch:  # the product with `out_dtype` has no version for a CPU, but has its shapes
        patch.setattr(torch, "device", lambda *_: host)
        patch.setattr(torch, "mm", lambda *args, out, **options: _on_meta(product, args, out, options))
        return [device.CudaDevice()]


def _on_meta(product, factors, out, options):
    result = product(*(factor.to("meta") for factor in factors), **options)
    assert (result.shape, result.dtype) == (out.shape, out.dtype)


def test_memory_is_unpinned_once_even_if_nobody_closes_the_device(gpu):
    address, runtime = gpu[0].allocate_pinned(5000).ctypes.data, torch.cuda.cudart()
    runtime.cudaHostRegister.assert_called_once_with(address, 5000, 0)
    assert gpu.pop().chip == ("L4", 89, 58, 101376)
    gc.collect()
    runtime.cudaHostUnregister.assert_called_once_with(address)


def test_a_refusal_to_pin_is_a_warning_and_its_error_is_cleared(gpu, monkeypatch, caplog):
    torch.cuda.cudart().cudaHostRegister.return_value = 2
    monkeypatch.setattr(torch, "ones", mock.Mock(side_effect=RuntimeError("CUDA error: out of memory")))
    assert len(gpu[0].allocate_pinned(4096)) == 4096 and torch.ones.called and "could not pin" in caplog.text
    gpu[0].close()
    assert not torch.cuda.cudart().cudaHostUnregister.called


def test_a_lack_of_memory_names_the_flag_that_helps(gpu, monkeypatch):
    monkeypatch.setattr(torch, "zeros", mock.Mock(side_effect=torch.OutOfMemoryError))
    with pytest.raises(DoesNotFitError, match=r"the L4 has 1\S* MiB free.* --gpu-memory-limit"):
        gpu[0].allocate(1 << 30)
    gpu[0].close()


def test_a_capture_always_ends_and_hides_only_a_lack_of_memory(gpu):
    graph = torch.cuda.CUDAGraph.return_value
    assert gpu[0].capture(lambda: None) is graph.replay
    with pytest.raises(RuntimeError, match="illegal"):
        gpu[0].capture(mock.Mock(side_effect=RuntimeError("an illegal memory access")))
    graph.capture_end.side_effect = RuntimeError("operation failed due to a previous error during capture")
    assert gpu[0].capture(mock.Mock(side_effect=RuntimeError("Triton Error [CUDA]: out of memory"))) is None
    assert graph.capture_begin.call_count == graph.capture_end.call_count == 3


def test_a_lane_copies_both_ways(gpu, monkeypatch):
    monkeypatch.setattr("tonnage.kernels.pinning.PIECE_BYTES", 3)
    stream, buffer, (source, target) = gpu[0].copy_stream(), gpu[0].allocate(4), gpu[0].allocate_pinned(8).reshape(2, 4)
    source[:] = 7
    stream.wait_for_compute()
    stream.upload(buffer, source)
    stream.download(target, buffer)
    stream.make_compute_wait()
    stream.wait()
    gpu[0].mark()()
    gpu[0].close()
    assert target.tolist() == [7] * 4


def test_a_kernel_that_is_too_large_loses_stages_and_then_is_refused():
    def warmup(*, grid, num_warps, num_stages):
        return SimpleNamespace(name="kernel", metadata=SimpleNamespace(shared=40 * num_stages))

    chip, kernel = device.Chip("GPU", 86, 1, 100), SimpleNamespace(warmup=warmup)
    assert device.compile_within(chip, kernel, (), 4, 4).metadata.shared == 80
    with pytest.raises(TonnageError, match="of shared memory"):
        device.compile_within(chip._replace(shared_bytes=30), kernel, (), 4, 4)
