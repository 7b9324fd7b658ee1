"""The messages between an engine process and its parent."""

from msgspec import Struct

from ekiden.config.options import EngineOptions


class CoreSharing(Struct, frozen=True):
    """Where an engine finds the counters by which those of one host lend each other cores."""

    file: int  # a descriptor that it inherits
    index: int
    engines: int
    cores: int  # of all the engines together


class Launch(Struct, frozen=True):
    name: str
    folder: str  # or a GGUF file
    options: EngineOptions  # with the device, threads and host memory resolved
    cluster_key: bytes
    gpu: str | None = None  # otherwise the first that is visible
    gpu_bytes: int | None = None  # this engine's share of it, for weights and KV cache together
    core_sharing: CoreSharing | None = None


class Launched(Struct, frozen=True, tag=True):
    """The reply, once the engine listens."""

    port: int
