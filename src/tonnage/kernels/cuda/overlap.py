"""From sm_90 on, a kernel may start while the one before it still runs. That hides the gaps between small ones.

Until it has called `await_earlier`, a kernel reads only what the host sent (a step's counts and tables), writes
nothing, and does not return: the next kernel counts on all earlier ones having ended when this one has.
"""

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from tonnage.kernels.cuda.numbers import compiles_for

OVERLAP_ARCHITECTURE = 90
_ARCHITECTURE = tl.constexpr(OVERLAP_ARCHITECTURE)


@triton.jit
def await_earlier():
    if compiles_for(_ARCHITECTURE):
        gdc_wait()


@triton.jit
def admit_next():
    """The next kernel starts once every program has called this, or ended.

    Programs that wait take room, so a kernel with a long loop calls this after it.
    """
    if compiles_for(_ARCHITECTURE):
        gdc_launch_dependents()


@triton.jit
def take_turn():
    """For a short kernel."""
    admit_next()
    await_earlier()
