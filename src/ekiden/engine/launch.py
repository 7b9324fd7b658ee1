"""The messages between an engine process and its parent."""

from msgspec import Struct

from ekiden.config.options import EngineOptions


class Launch(Struct, frozen=True):
    name: str
    folder: str
    options: EngineOptions  # with the device, threads and host memory resolved
    cluster_key: bytes
    gpu: str | None = None  # otherwise the first that is visible
    gpu_bytes: int | None = None  # this engine's share of it, for weights and KV cache together


class Launched(Struct, frozen=True, tag=True):
    """The reply, once the engine listens."""

    port: int
