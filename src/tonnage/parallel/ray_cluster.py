"""A Ray cluster, as hardware to plan for. Its nodes are taken in a fixed order, this machine first."""

import concurrent.futures
import logging
import os
import socket
import threading
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from tonnage.core.errors import TonnageError
from tonnage.core.options import DeviceKind, Options
from tonnage.core.process import resident_bytes
from tonnage.core.sizes import ceil_div
from tonnage.core.version import VERSION
from tonnage.planner.hardware.detect import Hardware, detect_hardware

_CONNECT_SECONDS = 30  # Ray itself would go on trying for many minutes
_ANSWER_SECONDS = 120


class Node(NamedTuple):
    """A machine of the Ray cluster."""

    id: str
    address: str
    gpus: int

    def place(self, target: Any, gpus: int, **settings: Any) -> Any:
        """A function or a class, ready to run here with that many of the GPUs."""
        settings["scheduling_strategy"] = NodeAffinitySchedulingStrategy(self.id, soft=False)
        return ray.remote(num_cpus=0, num_gpus=gpus, **settings)(target)

    def wait_for(self, reference: Any) -> Any:
        try:
            return ray.get(reference, timeout=_ANSWER_SECONDS)
        except ray.exceptions.GetTimeoutError:
            problem = f"has not answered in {_ANSWER_SECONDS} s; see with `ray status` whether its GPUs are taken"
        except ray.exceptions.RayError as error:
            if isinstance(cause := getattr(error, "cause", None), TonnageError):
                raise type(cause)(f"on the Ray node at {self.address}: {cause}") from None
            reason = str(cause or error).strip().splitlines()[-1]
            problem = f"cannot run Tonnage ({reason}); install tonnage {VERSION} in the Python that started it"
        raise TonnageError(f"the Ray node at {self.address} {problem}")


def cluster_hardware(options: Options) -> Hardware:
    nodes = _nodes()
    with_gpus = [node for node in nodes if node.gpus]
    found = _survey(with_gpus or nodes, options)
    # Ray chooses which of a node's GPUs a rank gets, so each counts as the smallest.
    gpus = [min(each.gpus, key=lambda gpu: gpu.free_bytes) for each in found for _ in each.gpus]
    gpu_warning = None if gpus else next((each.gpu_warning for each in found if each.gpu_warning), None)
    if with_gpus and not gpus:
        found = _survey(nodes, options)
    ranks = (options.tensor_parallel_size or 1) * (options.pipeline_parallel_size or 1)
    found = found if gpus else found[:ranks]
    return replace(
        min(found, key=lambda each: each.available_bytes),
        threads=min(each.threads for each in found),
        process_bytes=resident_bytes().now,
        disk=min((each.disk for each in found), key=lambda disk: disk.free_bytes),
        gpus=tuple(gpus),
        gpu_warning=gpu_warning,
        nodes=len(found),
        cpu_only_torch=all(each.cpu_only_torch for each in found),
        has_cpu_kernels=all(each.has_cpu_kernels for each in found),
        max_ranks_per_node=max(len(each.gpus) for each in found) or ceil_div(ranks, len(found)),
    )


def nodes_of_ranks(ranks: int, device: DeviceKind) -> list[Node]:
    """GPUs fill one node after another. CPU ranks are spread evenly."""
    nodes = _nodes()
    if device == "cpu":
        return [nodes[rank * min(len(nodes), ranks) // ranks] for rank in range(ranks)]
    gpu_nodes = [node for node in nodes for _ in range(node.gpus)]
    if len(gpu_nodes) < ranks:
        raise TonnageError(
            f"the plan takes {ranks} GPUs, and the Ray cluster now has {len(gpu_nodes)}: see `ray status`"
        )
    return gpu_nodes[:ranks]


def _survey(nodes: Sequence[Node], options: Options) -> list[Hardware]:
    asked = [node.place(_detect_on_node, node.gpus, max_calls=1).remote(options, VERSION) for node in nodes]
    return [node.wait_for(reference) for node, reference in zip(nodes, asked, strict=True)]


def _detect_on_node(options: Options, version: str) -> Hardware:
    if version != VERSION:
        raise TonnageError(f"Tonnage is at version {VERSION}, and here at {version}: install the same on both")
    use_assigned_gpus()
    return detect_hardware(options)


def use_assigned_gpus() -> None:
    """Show CUDA only the GPUs that Ray gave this task or actor. Call it before CUDA starts.

    Ray does this itself, unless RAY_EXPERIMENTAL_NOSET_CUDA_VISIBLE_DEVICES is set, as clusters for vLLM often have it.
    """
    if assigned := ray.get_gpu_ids():
        os.environ["CUDA_VISIBLE_DEVICES"] = ",".join(map(str, assigned))


def _nodes() -> list[Node]:
    """Those that offer to work."""
    if not ray.is_initialized():
        _connect()
    nodes = [
        Node(node["NodeID"], node["NodeManagerAddress"], int(node["Resources"].get("GPU", 0)))
        for node in ray.nodes()  # type: ignore[no-untyped-call]
        if node["Alive"] and node["Resources"].keys() & {"CPU", "GPU"}
    ]
    if not nodes:
        raise TonnageError("no node of the Ray cluster has a CPU or a GPU: add one with `ray start --address`")
    here = ray.get_runtime_context().get_node_id()
    return sorted(nodes, key=lambda node: (node.id != here, node))


def _connect() -> None:
    """On a thread, so that it can be given up on, and so that Ray leaves the program's signal handlers alone."""
    address, done = os.environ.get("RAY_ADDRESS") or "auto", concurrent.futures.Future[object]()

    def connect() -> None:
        try:
            host, _, port = address.rpartition(":")
            if port.isdecimal() and "/" not in host:
                socket.create_connection((host.strip("[]"), int(port)), _CONNECT_SECONDS).close()
            done.set_result(ray.init(address, log_to_driver=False, logging_level=logging.ERROR))
        except Exception as error:
            done.set_exception(error)

    threading.Thread(target=connect, name="tonnage-ray", daemon=True).start()
    try:
        done.result(_CONNECT_SECONDS)
    except Exception as error:
        where, reason = "on this machine" if address == "auto" else f"at {address}", str(error).split(". ")[0]
        raise TonnageError(
            f"cannot join a Ray cluster {where} ({reason or 'it does not answer'}): start one with "
            "`ray start --head`, or set RAY_ADDRESS to the head of one that this machine has joined"
        ) from None
