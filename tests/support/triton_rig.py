"""The Triton back end for tests: on the GPU with TRITON_INTERPRET=0, and otherwise under a mended interpreter."""

import functools
import os
from types import SimpleNamespace

import numpy as np
import torch

from tonnage.kernels.interface import PagedCache, PagedState, StepSize

ON_GPU = os.environ.get("TRITON_INTERPRET") == "0"
_BUFFERS = {
    "operand": 8 << 20,
    "sums": 16 << 20,
    "unpacked": 1 << 17,  # several slabs for the widest matrices
    "draws": 1 << 13,
    "draw_results": 1 << 16,
    "logit_edits": 1 << 15,  # several batches of edits
}


@functools.cache
def triton_backend():
    from tonnage.kernels.cuda.backend import CudaBackend
    from tonnage.kernels.cuda.device import open_device

    mend_interpreter()
    return CudaBackend(open_device(), _BUFFERS)


class SizedCalls:
    """A program whose calls may differ in size. It reads from their tables what a runner would tell the back end."""

    def __init__(self, backend):
        self._backend, self._calls, self._sizes = backend, backend.record(), []

    def __len__(self):
        return len(self._calls)

    def __getattr__(self, name):
        def record(*arguments, **options):
            getattr(self._calls, name)(*arguments, **options)
            if tables := [each for each in arguments if isinstance(each, PagedCache | PagedState)]:
                rows = tables[0].spans[: int(tables[0].span_count), 1].tolist()
                self._sizes.append(StepSize(sum(rows), len(rows), max(rows)))
            else:
                self._sizes.append(StepSize(int(arguments[0])))

        return record

    def run(self, first, last):
        """Calls of one size run together, and so are fused."""
        for position in range(first + 1, last + 1):
            if position == last or self._sizes[position] != self._sizes[first]:
                self._backend.expect(self._sizes[first])
                self._calls.run(first, position)
                first = position


def _remembered(function, key):
    known = {}

    def remembering(*arguments):
        if (name := key(*arguments)) not in known:
            known[name] = function(*arguments)
        return known[name]

    return remembering


def _remember_fields(kind, key, own=None):
    """Objects with one key are built once, and then copied, but for the field that `own` names: the first argument."""
    build = kind.__init__

    def fields(*arguments):
        made = object.__new__(kind)
        build(made, *arguments)
        return vars(made)

    fields = _remembered(fields, key)
    kind.__init__ = lambda self, *arguments: vars(self).update(fields(*arguments), **{own: arguments[0]} if own else {})


@functools.cache
def mend_interpreter():
    """It computes with bf16 values as integers and truncates to them, and spends most of its time on itself."""
    if ON_GPU:
        return
    import triton.language as tl
    from triton.runtime import interpreter

    builder, handle = interpreter.interpreter_builder, interpreter.TensorHandle
    cast, dot, binary = builder.cast_impl, builder.create_dot, builder.binary_op

    def cast_impl(source, target):
        if (source.dtype.scalar, target.scalar) == (tl.float32, tl.bfloat16):
            return handle(torch.tensor(source.data).bfloat16().view(torch.uint16).numpy(), tl.bfloat16)
        if (source.dtype.scalar, target.scalar) == (tl.bfloat16, tl.float32):
            return handle((source.data.astype(np.uint32) << 16).view(np.float32), tl.float32)
        return cast(source, target)

    def binary_op(a, b, operation):
        if a.dtype.scalar.name != "bf16":
            return binary(a, b, operation)
        return cast_impl(binary(cast_impl(a, tl.float32), cast_impl(b, tl.float32), operation), tl.bfloat16)

    builder.cast_impl, builder.binary_op = cast_impl, binary_op
    builder.create_dot = lambda a, b, *rest: dot(cast_impl(a, tl.float32), cast_impl(b, tl.float32), *rest)
    object.__setattr__(builder.options, "sanitize_overflow", False)  # sums that nothing reads
    handle.__post_init__ = lambda _: None
    interpreter._get_np_dtype = _remembered(interpreter._get_np_dtype, lambda dtype: dtype.scalar.name)
    _remember_fields(tl.block_type, lambda element, shape: (element.name, *map(int, shape)))
    _remember_fields(tl.tensor, lambda _, dtype: dtype.name, own="handle")
    # The language is patched once, not again for each launch and each call of a device function.
    interpreter._patch_lang(SimpleNamespace(__globals__={"tl": tl, "core": tl.core}))
    interpreter._patch_lang = lambda _: interpreter._LangPatchScope()
    tl.tensor.__index__ = lambda self: int(self.handle.data.item())  # Triton 3.6 fails on NumPy 2.4
