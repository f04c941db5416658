"""The messages between the front end and the engine loop.

They are plain data that can be pickled, and the sender never changes one that it has sent.

Every sequence that is added ends with an output that has a finish reason or an error, unless the loop stops. An abort
is always answered with such an output, so a sequence that had just finished has a second one.
"""

import dataclasses
import operator
from typing import Any, NamedTuple

from tonnage.core.sequences import EngineStats, SequenceInput, SequenceOutput
from tonnage.engine.loop.grammars import Grammar

_output_fields = operator.attrgetter(*(field.name for field in dataclasses.fields(SequenceOutput)))


class Add(NamedTuple):
    """A command to start a sequence."""

    seq_input: SequenceInput


class AddWithGrammar(NamedTuple):
    """A command to compile a request's grammar, and then start its sequences."""

    seq_inputs: list[SequenceInput]
    grammar: Grammar


class Abort(NamedTuple):
    """A command to end a sequence."""

    seq_id: int


Command = Add | AddWithGrammar | Abort


class LoopOutputs(NamedTuple):
    """The loop's report of one step, or its answer to some commands (vLLM's `EngineCoreOutputs`)."""

    outputs: list[SequenceOutput]
    stats: EngineStats
    num_added: int  # sequences since the start; `stats` leaves out those that are still on their way
    step_times: tuple[float, float] | None = None  # a step's start and end, by `time.time()`

    def __reduce__(self) -> tuple[Any, ...]:
        """The outputs travel as tuples, which take the loop a fraction of the time to pickle."""
        return _unpickle_outputs, (list(map(_output_fields, self.outputs)), *self[1:])


def _unpickle_outputs(rows: list[tuple[Any, ...]], *others: Any) -> LoopOutputs:
    return LoopOutputs([SequenceOutput(*row) for row in rows], *others)


class GrowLease(NamedTuple):
    """The loop's request for more of the reserve, for a sequence's grammar. It waits for a yes or a no."""

    seq_id: int
    size_bytes: int


class LoopStopped(NamedTuple):
    """The loop's last message."""

    reason: str


LoopMessage = LoopOutputs | GrowLease | LoopStopped
