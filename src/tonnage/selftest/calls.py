"""Recorded calls of the kernel interface, kept so that each can be run alone and its tensors found."""

import inspect
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any

import torch

from tonnage.kernels.interface import Backend, PackedMatrix, Program, Routes, Tensor
from tonnage.selftest.watch import Watch

# These write all of `out` and `lse` and read neither, unless they are told to update or to merge.
_OVERWRITING = {"embed", "linear", "moe_combine", "rope_cos_sin", "attend"}
_OVERWRITING |= {"linear_attention", "gated_delta_rule", "selective_scan"}


@dataclass(eq=False)
class Call:
    """One call in a program."""

    name: str
    arguments: dict[str, Any]
    program: Program
    first: int
    last: int = 0

    def __str__(self) -> str:
        weight = next((each for each in self.arguments.values() if isinstance(each, PackedMatrix)), None)
        if weight is None:
            return self.name
        spec, experts = weight.spec, f"{weight.spec.count} x " if weight.spec.count > 1 else ""
        number = spec.quantized.number if spec.quantized else weight.dtype
        return f"{self.name} ({number}, {experts}{spec.outputs} x {spec.inputs})"

    def run(self) -> None:
        self.program.run(self.first, self.last)

    def overwrites(self, argument: str) -> bool:
        routes = self.arguments.get("routes")
        lists_some = routes is not None and routes.weights is None  # as adapters do
        updates = self.arguments.get("update", "set") != "set" or self.arguments.get("merge")
        return argument in ("out", "lse") and self.name in _OVERWRITING and not (updates or lists_some)


class Recorder:
    """Stands in for a back end while a forward pass is recorded, and notes its calls and its activation arenas."""

    def __init__(self, backend: Backend, watch: Watch | None = None) -> None:
        self.calls: list[Call] = []
        self.arenas: list[torch.Tensor] = []
        self._backend, self._watch = backend, watch

    def __getattr__(self, name: str) -> Any:
        return getattr(self._backend, name)

    def allocate(self, size_bytes: int) -> Tensor:
        self.arenas.append(self._backend.allocate(size_bytes))
        return self.arenas[-1]

    def record(self) -> Any:
        return _RecordedProgram(self._backend.record(), self._note)

    def activations(self, call: Call) -> list[tuple[str, torch.Tensor]]:
        """The call's fp32 tensors that lie in an arena, each with its argument's name."""
        arenas = {arena.untyped_storage().data_ptr() for arena in self.arenas}
        return [
            (name, tensor)
            for name, value in call.arguments.items()
            for tensor in _tensors_in(value)
            if tensor.dtype == torch.float32 and tensor.untyped_storage().data_ptr() in arenas
        ]

    def float_arenas(self) -> list[torch.Tensor]:
        """Those that hold activations. The rest hold the routes' indices."""
        used = {tensor.untyped_storage().data_ptr() for call in self.calls for _, tensor in self.activations(call)}
        return [arena.view(torch.float32) for arena in self.arenas if arena.untyped_storage().data_ptr() in used]

    def _note(self, call: Call) -> AbstractContextManager[None]:
        self.calls.append(call)
        return self._watch.testing(f"{call}, as it was set up", call) if self._watch else nullcontext()


class _RecordedProgram:
    def __init__(self, program: Program, note: Callable[[Call], AbstractContextManager[None]]) -> None:
        self.program, self._note = program, note
        self.run, self.prepare = program.run, program.prepare

    def __len__(self) -> int:
        return len(self.program)

    def __getattr__(self, name: str) -> Callable[..., None]:
        def record(*arguments: Any, **options: Any) -> None:
            named = inspect.signature(getattr(Program, name)).bind(None, *arguments, **options).arguments
            call = Call(name, dict(named), self.program, len(self.program))
            with self._note(call):
                getattr(self.program, name)(*arguments, **options)
            call.last = len(self.program)

        return record


def routed_by(call: Call) -> Routes | None:
    """The routes that the call chooses, if it is a router."""
    return call.arguments["routes"] if call.name == "moe_route" else None


def _tensors_in(value: object) -> Iterator[torch.Tensor]:
    if isinstance(value, torch.Tensor):
        yield value
    elif isinstance(value, tuple):
        for item in value:
            yield from _tensors_in(item)
