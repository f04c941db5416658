"""GGUF files as files: their headers, and how one is chosen in a folder or on the Hub."""

import os
import struct

import gguf
import numpy as np
import pytest

from tests.support.fake_hub import REPO, FakeHub
from tests.support.gguf_files import build_for_gguf, write_file, write_model
from tests.support.model_runs import TOLERANCE, generate, largest_error, prepare
from tonnage.core.errors import InputError
from tonnage.core.files.gguf_header import GGML_TYPES, OTHER_TYPES
from tonnage.core.files.model_files import ModelFiles, _repo_and_tag
from tonnage.text.loading import load_text

METADATA = {"general.architecture": "llama", "a": [1, 2], "b": 0.6, "c": "é", "d": True, "e": ["x", "yz"]}
TENSORS = {"one": (np.ones((2, 3), np.float32), "F32"), "two": (np.ones((2, 5, 36), np.uint8), "Q4_0")}


@pytest.fixture
def file(tmp_path):
    return write_file(tmp_path / "model.gguf", METADATA, TENSORS)


@pytest.fixture
def hub(tmp_path, monkeypatch):
    with FakeHub() as server:
        monkeypatch.setenv("HF_ENDPOINT", server.url)
        monkeypatch.setenv("HF_HOME", str(tmp_path / "cache"))
        for name in ("HF_HUB_CACHE", "HF_HUB_OFFLINE", "HF_TOKEN"):
            monkeypatch.delenv(name, raising=False)
        yield server
        server.shutdown()


def tensors_of(model):
    return ModelFiles.open(str(model)).gguf.tensors


def test_the_header_reads_as_the_gguf_package_reads_it(file):
    assert ModelFiles.open(str(file)).gguf.metadata == METADATA
    ours = [(t.name, t.type.name, t.shape[::-1], t.offset, t.size_bytes) for t in tensors_of(file).values()]
    theirs = gguf.GGUFReader(file).tensors
    assert ours == [(t.name, t.tensor_type.name, tuple(t.shape), t.data_offset, t.n_bytes) for t in theirs]
    for kind, sizes in gguf.GGML_QUANT_SIZES.items():
        assert GGML_TYPES[kind] == (kind.name, *sizes) if kind in GGML_TYPES else OTHER_TYPES[kind] == kind.name


def test_a_file_that_is_cut_anywhere_is_refused(file):
    end = max(tensor.offset + tensor.size_bytes for tensor in tensors_of(file).values())
    for length in reversed(range(end)):
        os.truncate(file, length)
        with pytest.raises(InputError, match="is truncated" if length >= 4 else "is no GGUF file"):
            tensors_of(file)


def header(tensors=0, keys=0, rest=b"", version=3):
    return b"GGUF" + struct.pack("<IQQ", version, tensors, keys) + rest


def string(text):
    return struct.pack("<Q", len(text)) + text


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"<!DOCTYPE html>", "starts with b'<!DOCTYPE"),
        (b"version https://git-lfs.github.com/spec/v1", "Git LFS pointer"),
        (b"tjgg\3\0\0\0", "came before GGUF"),
        (header(version=1), "version 1"),
        (header(version=3 << 24), "big-endian"),
        (header(tensors=2**60), "tensors, and the limit"),
        (header(keys=2**40), "metadata keys, and the limit"),
        (header(keys=1, rest=struct.pack("<Q", 2**63)), "bytes or more, and the limit"),
        (header(keys=1, rest=string(b"k") + struct.pack("<IIQ", 9, 8, 2**50)), "items in an array"),
        (header(keys=1, rest=string(b"k") + struct.pack("<I", 99)), "unknown type 99"),
        (header(keys=1, rest=string(b"general.alignment") + struct.pack("<II", 4, 0)), "no power of two"),
        (header(tensors=1, rest=string(b"t") + struct.pack("<I", 2**31)), "axes"),
        (header(tensors=1, rest=string(b"t") + struct.pack("<IQIQ", 1, 2**62, 0, 0)), "has the shape"),
        (header(tensors=1, rest=string(b"t") + struct.pack("<IQIQ", 1, 32, 12, 0)), "Q4_K tensor 't' has the shape"),
        (header(tensors=1, rest=string(b"t") + struct.pack("<IQIQ", 1, 32, 77, 0)), "as type 77"),
        (header(2, 0, b"".join(string(n) + struct.pack("<IQIQ", 1, 8, 0, 0) for n in (b"a", b"b"))), "overlaps"),
    ],
)
def test_a_foreign_or_absurd_header_is_refused(file, data, message):
    file.write_bytes(data)
    with pytest.raises(InputError, match=message):
        tensors_of(file)


def test_a_tag_chooses_one_model_of_a_folder(tmp_path):
    for stem in ("m-Q4_K_M", "m-UD-Q4_K_M", "m-UD-Q4_K_XL", "m.Q6_K", "m-Q6_K_L", "m-BF16", "m-f16", "mmproj-Q8_0"):
        write_file(tmp_path / f"{stem}.gguf", METADATA, TENSORS)
    chosen = {"q4_k_m": "m-Q4_K_M", "UD-Q4_K_M": "m-UD-Q4_K_M", "Q4_K_XL": "m-UD-Q4_K_XL", "Q6_K": "m.Q6_K"}
    for tag, stem in (chosen | {"F16": "m-f16", "m-BF16.gguf": "m-BF16"}).items():
        assert tensors_of(f"{tmp_path}:{tag}")["one"].path.stem == stem
    with pytest.raises(InputError, match="no GGUF file for 'Q8_0': choose one of BF16, Q4_K_M, Q6_K_L"):
        tensors_of(f"{tmp_path}:Q8_0")
    with pytest.raises(InputError, match="several GGUF models"):
        tensors_of(tmp_path)
    (tmp_path / "model.safetensors").touch()
    assert ModelFiles.open(str(tmp_path)).gguf is None
    with pytest.raises(InputError, match="there is no file"):
        ModelFiles.open(str(tmp_path / "absent.gguf"))


@pytest.mark.parametrize("name", ["m-Q4_K_M.gguf", "UD-Q4_K_XL/m-UD-Q4_K_XL.gguf", "m.imatrix.Q4_K_M.gguf"])
def test_a_folders_one_model_is_found_among_its_companions(tmp_path, name):
    (tmp_path / name).parent.mkdir(exist_ok=True)
    for each in (name, "m-imatrix.gguf", "imatrix_unsloth.gguf", "mmproj-F16.gguf", "eagle3-m-Q8_0.gguf"):
        write_file(tmp_path / each, METADATA, TENSORS)
    assert tensors_of(tmp_path)["one"].path == tmp_path / name


@pytest.mark.parametrize("link", ["blob/main/Q8_0/m.gguf", "resolve/main/Q8_0/m.gguf?download=true"])
def test_a_link_to_a_file_on_the_hub_names_that_file(link):
    assert _repo_and_tag(f"https://huggingface.co/org/name/{link}") == ("org/name", "Q8_0/m.gguf")


@pytest.mark.slow
def test_a_plan_reads_only_the_header_and_a_start_downloads_only_that_file(hub, tmp_path, monkeypatch):
    model = build_for_gguf("llama", tmp_path)
    data = write_model(model, tmp_path / "model.gguf", lambda name: "Q8_0").read_bytes()
    unreadable = write_file(tmp_path / "other.gguf", METADATA, {"t": (np.ones((1, 66), np.uint8), "IQ2_XXS")})
    hub.push({"Q8_0/m-Q8_0.gguf": data, "m-IQ2_XXS.gguf": unreadable.read_bytes(), "tokenizer.json": b"{}"})

    def downloaded():
        return [path.name for path in (tmp_path / "cache").glob("hub/*/snapshots/**/*.*")]

    with pytest.raises(InputError, match="as IQ2_XXS"):
        prepare(f"{REPO}:IQ2_XXS")
    files, spec, _, _ = prepare(f"{REPO}:q8_0")
    assert load_text(files)[0].token_name(0) == "<s>" and spec.head.quantized and downloaded() == []
    files.gguf.downloaded()
    assert downloaded() == ["m-Q8_0.gguf"]
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    run = generate(f"hf.co/{REPO}:Q8_0", (9,), dtype="fp32", backend="reference")
    assert largest_error(model, run.sequences) < TOLERANCE
