"""Starts the workers as Ray actors. Ray only places and starts them; steps go over a connection of our own."""

import contextlib
import functools
import hmac
import secrets
import socket
from typing import Any

import ray

from tonnage.core.errors import TonnageError
from tonnage.parallel.channel import listen_at
from tonnage.parallel.ray_cluster import Node, nodes_of_ranks, use_assigned_gpus
from tonnage.parallel.worker import Worker, WorkerSetup
from tonnage.parallel.worker_monitor import WorkerHandle

_GREETING_SECONDS = 10


class _Actor:
    def listen(self, host: str) -> int:
        self._listener = listen_at(host)
        return int(self._listener.getsockname()[1])

    def serve(self, setup: WorkerSetup, rank: int, secret: bytes) -> None:
        with self._listener as listener:
            host, connection = listener.getsockname()[0], accept_engine(listener, secret)
        use_assigned_gpus()
        Worker(_for_steps(connection), rank, host, None if setup.plan.on_cpu else 0).serve(setup)


def accept_engine(listener: socket.socket, secret: bytes) -> socket.socket:
    """The first connection that opens with the secret."""
    while True:
        connection, _ = listener.accept()
        connection.settimeout(_GREETING_SECONDS)
        with contextlib.suppress(OSError), connection.makefile("rb", buffering=0) as reader:
            if hmac.compare_digest(b"".join(reader.read(1) for _ in secret), secret):
                return connection
        connection.close()


def start_actors(setup: WorkerSetup) -> list[WorkerHandle]:
    device, secret = setup.plan.step.device, secrets.token_bytes(32)
    nodes = nodes_of_ranks(setup.plan.parallel.ranks, device)
    actors = [node.place(_Actor, int(device == "cuda")).remote() for node in nodes]
    ports = [actor.listen.remote(node.address) for node, actor in zip(nodes, actors, strict=True)]
    workers = []
    with contextlib.ExitStack() as undo:
        for actor in actors:
            undo.callback(_stop, actor)
        for rank, (node, actor, port) in enumerate(zip(nodes, actors, ports, strict=True)):
            connection = undo.enter_context(_call(node, node.wait_for(port), secret))
            actor.serve.remote(setup, rank, secret)
            workers.append(WorkerHandle(connection, node.id, f"on {node.address}", functools.partial(_stop, actor)))
        undo.pop_all()
    return workers


def _call(node: Node, port: int, secret: bytes) -> socket.socket:
    try:
        connection = socket.create_connection((node.address, port), _GREETING_SECONDS)
        connection.sendall(secret)
    except OSError as error:
        raise TonnageError(
            f"cannot reach port {port} of the Ray node at {node.address} ({error}): let the nodes reach all of each "
            "other's ports"
        ) from None
    return _for_steps(connection)


def _for_steps(connection: socket.socket) -> socket.socket:
    """A step may take any time, and its small messages must not wait for more to join them."""
    connection.settimeout(None)
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return connection


def _stop(actor: Any) -> str:
    if ray.is_initialized():  # at exit it may have gone first, and taken its actors along
        with contextlib.suppress(ray.exceptions.RayError, ValueError):
            ray.kill(actor)
    return "has died; Ray's logs on that node say why"
