"""The settings of a deployment: the flags of `ekiden serve`, and the keywords of `LLM`."""

import re
from typing import Any, Literal

import msgspec

from ekiden.config.kv_transfer_config import translate
from ekiden.errors import EkidenError

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
MAX_WORKERS = 256
MAX_SOURCES = 8  # connectors, and stores
PORTS_PER_ENGINE = 2  # its link, then its tcp connector

Role = Literal["prefill", "decode", "both"]

# Field: (least, greatest).
_RANGES: dict[str, tuple[float, float]] = {
    "port": (0, 65535),
    "engine_port": (1, 65534),
    "prefill": (0, MAX_WORKERS),
    "decode": (0, MAX_WORKERS),
    "max_model_len": (2, 2**24),
    "max_num_seqs": (1, 4096),
    "max_num_batched_tokens": (1, 2**16),
    "block_size": (1, 1024),
    "kv_cache_memory_bytes": (1, 2**48),
    "threads": (1, 1024),
    "min_remote_prefill_tokens": (0, 2**24),
    "max_connections": (1, 2**20),
    "max_queued_requests": (1, 2**16),
    "lease_seconds": (0.1, 3600),
    "transfer_timeout_seconds": (0.1, 3600),
    "worker_timeout_seconds": (0.5, 3600),
    "drain_seconds": (0, 3600),
}


class ModelOptions(msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    model: str = DEFAULT_MODEL
    served_model_name: str | None = None
    device: Literal["auto", "cpu", "cuda"] = "auto"
    dtype: Literal["auto", "float32"] = "auto"
    quantization: Literal["int8"] | None = None
    max_model_len: int | None = None
    threads: int | None = None  # for each engine


class CacheOptions(msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    block_size: int = 16
    kv_cache_memory_bytes: int | None = None
    enable_prefix_caching: bool = True


class SchedulerOptions(msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    max_num_seqs: int = 64
    max_num_batched_tokens: int | None = None
    enable_speculation: bool = True
    max_queued_requests: int = 1024


class TransferOptions(msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    connector: tuple[str, ...] = ()  # the preferred one first; tcp always follows
    kv_store: tuple[str, ...] = ()  # URLs, nearest first; they may hold passwords
    min_remote_prefill_tokens: int | None = None
    lease_seconds: float = 30.0
    transfer_timeout_seconds: float = 10.0


class NetworkOptions(msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    host: str = "127.0.0.1"
    advertise_host: str | None = None
    engine_port: int | None = None


class ServerOptions(msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    port: int = 8000
    api_key: str | None = None
    allowed_origins: str = ""
    max_connections: int = 4096


class ClusterOptions(msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    prefill: int = 0
    decode: int = 0
    role: Role = "both"
    ray_address: str | None = None
    worker_timeout_seconds: float = 5.0
    drain_seconds: float = 30.0


class SpeechOptions(msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    voice: tuple[str, ...] = ()
    pipeline: str | None = None


class Options(msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """None means "choose from the model and the machine". docs/flags.md describes each field."""

    model: ModelOptions = ModelOptions()
    cache: CacheOptions = CacheOptions()
    scheduler: SchedulerOptions = SchedulerOptions()
    transfer: TransferOptions = TransferOptions()
    network: NetworkOptions = NetworkOptions()
    server: ServerOptions = ServerOptions()
    cluster: ClusterOptions = ClusterOptions()
    speech: SpeechOptions = SpeechOptions()

    def __post_init__(self) -> None:
        for name, (least, greatest) in _RANGES.items():
            value = self.flat()[name]
            if value is not None and not least <= value <= greatest:
                raise EkidenError(f"{flag(name)} is {value}, but must be {least} to {greatest}.")
        if self.cluster.role != "both" and (self.cluster.prefill or self.cluster.decode):
            raise EkidenError("--role starts one worker: drop it, or --prefill and --decode.")
        if self.cluster.prefill and not self.cluster.decode:
            raise EkidenError("--prefill needs workers to hand off to: add --decode 1.")
        for name in ("connector", "kv_store"):
            if len(self.flat()[name]) > MAX_SOURCES:
                raise EkidenError(f"{flag(name)} may be given at most {MAX_SOURCES} times.")
        if self.transfer.kv_store and not self.cache.enable_prefix_caching:
            raise EkidenError("--kv-store keeps prefixes: drop it, or --no-enable-prefix-caching.")
        if self.model.quantization and self.model.device == "cuda":
            raise EkidenError("Only the CPU has --quantization: drop it, or --device cuda.")
        if self.server.api_key == "":
            raise EkidenError("--api-key is empty. Give a key, or leave the flag out.")
        parse_origins(self.server.allowed_origins)
        self._check_engine_ports()
        self._check_ray()

    def flat(self) -> dict[str, Any]:
        """Every value, under its flag's name."""
        return {name: getattr(getattr(self, part), name) for name, part in PART_OF.items()}

    def updated(self, **values: object) -> "Options":
        return _from_flat(self.flat() | values)

    @property
    def may_use_gpu(self) -> bool:
        return self.model.device != "cpu" and self.model.quantization is None

    @property
    def engines(self) -> int:
        return max(self.cluster.prefill + self.cluster.decode, 1)

    def _check_engine_ports(self) -> None:
        if self.network.engine_port is None:
            return
        last = self.network.engine_port + PORTS_PER_ENGINE * self.engines - 1
        need = f"The engines need ports {self.network.engine_port} to {last}"
        if last > 65535:
            raise EkidenError(f"{need}, but ports end at 65535. Lower --engine-port.")
        if self.network.engine_port <= self.server.port <= last:
            raise EkidenError(f"{need}, and --port is among them. Move it, or --engine-port.")

    def _check_ray(self) -> None:
        if self.cluster.ray_address is None:
            return
        match = re.fullmatch(
            r"auto|(?:[\w.-]+|\[[\da-fA-F:.]+\]):(\d{1,5})", self.cluster.ray_address
        )
        if match is None or not 0 < int(match[1] or 1) < 2**16:
            raise EkidenError(
                f"--ray-address is {self.cluster.ray_address!r}, but must be `auto`, or the head's "
                "host and port, like 10.0.0.1:6379. Run Ekiden on one of the cluster's nodes."
            )
        if self.cluster.role != "both":
            raise EkidenError("--role starts a worker on this host: drop it, or --ray-address.")
        if self.network.advertise_host:
            raise EkidenError("On Ray, each worker has its node's address: drop --advertise-host.")


PART_OF = {
    name: part.name
    for part in msgspec.structs.fields(Options)
    for name in part.type.__struct_fields__
}


def make_options(**values: object) -> Options:
    """Build options from untyped values, with an error that names the one at fault."""
    if isinstance(size := values.get("kv_cache_memory_bytes"), str):
        values["kv_cache_memory_bytes"] = parse_size(size)
    for name in ("connector", "kv_store"):
        given = values.pop(name, None)
        if given is not None:
            values[name] = [given] if isinstance(given, str) else given
    if (config := values.pop("kv_transfer_config", None)) is not None:
        for name, value in translate(config).items():
            if values.setdefault(name, value) != value:
                raise EkidenError(f"--kv-transfer-config and {flag(name)} disagree. Drop one.")
    return _from_flat(values)


def _from_flat(values: dict[str, Any]) -> Options:
    if unknown := [name for name in values if name not in PART_OF]:
        raise EkidenError(f"Bad option: Object contains unknown field `{unknown[0]}`.")
    parts = {}
    try:
        for part in msgspec.structs.fields(Options):
            own = {name: value for name, value in values.items() if PART_OF[name] == part.name}
            parts[part.name] = msgspec.convert(own, part.type)
    except msgspec.ValidationError as error:
        raise EkidenError(f"Bad option: {error}.") from None
    return Options(**parts)


def flag(field: str) -> str:
    return "--" + field.replace("_", "-")


def parse_origins(text: str) -> list[str]:
    """Read origins that are separated by commas or, as in vLLM, written as a JSON list."""
    listed = text.strip()
    if listed.startswith("[") and listed.endswith("]"):
        listed = listed[1:-1].replace('"', "")
    origins = [origin.strip().rstrip("/").lower() for origin in listed.split(",") if origin.strip()]
    for origin in origins:
        if not re.fullmatch(r"\*|[a-z][a-z0-9+.-]*://[^\s/*]+", origin):
            raise EkidenError(
                f"--allowed-origins has {origin!r}. Write each like https://example.com:8443, or *."
            )
    return origins


def parse_size(text: str) -> int:
    """Read a number of bytes. As in vLLM, `k`, `m`, `g` are decimal and `K`, `M`, `G` binary."""
    match = re.fullmatch(r"(\d{1,20}(?:\.\d+)?)\s*(?:([kmgt])(i?b|i)?|b)?", text.strip(), re.I)
    if match is None:
        raise EkidenError(f"{text!r} is not a size. Write it like 512M or 4GiB.")
    number, prefix, suffix = match.groups()
    if prefix is None:
        return int(float(number))
    binary = suffix.lower().startswith("i") if suffix else prefix.isupper()
    return int(float(number) * (1024 if binary else 1000) ** ("kmgt".index(prefix.lower()) + 1))
