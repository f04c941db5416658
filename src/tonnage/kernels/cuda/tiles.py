"""The tile sizes of the GEMM and attention kernels. They are reasoned from each chip's limits, not tuned.

Triton multiplies without tensor cores below sm_80, and in fp32. The operands then take four bytes a value in shared
memory, and each thread holds whole rows of them in registers, so those tiles are small.
"""

from typing import NamedTuple

from tonnage.kernels.cuda.device import Chip
from tonnage.kernels.cuda.gemm.group_sums import WARPS
from tonnage.kernels.cuda.launch import power_of_two
from tonnage.spec.weights.formats import GGML_BLOCKS

# Copies in flight on a processor must cover the memory's latency: about 20 KiB on an H100. Tiles that wait on memory
# have 8 to 30 KiB in flight each, and this many on a processor also even out the last wave.
PROGRAMS_PER_PROCESSOR = 4
_SUMS = 128 * 128  # fp32 sums in a program: 64 registers for each thread of eight warps


class Tile(NamedTuple):
    """A kernel's block sizes, with its warps and pipeline stages."""

    vectors: int  # rows of a GEMM, or queries
    outputs: int  # or keys
    depth: int  # inputs at a time, or the values of a head
    warps: int
    stages: int
    programs: int = PROGRAMS_PER_PROCESSOR  # work is split until a processor has this many


def has_tensor_cores(chip: Chip, value_bytes: int) -> bool:
    return chip.architecture >= 80 and value_bytes == 2


def gemm_tiles(chip: Chip, value_bytes: int, *, quantized: bool) -> tuple[Tile, ...]:
    """From few vectors to many. The first waits on the weights, and reads 64 to 128 bytes of each row at a time."""
    if not has_tensor_cores(chip, value_bytes):
        return (Tile(16, 64, 32, 4, 2),)
    stages = 4 if chip.shared_bytes >= 128 * 1024 else 3  # a stage of the last tile takes 32 KiB
    return Tile(16, 64, 128 if quantized else 64, 4, 4), Tile(64, 64, 64, 4, stages), Tile(128, 128, 64, 8, stages)


def lane_tiles(chip: Chip, tile: Tile, value_bytes: int, number: str) -> tuple[Tile, ...]:
    """The two tiles that take this one's place where each thread loads its own codes, or none if it cannot.

    With more vectors, x and the sums outgrow the registers. NVFP4's groups of 16 columns are too short to scale sums.
    """
    lane_columns = 32 if number in ("int4", "mxfp4", *GGML_BLOCKS) else {"int8": 16, "fp8": 16}.get(number)
    if not lane_columns or tile.vectors > 16 or not has_tensor_cores(chip, value_bytes):
        return ()
    return tuple(Tile(vectors, tile.outputs, WARPS * 4 * lane_columns, WARPS, 1) for vectors in (8, 16))


def attention_tile(chip: Chip, value_bytes: int, values: int, rest: int, queries: int | None, *, by_page: bool) -> Tile:
    """`queries` share each key while decoding; None is prefill. A latent key has a `rest` after its `values`."""
    depth, programs = max(16, power_of_two(values)), 6 if queries else 2
    if not has_tensor_cores(chip, value_bytes):
        vectors = max(4, min(16, 2048 // depth, power_of_two(queries or 16)))
        return Tile(vectors, 32 if depth <= 128 else 16, depth, 4 if depth <= 128 else 8, 1, programs)
    vectors = max(16, min(128, _SUMS // depth, power_of_two(queries or 128)))
    warps = 8 if vectors * depth >= _SUMS // 2 else 4
    # Shared memory holds the queries, and blocks of keys and values: one in use, and the others on their way. Decoding
    # leaves half of it to other programs, which run while this one waits.
    room = chip.shared_bytes // (2 if queries else 1) - vectors * (depth + rest) * value_bytes
    key_bytes = (depth + (rest or depth)) * value_bytes
    if not by_page:  # one of three stages reads the slots
        keys = next(keys for keys in (64, 32, 16) if 2 * keys * key_bytes <= room or keys == 16)
        return Tile(vectors, keys, depth, warps, 3, programs)
    keys = next(keys for keys in (32 if queries else 64, 32, 16) if 3 * keys * key_bytes <= room or keys == 16)
    stages = 4 if queries and 3 * keys * key_bytes <= room else 3
    return Tile(vectors, keys, depth, warps, stages, 4 if queries else 1)
