import json
import logging
import subprocess
import sys
import threading
import time

import numpy as np
import pytest
from safetensors.numpy import save

from tests.support.fake_hub import REPO, FakeHub
from tonnage.core.errors import InputError
from tonnage.core.files.model_files import ModelFiles
from tonnage.core.options import Options
from tonnage.models.registry import load_spec

pytestmark = pytest.mark.slow

FILES = {"config.json": b'{"a": 1}', "generation_config.json": b"{}", "model.safetensors": b"old"}
SIZES = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
SIZES |= {"vocab_size": 8, "max_position_embeddings": 64, "dtype": "float32"}
TABLE = np.arange(8 * 32, dtype=np.float32).reshape(8, 32)


@pytest.fixture
def hub(tmp_path, monkeypatch):
    with FakeHub() as server:
        monkeypatch.setenv("HF_ENDPOINT", server.url)
        monkeypatch.setenv("HF_HOME", str(tmp_path))
        for name in ("HF_HUB_CACHE", "HF_HUB_OFFLINE", "HF_TOKEN"):
            monkeypatch.delenv(name, raising=False)
        server.push(FILES)
        yield server
        server.shutdown()


@pytest.fixture
def cache(tmp_path, hub):
    """Leaves these files of the first commit in the cache, with no listing, as an older transformers does."""

    def fill(files):
        home, commit = tmp_path / "hub/models--org--name", next(iter(hub.commits))
        (home / "snapshots" / commit).mkdir(parents=True)
        for name, data in files.items():
            (home / "snapshots" / commit / name).write_bytes(data)
        (home / "refs").mkdir()
        (home / "refs/main").write_text(commit)

    return fill


def config_of(architecture, **values):
    return json.dumps({"architectures": [architecture], **SIZES, **values}).encode()


def weights():
    return ModelFiles.open(REPO).weight_paths()[0].read_bytes()


def test_a_new_commit_is_used_and_replaces_the_old_one_once_it_is_whole(hub, cache, monkeypatch, caplog):
    cache(FILES)
    commit = hub.push(FILES | {"model.safetensors": b"new"})
    with caplog.at_level(logging.INFO, "tonnage"):
        (files := ModelFiles.open(REPO)).path("config.json")
    assert commit in caplog.text
    with monkeypatch.context() as offline:
        offline.setenv("HF_HUB_OFFLINE", "1")
        assert weights() == b"old"
    assert files.weight_paths()[0].read_bytes() == b"new"
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    assert weights() == b"new"


def test_a_file_that_the_repository_lacks_is_still_absent_offline(hub, monkeypatch):
    assert ModelFiles.open(REPO).path("modules.json") is None
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    files = ModelFiles.open(REPO)
    assert files.path("modules.json") is None
    with pytest.raises(InputError, match=r"generation_config\.json of org/name is not cached, and HF_HUB_OFFLINE"):
        files.path("generation_config.json")


@pytest.mark.parametrize(
    ("fault", "cause"), [((401, {"X-Error-Code": "GatedRepo"}), "gated"), (403, "403"), (503, "503"), (429, "limit")]
)
def test_the_cache_stands_in_for_a_hub_that_refuses_and_nothing_is_guessed(hub, cache, fault, cause):
    cache({"model.safetensors": b"old"})
    hub.fault = lambda *_: fault
    files = ModelFiles.open(REPO)
    assert files.weight_paths()[0].read_bytes() == b"old"
    with pytest.raises(InputError, match=rf"may have a chat_template\.jinja.*{cause}"):
        files.text("chat_template.jinja")


def test_the_cache_stands_in_for_a_silent_hub(hub, cache):
    cache(FILES)
    hub.fault = lambda *_: ended.wait() and None
    ended = threading.Event()
    try:
        assert weights() == b"old"
    finally:
        ended.set()


def test_a_mirrors_bare_404_is_not_remembered(hub):
    hub.lists_files, hub.fault = False, lambda _, name: 404 if name == "generation_config.json" else None
    assert ModelFiles.open(REPO).path("generation_config.json") is None
    hub.fault = lambda *_: None
    assert ModelFiles.open(REPO).json("generation_config.json") == {}


def test_a_wrong_name_or_revision_gives_one_line(hub):
    with pytest.raises(InputError, match=r"^org/other is neither a folder .* no such model: check the name.*$"):
        ModelFiles.open("org/other").path("config.json")
    with pytest.raises(InputError, match="has no revision 'v2'"):
        ModelFiles.open(REPO, revision="v2").path("config.json")


def test_a_download_whose_server_is_killed_leaves_no_partial_file(hub, tmp_path):
    reached, ended = threading.Event(), threading.Event()
    hub.midway = lambda name: name == "model.safetensors" and (reached.set(), ended.wait())
    script = f"from tonnage.core.files.model_files import ModelFiles; ModelFiles.open({REPO!r}).weight_paths()"
    try:
        with subprocess.Popen([sys.executable, "-c", script]) as server:
            reached.wait()
            assert list(tmp_path.rglob("*.incomplete"))
            server.kill()
        while list(tmp_path.rglob("*.incomplete")):  # the test's time limit ends this
            time.sleep(0.05)
    finally:
        ended.set()


@pytest.mark.parametrize(
    ("architecture", "table", "missed"),
    [
        ("LlamaForCausalLM", TABLE, None),
        ("LlamaForCausalLM", TABLE.astype(np.uint8), "quantize_config.json"),
        ("BertModel", TABLE, "modules.json"),
    ],
)
def test_offline_a_file_is_missed_only_if_it_could_change_results(cache, monkeypatch, architecture, table, missed):
    cache({"config.json": config_of(architecture), "model.safetensors": save({"a.weight": table})})
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    if missed:
        with pytest.raises(InputError, match=f"may have a {missed}"):
            load_spec(ModelFiles.open(REPO), Options())
    else:
        assert load_spec(ModelFiles.open(REPO), Options()).pooler is None


def test_a_download_leaves_the_hubs_libraries_and_their_buffers_out_of_this_process(hub, monkeypatch):
    for name in ("huggingface_hub", "hf_xet"):
        monkeypatch.setitem(sys.modules, name, None)
    assert ModelFiles.open(REPO).path("model.safetensors").read_bytes() == b"old"


def test_a_head_of_its_own_is_planned_before_the_download(hub, tmp_path):
    stored = save({"model.embed_tokens.weight": TABLE, "lm_head.weight": -TABLE})
    hub.push({"config.json": config_of("LlamaForCausalLM", tie_word_embeddings=True), "model.safetensors": stored})
    assert not load_spec(ModelFiles.open(REPO), Options()).tied
    assert not list(tmp_path.rglob("model.safetensors"))


@pytest.mark.parametrize("honours_ranges", [True, False])
def test_headers_come_from_the_hub_without_the_weights(hub, tmp_path, honours_ranges):
    stored = save({f"t{i}": np.zeros(64, np.float16) for i in range(2000)})  # a header longer than the first request
    hub.push({"config.json": config_of("LlamaForCausalLM", dtype=None), "model.safetensors": stored})
    hub.honours_ranges = honours_ranges
    assert load_spec(ModelFiles.open(REPO), Options()).dtype == "fp16"
    assert not list(tmp_path.rglob("model.safetensors"))
