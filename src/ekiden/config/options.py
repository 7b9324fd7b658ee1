"""The settings of a deployment: the flags of `ekiden serve`, and the keywords of `LLM`."""

import re
from typing import Literal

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


class Options(msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """None means "choose from the model and the machine". docs/flags.md describes each field."""

    model: str = DEFAULT_MODEL
    host: str = "127.0.0.1"
    port: int = 8000
    advertise_host: str | None = None
    engine_port: int | None = None
    ray_address: str | None = None
    api_key: str | None = None
    served_model_name: str | None = None
    allowed_origins: str = ""
    max_connections: int = 4096
    prefill: int = 0
    decode: int = 0
    role: Role = "both"
    device: Literal["auto", "cpu", "cuda"] = "auto"
    dtype: Literal["auto", "float32"] = "auto"
    quantization: Literal["int8"] | None = None
    max_model_len: int | None = None
    max_num_seqs: int = 64
    max_num_batched_tokens: int | None = None
    block_size: int = 16
    kv_cache_memory_bytes: int | None = None
    enable_prefix_caching: bool = True
    enable_speculation: bool = True
    threads: int | None = None  # for each engine
    min_remote_prefill_tokens: int | None = None
    max_queued_requests: int = 1024
    lease_seconds: float = 30.0
    transfer_timeout_seconds: float = 10.0
    worker_timeout_seconds: float = 5.0
    drain_seconds: float = 30.0
    connector: tuple[str, ...] = ()  # the preferred one first; tcp always follows
    kv_store: tuple[str, ...] = ()  # URLs, nearest first; they may hold passwords
    voice: tuple[str, ...] = ()
    pipeline: str | None = None

    def __post_init__(self) -> None:
        for name, (least, greatest) in _RANGES.items():
            value = getattr(self, name)
            if value is not None and not least <= value <= greatest:
                raise EkidenError(f"{flag(name)} is {value}, but must be {least} to {greatest}.")
        if self.role != "both" and (self.prefill or self.decode):
            raise EkidenError("--role starts one worker: drop it, or --prefill and --decode.")
        if self.prefill and not self.decode:
            raise EkidenError("--prefill needs workers to hand off to: add --decode 1.")
        for name in ("connector", "kv_store"):
            if len(getattr(self, name)) > MAX_SOURCES:
                raise EkidenError(f"{flag(name)} may be given at most {MAX_SOURCES} times.")
        if self.kv_store and not self.enable_prefix_caching:
            raise EkidenError("--kv-store keeps prefixes: drop it, or --no-enable-prefix-caching.")
        if self.quantization and self.device == "cuda":
            raise EkidenError("Only the CPU has --quantization: drop it, or --device cuda.")
        if self.api_key == "":
            raise EkidenError("--api-key is empty. Give a key, or leave the flag out.")
        parse_origins(self.allowed_origins)
        self._check_engine_ports()
        self._check_ray()

    @property
    def may_use_gpu(self) -> bool:
        return self.device != "cpu" and self.quantization is None

    @property
    def engines(self) -> int:
        return max(self.prefill + self.decode, 1)

    def _check_engine_ports(self) -> None:
        if self.engine_port is None:
            return
        last = self.engine_port + PORTS_PER_ENGINE * self.engines - 1
        need = f"The engines need ports {self.engine_port} to {last}"
        if last > 65535:
            raise EkidenError(f"{need}, but ports end at 65535. Lower --engine-port.")
        if self.engine_port <= self.port <= last:
            raise EkidenError(f"{need}, and --port is among them. Move it, or --engine-port.")

    def _check_ray(self) -> None:
        if self.ray_address is None:
            return
        match = re.fullmatch(r"auto|(?:[\w.-]+|\[[\da-fA-F:.]+\]):(\d{1,5})", self.ray_address)
        if match is None or not 0 < int(match[1] or 1) < 2**16:
            raise EkidenError(
                f"--ray-address is {self.ray_address!r}, but must be `auto`, or the head's "
                "host and port, like 10.0.0.1:6379. Run Ekiden on one of the cluster's nodes."
            )
        if self.role != "both":
            raise EkidenError("--role starts a worker on this host: drop it, or --ray-address.")
        if self.advertise_host:
            raise EkidenError("On Ray, each worker has its node's address: drop --advertise-host.")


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
    try:
        return msgspec.convert(values, Options)
    except msgspec.ValidationError as error:
        raise EkidenError(f"Bad option: {error}.") from None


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
