"""What the parts of one core share."""

from collections import Counter
from dataclasses import dataclass, field

from ekiden.kv_cache.block_pool import BlockPool
from ekiden.kv_cache.layout import Layout
from ekiden.protocol.events import Command, Send
from ekiden.protocol.messages import Message
from ekiden.protocol.tickets import Fingerprint
from ekiden.timers import Timers


@dataclass(frozen=True, kw_only=True)
class CoreConfig:
    boot: str
    address: str  # where peers reach this engine
    cluster_key: bytes = field(repr=False)
    endpoints: dict[str, bytes]  # by connector, the preferred one first
    stores: tuple[str, ...] = ()  # nearest first; a name is its scheme, and "#2" if that repeats
    fingerprint: Fingerprint
    layout: Layout
    pool_blocks: tuple[int, ...]
    vocab_size: int
    max_model_len: int
    max_num_seqs: int
    max_num_batched_tokens: int
    max_waiting: int
    prefix_caching: bool
    speculation_rows: int = 0  # guesses may fill a step up to this many tokens
    lease_seconds: float
    transfer_timeout_seconds: float


@dataclass
class Totals:
    computed: int = 0
    cached: int = 0
    loaded: Counter[str] = field(default_factory=Counter)
    loaded_bytes: int = 0
    generated: int = 0
    drafted: Counter[str] = field(default_factory=Counter)
    preemptions: int = 0
    handoffs: Counter[str] = field(default_factory=Counter)
    leases_ended: Counter[str] = field(default_factory=Counter)


class Context:
    def __init__(self, config: CoreConfig) -> None:
        self.config = config
        self.block_pool = BlockPool(config.pool_blocks)
        self.timers = Timers()
        self.totals = Totals()
        self.commands: list[Command] = []
        self._serial = 0

    def serial(self) -> int:
        self._serial += 1
        return self._serial

    def send(self, link: str, message: Message) -> None:
        self.commands.append(Send(link, message))
