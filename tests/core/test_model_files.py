import json

import httpx2 as httpx
import huggingface_hub
import pytest
from huggingface_hub import errors

from tonnage.core.errors import InputError
from tonnage.core.hub import HubRepo
from tonnage.core.model_files import ModelFiles

COMMIT = "a" * 40


@pytest.mark.parametrize("spelling", ["{}", "{}/", "{}/config.json", "~"])
def test_a_folder_is_found_however_it_is_typed(tmp_path, monkeypatch, spelling):
    monkeypatch.setenv("HOME", str(tmp_path))
    (tmp_path / "config.json").write_text('{"a": 1}')
    files = ModelFiles.open(spelling.format(tmp_path))
    assert (files.name, files.json("config.json"), files.text("absent")) == (spelling.format(tmp_path), {"a": 1}, None)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"])
def test_text_is_read_as_editors_save_it(tmp_path, encoding):
    (tmp_path / "t").write_bytes("a é\r\nb\r\n".encode(encoding))
    assert ModelFiles.open(str(tmp_path)).text("t") == "a é\nb\n"


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b'{\n"a": 1\n"b": 2}', r"config.json, line 3, column 1: not valid JSON"),
        (b'{\n"a": "\xe9"}', r"config.json, line 2: not valid UTF-8"),
        pytest.param(b'{"a": ' + b"9" * 5000 + b"}", "too many digits", id="a long number"),
        (b"[]", "should hold a JSON object"),
        (b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
    ],
)
def test_bad_json_is_named_with_its_line(tmp_path, content, message):
    (tmp_path / "config.json").write_bytes(content)
    with pytest.raises(InputError, match=message):
        ModelFiles.open(str(tmp_path)).json("config.json")


def folder_of(tmp_path, contents):
    for name, content in contents.items():
        (tmp_path / name).write_text(content)
    return ModelFiles.open(str(tmp_path))


def index(*shards):
    return {"model.safetensors.index.json": json.dumps({"weight_map": dict(enumerate(shards))})}


@pytest.mark.parametrize(
    ("contents", "expected"),
    [
        (index("b.safetensors", "b.safetensors") | {"b.safetensors": "", "model.safetensors": ""}, ["b.safetensors"]),
        ({"model.safetensors": "", "consolidated.safetensors": ""}, ["model.safetensors"]),
        ({"2.safetensors": "", "1.safetensors": "", "._1.safetensors": ""}, ["1.safetensors", "2.safetensors"]),
    ],
)
def test_weights_follow_the_index_then_the_usual_name(tmp_path, contents, expected):
    assert [path.name for path in folder_of(tmp_path, contents).weight_paths()] == expected


@pytest.mark.parametrize(
    ("contents", "message"),
    [
        (index("a.safetensors"), "lacks a.safetensors"),
        (index("../a.safetensors"), "a file of this model"),
        ({"pytorch_model.bin": ""}, "PyTorch pickle"),
        ({"q4.gguf": ""}, "GGUF"),
        ({}, "no .safetensors files"),
    ],
)
def test_unusable_weights_are_explained(tmp_path, contents, message):
    with pytest.raises(InputError, match=message):
        folder_of(tmp_path, contents).weight_paths()


@pytest.mark.parametrize("name", ["./no/such/folder", "/no/such", "a/b/c", "org/my model", " "])
def test_a_name_that_cannot_be_on_the_hub_fails_at_once(name):
    with pytest.raises(InputError, match=r"no folder|empty"):
        ModelFiles.open(name)


def http_error(kind, status):
    return kind("refused", response=httpx.Response(status, request=httpx.Request("HEAD", "http://hub.invalid")))


def wrapped(cause):
    error = errors.LocalEntryNotFoundError("not in the cache")
    error.__cause__ = cause
    return error


@pytest.fixture
def hub(monkeypatch):
    """Fails each download with `hub.error`, and lists them in `hub.asked`."""

    def download(repo_id, filename, **options):
        download.asked.append((filename, options["revision"]))
        raise download.error

    download.asked = []
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    return download


@pytest.fixture
def cache(tmp_path):
    home = tmp_path / "models--org--name"
    (home / "snapshots" / COMMIT).mkdir(parents=True)
    (home / "snapshots" / COMMIT / "config.json").write_text('{"a": 1}')
    (home / "refs").mkdir()
    (home / "refs/main").write_text(COMMIT)
    return str(tmp_path)


def test_a_cached_model_asks_the_hub_about_an_absent_file_only_once(hub, cache):
    hub.error = wrapped(http_error(errors.HfHubHTTPError, 404))
    for _ in range(2):
        files = ModelFiles.open("org/name", download_dir=cache)
        assert (files.json("config.json"), files.path("chat_template.jinja")) == ({"a": 1}, None)
    assert hub.asked == [("chat_template.jinja", COMMIT)]


def test_the_first_file_asked_for_may_be_absent(monkeypatch, tmp_path):
    def download(repo_id, filename, **options):
        (refs := tmp_path / "models--org--name/refs").mkdir(parents=True)
        (refs / "main").write_text(COMMIT)  # as huggingface_hub does with the commit in the Hub's 404
        raise http_error(errors.RemoteEntryNotFoundError, 404)

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    assert ModelFiles.open("org/name", download_dir=str(tmp_path)).path("config.json") is None


def test_cached_files_are_listed_when_the_hub_lists_none(monkeypatch, cache):
    def refuse(*_, **__):
        raise ConnectionError

    monkeypatch.setattr(huggingface_hub, "list_repo_files", refuse)
    assert HubRepo("org/name", None, cache, None).filenames() == ["config.json"]


def test_offline_optional_files_are_absent_and_weights_are_explained(hub, cache):
    hub.error = wrapped(ConnectionError())
    files = ModelFiles.open("org/name", download_dir=cache)
    assert files.path("generation_config.json") is None
    with pytest.raises(InputError, match="not cached, and the Hugging Face Hub cannot be reached"):
        files.weight_paths()
    assert len(hub.asked) == 1


@pytest.mark.parametrize(
    ("error", "message"),
    [
        (http_error(errors.GatedRepoError, 403), "is gated"),
        (http_error(errors.RepositoryNotFoundError, 401), "neither a folder here nor a model"),
        (wrapped(http_error(errors.HfHubHTTPError, 403)), "neither a folder here nor a model"),
        (http_error(errors.RevisionNotFoundError, 404), "no revision"),
        (wrapped(ConnectionError()), "cannot be reached"),
    ],
)
def test_a_model_that_cannot_be_had_gives_one_line(hub, tmp_path, error, message):
    hub.error = error
    with pytest.raises(InputError, match=message) as caught:
        ModelFiles.open("org/name", download_dir=str(tmp_path)).json("config.json")
    assert "org/name" in str(caught.value) and "\n" not in str(caught.value)
