"""How near to fp32 a result must be.

A right 16-bit kernel is off by about 0.003 of a row's RMS, and by 0.01 in a recurrence. One that drops 32 of 14,336
inputs is off by 0.05, and a misplaced value by more than 1. The limits lie between.
"""

import torch

from tonnage.selftest.watch import WrongResultError

SIXTEEN_BITS = 0.03
FP32 = 0.002  # sums in another order, and approximate exponentials
FP8_ACTIVATIONS = 0.15  # rounding to three bits costs 0.03 in one product, and 0.05 in a gated one
_ELEMENT = 8  # one value may be off by this many times the limit of its row
_MIN_WIDTH = 32  # the RMS of fewer values may be near zero by chance


def require_close(
    actual: torch.Tensor,
    expected: torch.Tensor,
    limit: float,
    *,
    before: torch.Tensor | None = None,
    unit: float | None = None,
) -> None:
    """`actual` has the rows of `expected` one or more times over.

    Errors count against each row's RMS; against that of its change, where it was added to `before`; or against `unit`.
    """
    wanted = expected.flatten(1)
    size = _rms(wanted if before is None else wanted - before.flatten(1))
    size = size.clamp(min=float(_rms(size.T)) / 2).maximum(_rms(wanted) / 100).clamp(min=1e-30)
    if unit or wanted.shape[1] < _MIN_WIDTH:
        size = torch.full_like(size, unit) if unit else size.clamp(min=1)
    wanted, size, worst = wanted.to(actual.device), size.to(actual.device), []
    for copy in torch.split(actual, len(wanted)):
        error = (copy.flatten(1) - wanted).abs()
        worst += [(_rms(error) / size).max(), (error / (size + wanted.abs())).max() / _ELEMENT]
    error = torch.stack(worst).max()
    if not error.isfinite():
        raise WrongResultError("left part of its output unwritten, or gave NaN")
    if error > limit:
        raise WrongResultError(f"was wrong by {float(error):.2g} of its output's size, where rounding allows {limit:g}")


def _rms(rows: torch.Tensor) -> torch.Tensor:
    return rows.square().mean(1, keepdim=True).sqrt()
