"""Counts the instructions in our kernels' hot loops, from their machine code, for a GPU that need not be there.

python -m tests.support.machine_code [--fallback] ARCHITECTURE:CASE[:ROWS] ...

It prints a line of JSON for each. A GEMM takes 8, 16 (the default) or 64 rows.
A count can reject a kernel, but says nothing of its speed.
"""

import json
import os
import re
import subprocess
import sys
import tempfile

os.environ["TRITON_INTERPRET"] = "0"

import torch
import triton

from tests.support.compile_kernels import CHIPS, AbsentDriver, Collector
from tonnage.kernels.cuda.backend import CudaBackend
from tonnage.kernels.cuda.choice import KernelChoice
from tonnage.kernels.cuda.device import compile_within
from tonnage.kernels.interface import PackedMatrix, PagedCache
from tonnage.spec.kv_layout import layer_page_bytes
from tonnage.spec.sublayers.caches import HeadShape
from tonnage.spec.weights.formats import GGML_BLOCKS, Affine, Ggml, Mxfp4, Nvfp4
from tonnage.spec.weights.layout import packed_bytes
from tonnage.spec.weights.tensors import Matrix, ModuleSlice

WIDTH = 4096  # the shapes are Llama 3 8B's
FORMATS = {
    "int4": Affine("int4", 128, None),
    "int4_zeros": Affine("int4", 128, None, zero_points=True),
    "int4_groups_of_32": Affine("int4", 32, None, zero_points=True),
    "int8": Affine("int8", 128, None),
    "int8_by_row": Affine("int8", None, None),
    "fp8": Affine("fp8", 128, None),
    "mxfp4": Mxfp4("fp4_packed"),
    "nvfp4": Nvfp4("fp4_packed"),
    **{number: Ggml(number) for number in GGML_BLOCKS},
}


def kernel_of(chip, fallback, case, rows=16):
    """The kernel with the case's loop, and the weights or the scores that it takes in a turn of it."""
    collector, x = Collector(chip), torch.empty(rows, WIDTH)
    calls = CudaBackend(collector, {"operand": 1 << 24, "sums": 1 << 24}, choice=fallback and KernelChoice()).record()
    count, table = torch.zeros(1, dtype=torch.int32), torch.zeros(64, 3, dtype=torch.int32)
    if case in FORMATS:
        spec = Matrix((ModuleSlice("m", WIDTH, quantized=FORMATS[case]),), WIDTH)
        data = torch.empty(1, packed_bytes(spec, "bf16"), dtype=torch.uint8)
        calls.linear(count, torch.empty_like(x), x, PackedMatrix(spec, "bf16", data, None, None))
    else:
        pages = torch.empty(2, layer_page_bytes(HeadShape(8, 128), "bf16"), dtype=torch.uint8)
        cache = PagedCache(pages, "bf16", HeadShape(8, 128), count, table, table, table.flatten())
        calls.attend(x, x[:, :32], x, cache, scale=0.1, window=None)
    calls.prepare([])
    for kernel in collector.kernels:
        named = dict(zip(kernel[0].arg_names, kernel[1], strict=True))
        if "OUTPUTS" in named and named["VECTORS"] == rows:
            return kernel, named["OUTPUTS"] * named["DEPTH"]
        if "queries" in named and named["DECODES"] == (case == "decode"):
            return kernel, named["QUERIES"] * named["KEYS"]
    raise ValueError(f"no kernel for {case}")


def dump(compiled, option):
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(compiled.kernel)
        file.flush()
        tools = os.path.dirname(triton.knobs.nvidia.cuobjdump.path)  # it looks for nvdisasm on the path
        command = [f"{tools}/cuobjdump", option, file.name]
        return subprocess.run(command, env={"PATH": tools}, capture_output=True, text=True, check=True).stdout


def hot_loop(sass):
    """The shortest of the loops that multiply."""
    lines = [(int(at, 16), text) for at, text in re.findall(r"/\*([0-9a-f]{4,})\*/\s+(.*?);", sass)]
    jumps = [(int(to[1], 16), at) for at, text in lines if (to := re.search(r"\bBRA\b.*0x([0-9a-f]+)", text))]
    loops = [[text for at, text in lines if first <= at <= last] for first, last in jumps]
    return min((loop for loop in loops if any("MMA" in text for text in loop)), key=len)


def main(words):
    for word in (word for word in words if word != "--fallback"):
        architecture, case, *rows = word.split(":")
        chip = CHIPS[int(architecture)]
        triton.runtime.driver.set_active(AbsentDriver(chip.architecture))
        kernel, taken = kernel_of(chip, "--fallback" in words, case, *map(int, rows))
        compiled = compile_within(chip, *kernel)
        usage = dict(re.findall(r"(REG|STACK):(\d+)", dump(compiled, "-res-usage")))
        instructions = len(hot_loop(dump(compiled, "-sass"))) * 32 * compiled.metadata.num_warps / taken
        facts = {"case": word, "instructions": round(instructions, 2)}
        facts |= {"registers": int(usage["REG"]), "stack_bytes": int(usage["STACK"])}
        print(json.dumps(facts | {"shared_bytes": compiled.metadata.shared}), flush=True)


if __name__ == "__main__":
    main(sys.argv[1:])
