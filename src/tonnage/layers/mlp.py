"""The gated MLP."""

from tonnage.kernels.interface import Tensor
from tonnage.layers.frame import Frame
from tonnage.models.spec import DenseMlp, Norm


def add_dense_mlp(frame: Frame, x: Tensor, norm: Norm, spec: DenseMlp) -> None:
    """x += down(activation(gate h) * up h), where h = norm(x)"""
    inner = frame.buffer("wide", spec.down.columns)
    frame.linear(inner, x, spec.gate_up, norm=norm, activation=spec.activation)
    frame.linear(x, inner, spec.down, accumulate=True)
