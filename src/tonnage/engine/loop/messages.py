"""The messages between the front end and the engine loop.

They are plain data that can be pickled, and the sender never changes one that it has sent. Two things in a
SequenceInput are live objects, which the front end hands over: a grammar's Constraint, which goes on leasing from the
front end's reserve, and the memory map that holds an uploaded audio file.

Every sequence that is added ends with an output that has a finish reason or an error, unless the loop stops. An abort
is always answered with such an output, so a sequence that had just finished has a second one.
"""

from typing import NamedTuple

from tonnage.core.sequences import EngineStats, SequenceInput, SequenceOutput


class Add(NamedTuple):
    """A command to start a sequence."""

    seq_input: SequenceInput


class Abort(NamedTuple):
    """A command to end a sequence."""

    seq_id: int


Command = Add | Abort


class LoopOutputs(NamedTuple):
    """The loop's report of one step, or its answer to some commands (vLLM's `EngineCoreOutputs`)."""

    outputs: list[SequenceOutput]
    stats: EngineStats
    num_added: int  # sequences since the start; `stats` leaves out those that are still on their way
    step_times: tuple[float, float] | None = None  # a step's start and end, by `time.time()`


class LoopStopped(NamedTuple):
    """The loop's last message."""

    reason: str
