"""What an engine says about itself."""

from msgspec import Struct

from ekiden.protocol.costs import Costs, Targets
from ekiden.protocol.tickets import Fingerprint


class RequestCounts(Struct, frozen=True):
    running: int = 0
    waiting: int = 0


class BlockCounts(Struct, frozen=True):
    total: int = 0
    free: int = 0
    cached: int = 0  # reusable, but still holding a prefix
    held: int = 0


class PoolStatus(Struct, frozen=True):
    kind: str
    block_bytes: int
    blocks: BlockCounts


class PromptTokens(Struct, frozen=True):
    computed: int = 0
    cached: int = 0
    loaded: dict[str, int] = {}  # by connector or store


class EngineStatus(Struct, frozen=True, tag=True):
    """Totals count from the engine's start."""

    requests: RequestCounts = RequestCounts()
    blocks: BlockCounts = BlockCounts()
    pools: tuple[PoolStatus, ...] = ()
    leases: int = 0
    prompt_tokens: PromptTokens = PromptTokens()
    generated_tokens: int = 0
    drafted_tokens: dict[str, int] = {}  # accepted ("right") and rejected ("wrong")
    preemptions: int = 0
    handoffs: dict[str, int] = {}  # tickets received, by outcome
    leases_ended: dict[str, int] = {}  # by cause
    loaded_bytes: int = 0
    quarantined_blocks: int = 0

    @property
    def busy(self) -> bool:
        return bool(self.requests.running or self.requests.waiting or self.leases)


class EngineInfo(Struct, frozen=True, tag=True):
    """An engine's first message to a front end."""

    boot: str
    pid: int
    fingerprint: Fingerprint
    vocab_size: int
    max_model_len: int
    cache_tokens: int  # the longest sequence that its pools can hold
    max_num_seqs: int = 64
    prefix_caching: bool = True
    pool_tokens: int = 2**48  # of all sequences together
    bytes_per_token: int = 0  # that a transfer moves, besides `bytes_per_sequence`
    bytes_per_sequence: int = 0
    costs: Costs = Costs()
    targets: Targets = Targets()


class WorkerStatus(Struct, frozen=True):
    id: str
    role: str
    pid: int | None
    healthy: bool
    engine: EngineStatus
