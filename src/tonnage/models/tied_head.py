"""Finds a stored `lm_head` despite tied embeddings. As in transformers and vLLM, one that differs is used."""

import functools
from dataclasses import replace

from tonnage.core.errors import InputError
from tonnage.core.files.file_versions import FileVersion
from tonnage.core.files.hub import Span
from tonnage.core.files.model_files import ModelFiles
from tonnage.core.files.safetensors_header import StoredTensor, stored_tensors
from tonnage.core.sizes import KIB
from tonnage.models.common.builder import linear
from tonnage.spec.model import ModelSpec

_PIECE_BYTES = 64 * KIB


def with_stored_head(spec: ModelSpec, files: ModelFiles) -> ModelSpec:
    """`spec` is tied. It is untied if the checkpoint holds a head that is no copy of the embedding."""
    try:
        stored = stored_tensors(files, [spec.weight_stem])
    except InputError:  # a plan needs no weights, and loading says what is wrong with them
        return spec
    tensors = {spec.tensor_name(name): tensor for name, tensor in stored.items()}
    head = tensors.get(f"{spec.head_module}.weight")
    embedding = tensors.get(f"{spec.embedding.parts[0].module}.weight")
    if head is None:
        differs = any(f"{spec.head_module}.{codes}" in tensors for codes in ("qweight", "weight_packed"))
    elif embedding is None:
        differs = False
    elif all(map(files.local_path, files.weight_filenames(spec.weight_stem))):
        differs = not are_equal(head, embedding)
    else:
        differs = _ends_differ(files, head, embedding)
    return replace(spec, head=linear(spec.head_module, spec.vocab_size, spec.hidden_size)) if differs else spec


def are_equal(one: StoredTensor, other: StoredTensor) -> bool:
    """Byte for byte. The plan and the loader both ask, and the files are read once."""
    return one == other or _are_equal(one, other, FileVersion.now(one.path, other.path))


@functools.lru_cache(1)
def _are_equal(one: StoredTensor, other: StoredTensor, _: FileVersion) -> bool:
    if (one.dtype, one.shape) != (other.dtype, other.shape):
        return False
    with one.path.open("rb") as first, other.path.open("rb") as second:
        first.seek(one.offset)
        second.seek(other.offset)
        counts = (min(_PIECE_BYTES, one.size_bytes - start) for start in range(0, one.size_bytes, _PIECE_BYTES))
        return all(first.read(count) == second.read(count) for count in counts)


def _ends_differ(files: ModelFiles, one: StoredTensor, other: StoredTensor) -> bool:
    """Before the download, the first and last rows stand for the rest. Added tokens are among the last."""
    if (one.dtype, one.shape) != (other.dtype, other.shape):
        return True
    count = min(_PIECE_BYTES, one.size_bytes)
    starts = (0, one.size_bytes - count)
    pieces = files.read_remote([Span(t.path.name, t.offset + start, count) for t in (one, other) for start in starts])
    return all(pieces) and pieces[:2] != pieces[2:]
