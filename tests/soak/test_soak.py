import os
from pathlib import Path

import pytest

from tests.soak.run import TINY_POOL_BYTES, soak
from tests.soak.tiny_llama import write_tiny_llama
from tests.support.http_client import read_events, wait_until
from tests.support.server_process import ServerProcess

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def model(tmp_path_factory: pytest.TempPathFactory) -> Path:
    return write_tiny_llama(tmp_path_factory.mktemp("tiny-llama"))


def test_mixed_load_on_a_small_pool_ends_correctly_within_the_plan(model: Path) -> None:
    assert soak(model, TINY_POOL_BYTES, requests=300, concurrency=96) == []


def test_sigkill_during_a_spilled_request_leaves_nothing(model: Path, request: pytest.FixtureRequest) -> None:
    spill_folder = request.config.cache.mkdir("spill")  # /tmp is often a tmpfs, which is no place to spill to
    with ServerProcess(model, "--kv-cache-memory-bytes", TINY_POOL_BYTES, "--kv-disk-dir", spill_folder) as server:
        client = server.client()
        body = {"prompt": [9] * 2000, "max_tokens": 2000, "n": 8, "ignore_eos": True, "stream": True}
        connection = client.send("/v1/completions", body)
        next(read_events(connection.getresponse()))
        report = client.json("/memory")
        assert report["sequences"]["spilled"] > 0
        assert report["tiers"][-1]["name"] == "disk" and report["tiers"][-1]["used_bytes"] > 0
        process = Path(f"/proc/{server.process.pid}")
        held = (process / "maps").read_text() + "".join(str(fd.resolve()) for fd in (process / "fd").iterdir())
        assert str(spill_folder) in held and "/dev/shm" not in held and "SYSV" not in held

        server.process.kill()
        wait_until(lambda: not server.pids())
        connection.close()
    assert os.listdir(spill_folder) == []
