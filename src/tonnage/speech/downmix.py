"""Mixes a recording's channels to one, so that no channel's sound is lost."""

import numpy as np
from numpy.typing import NDArray

_OPPOSED = -0.5  # the correlation below which a channel is taken to be wired the wrong way round


class Downmix:
    """The mean of the channels, a block at a time. One that would cancel the loudest is inverted."""

    def __init__(self, most_samples: int) -> None:
        self._mean = np.empty(most_samples, np.float32)
        self._length = 0
        self._wanted_peak = 0.0

    def add(self, block: NDArray[np.int16]) -> None:
        """`block` is [sample, channel]."""
        values, channels = block.astype(np.float32), block.shape[1]
        centred = values - values.mean(axis=0)
        norms = np.sqrt(np.square(centred).sum(axis=0))
        loudest = norms.argmax()
        is_opposed = (centred * centred[:, loudest, None]).sum(axis=0) < _OPPOSED * norms * norms[loudest]
        values[:, is_opposed] *= -1
        self._mean[self._length : self._length + len(block)] = values.mean(axis=1)
        self._length += len(block)
        if channels > 2:  # one voice among many silent channels would come out faint
            self._wanted_peak = max(self._wanted_peak, float(np.abs(values).max()))

    def samples(self) -> NDArray[np.int16]:
        mean = self._mean[: self._length]
        gain = max(1.0, self._wanted_peak / max(1e-3, float(np.abs(mean).max(initial=0))))
        samples: NDArray[np.int16] = (mean * gain).round().clip(-(2**15), 2**15 - 1).astype(np.int16)
        return samples
