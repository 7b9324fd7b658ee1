"""Lines of JSON between the front end and the placer. Pipes keep the key out of process lists."""

from msgspec import Struct

from ekiden.cluster.ray.resources import WorkerResources
from ekiden.config.options import Options


class Plan(Struct, frozen=True):
    """The first line to the placer."""

    address: str
    model: str  # a hub id, or a folder that each node has
    workers: dict[str, Options]
    cluster_key: bytes


class Start(Struct, frozen=True):
    """Each later line: start this worker's engine, in place of any that it has."""

    name: str


class Connected(Struct, frozen=True, tag=True):
    needs: WorkerResources


class Listening(Struct, frozen=True, tag=True):
    name: str
    address: str


class Ended(Struct, frozen=True, tag=True):
    name: str
    how: str


class Refused(Struct, frozen=True, tag=True):
    """The other answer to a `Start`. With no name, it is the placer's last line."""

    name: str | None
    error: str


Report = Connected | Listening | Ended | Refused


class Assignment(Struct, frozen=True):
    """What the placer tells a node."""

    name: str
    model: str
    options: Options
    cluster_key: bytes
    needs: WorkerResources
