"""What a supervisor and the engine process that it starts say to each other."""

from msgspec import Struct

from ekiden.config.options import Options


class Launch(Struct, frozen=True):
    """One line of JSON on standard input, which keeps the key out of the process list."""

    name: str
    folder: str
    options: Options  # with the device, threads and host memory resolved
    cluster_key: bytes
    gpu: str | None = None  # otherwise the first that is visible
    gpu_bytes: int | None = None  # this engine's share of it, for weights and cache together


class Launched(Struct, frozen=True, forbid_unknown_fields=True):
    """One line of JSON on standard output: where the engine listens, or why it will not."""

    port: int
    error: str | None = None
