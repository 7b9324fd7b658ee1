"""What a node settles for itself: its address, its copy of the model, its threads and memory."""

import asyncio

import msgspec
import ray

from ekiden.cluster.child import Child
from ekiden.cluster.ray.messages import Assignment
from ekiden.cluster.resources import resolve
from ekiden.engine.launch import Launch
from ekiden.kv_transfer import registry
from ekiden.models.loader.hub import fetch


async def prepare(encoded: bytes) -> Child:
    assignment = msgspec.json.decode(encoded, type=Assignment)
    return Child(await asyncio.to_thread(_settle, assignment))


def _settle(assignment: Assignment) -> Launch:
    here = ray.get_runtime_context().get_node_id()
    node = next(node for node in ray.nodes() if node["NodeID"] == here)
    registry.check(assignment.options.transfer.connector, assignment.options.transfer.kv_store)
    folder = fetch(assignment.model)
    # Share the node with as many engines as Ray could put here, so that a late one has room too.
    options = resolve(assignment.options, folder, max(assignment.needs.fit(node["Resources"]), 1))
    threads = min(options.model.threads or 1, assignment.needs.cpus)
    options = options.updated(host=node["NodeManagerAddress"], threads=threads)
    return Launch(assignment.name, str(folder), options, assignment.cluster_key)
