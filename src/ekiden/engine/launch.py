"""What a supervisor and the engine process that it starts say to each other."""

from msgspec import Struct

from ekiden.options import Options


class Launch(Struct, frozen=True):
    """One line of JSON on standard input, which keeps the key out of the process list."""

    name: str
    folder: str
    options: Options  # with threads and memory resolved
    cluster_key: bytes


class Launched(Struct, frozen=True, forbid_unknown_fields=True):
    """One line of JSON on standard output: where the engine listens, or why it will not."""

    port: int
    error: str | None = None
