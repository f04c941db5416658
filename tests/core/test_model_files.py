import json

import pytest

from tonnage.core.errors import InputError
from tonnage.core.files.model_files import ModelFiles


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
        (index("b.safetensors", "b.safetensors") | {"b.safetensors": "", "c.safetensors": ""}, ["b.safetensors"]),
        (index("b.safetensors") | {"b.safetensors": "", "model.safetensors": ""}, ["model.safetensors"]),
        (index("b.safetensors") | {"model.safetensors": ""}, ["model.safetensors"]),
        ({"model.safetensors": "", "consolidated.safetensors": ""}, ["model.safetensors"]),
        ({"2.safetensors": "", "1.safetensors": "", "._1.safetensors": ""}, ["1.safetensors", "2.safetensors"]),
    ],
)
def test_weights_follow_the_usual_name_then_the_index(tmp_path, contents, expected):
    assert [path.name for path in folder_of(tmp_path, contents).weight_paths()] == expected


@pytest.mark.parametrize(
    ("contents", "message"),
    [
        (index("a.safetensors"), "lacks a.safetensors"),
        (index("../a.safetensors"), "a file of this model"),
        ({"pytorch_model.bin": ""}, "PyTorch pickle"),
        ({"q4.gguf": ""}, "is in GGUF"),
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


def test_a_config_under_another_name_is_read_alone(tmp_path):
    folder_of(tmp_path, {"config.json": '{"a": 1}', "config (1).json": '{"a": 2}', "model.safetensors": ""})
    files = ModelFiles.open(str(tmp_path / "config (1).json"))
    assert files.json("config.json") == {"a": 2}
    with pytest.raises(InputError, match="is only a config"):
        files.weight_paths()


def test_a_weight_file_never_stands_for_another(tmp_path):
    folder_of(tmp_path, {"model.safetensors": "", "tuned.safetensors": ""})
    with pytest.raises(InputError, match=r"tuned\.safetensors is a file"):
        ModelFiles.open(str(tmp_path / "tuned.safetensors"))


def test_a_link_to_nothing_is_not_an_absent_file(tmp_path):
    (tmp_path / "modules.json").symlink_to("../blobs/0")
    with pytest.raises(InputError, match="is a link to a file that is gone"):
        ModelFiles.open(str(tmp_path)).path("modules.json")


def test_modelscope_is_refused_unless_the_model_is_a_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("VLLM_USE_MODELSCOPE", "True")
    assert ModelFiles.open(str(tmp_path)).path("config.json") is None
    with pytest.raises(InputError, match="VLLM_USE_MODELSCOPE is set"):
        ModelFiles.open("org/name")
