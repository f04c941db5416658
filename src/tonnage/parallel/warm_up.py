"""Runs every collective that a step can, before the plan is allocated.

NCCL connects two ranks, and allocates their buffers, when they first exchange something. It does so again for each
algorithm, which it chooses by the size of the message.
"""

from tonnage.kernels.interface import Tensor
from tonnage.layers.peers import Peers
from tonnage.planner.plan import Parallel, Plan
from tonnage.spec.model import ModelSpec
from tonnage.spec.sharding import shard
from tonnage.spec.sublayers.mixers import Attention


def largest_exchange_bytes(spec: ModelSpec, plan: Plan) -> int:
    """A step's hidden states, the queries and keys that it gathers, or a rank's share of the logits."""
    bodies = shard(spec, 0, plan.parallel.tensor).bodies
    widths = [spec.hidden_size, *(body.gathered_width for body in bodies if isinstance(body, Attention))]
    return max(4 * plan.step.rows * max(widths), plan.stages[-1].buffers.get("logit_share", 0))


def run_every_exchange(peers: Peers, parallel: Parallel, buffer: Tensor) -> None:
    """Every rank calls this, with a flat buffer of the largest size. Each size is half of the one before."""
    communicator, rank, tensor = peers.communicator, peers.rank, parallel.tensor
    is_last_stage = rank + tensor >= parallel.ranks
    for shift in range(len(buffer).bit_length()):
        x = buffer[: len(buffer) >> shift]
        if rank >= tensor:
            communicator.receive(x, rank - tensor)
        if tensor > 1:
            communicator.broadcast(x)
            communicator.all_reduce(x)
        if not is_last_stage:
            communicator.send(x, rank + tensor)
        elif peers.tp_rank:  # the logits are gathered on the stage's first rank
            communicator.send(x, rank - peers.tp_rank)
        else:
            for other in range(rank + 1, rank + tensor):
                communicator.receive(x, other)
