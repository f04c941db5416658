"""The class that reads each packing."""

from tonnage.runner.loader.packings.fp4 import Fp4ModelOpt, Fp4Packed
from tonnage.runner.loader.packings.gptq import Awq, Gptq
from tonnage.runner.loader.packings.row_major import Mxfp8, PackQuantized, Unpacked
from tonnage.runner.loader.packings.stored import StoredModule
from tonnage.spec.weights.formats import Packing

PACKINGS: dict[Packing, type[StoredModule]] = {
    "gptq": Gptq,
    "gptq_v2": Gptq,
    "awq": Awq,
    "pack_quantized": PackQuantized,
    "unpacked": Unpacked,
    "mxfp8": Mxfp8,
    "fp4_packed": Fp4Packed,
    "fp4_modelopt": Fp4ModelOpt,
}
