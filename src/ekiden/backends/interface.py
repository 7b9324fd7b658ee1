"""What a model may ask of a device (`Backend`), and what the model runner may (`Device`)."""

from collections.abc import Callable, Sequence
from typing import Any, Literal, Protocol, TypeAlias

from numpy.typing import NDArray

from ekiden.backends.weights import Linear
from ekiden.kv_cache.model_spec import LayerCache
from ekiden.protocol.forward_batch import BlockCopy, SamplingMetadata, SequenceChunk
from ekiden.protocol.requests import Logprob

Array: TypeAlias = NDArray[Any]
# Activations, with one row for each token. Only the back end that made them looks inside.
Tensor: TypeAlias = Any


class Backend(Protocol):
    """The operations of a forward pass. None changes its input tensors.

    A back end may capture the pass once and replay it, so a model must make the same calls each
    time, with the same `Array` parameters. The back end knows the tokens, positions and blocks.
    """

    def embed(self, table: Linear, scale: float) -> Tensor:
        """Look up each token. The table must not be sharded."""

    def select_logit_rows(self, x: Tensor) -> Tensor:
        """Keep only the rows whose logits are wanted."""

    def split(self, x: Tensor, *widths: int) -> Sequence[Tensor]: ...

    def linear(self, x: Tensor, linear: Linear) -> Tensor: ...

    def fused_moe(
        self,
        x: Tensor,
        router_logits: Tensor,
        gate_up: Linear,
        down: Linear,
        top_k: int,
        renormalize: bool,
    ) -> Tensor:
        """Sum each row's `top_k` experts, weighted by the softmax of `router_logits`."""

    def rms_norm(self, x: Tensor, weight: Array, eps: float, group: int) -> Tensor:
        """Normalise each run of `group` columns. `weight` is as wide as `x`."""

    def add(self, x: Tensor, y: Tensor, scale: float = 1.0) -> Tensor:
        """x + scale * y"""

    def gate(self, x: Tensor, by: Tensor, function: Literal["silu", "sigmoid"]) -> Tensor:
        """x * function(by)"""

    def scale(self, x: Tensor, factor: float) -> Tensor: ...

    def soft_cap(self, x: Tensor, limit: float) -> Tensor:
        """limit * tanh(x / limit)"""

    def softplus(self, x: Tensor, bias: Array, least: float, greatest: float) -> Tensor:
        """clip(log(1 + exp(x + bias)), least, greatest)"""

    def rope(self, x: Tensor, frequencies: Array, head_dim: int) -> Tensor:
        """RoPE, NeoX style, on the first 2 * len(frequencies) columns of each head."""

    def paged_attention(
        self, q: Tensor, k: Tensor, v: Tensor, cache: LayerCache, scale: float
    ) -> Tensor:
        """Write keys and values to the KV cache, then attend causally to what it holds."""

    def causal_conv1d(self, x: Tensor, weight: Array, bias: Array, cache: LayerCache) -> Tensor:
        """SiLU of a depthwise causal convolution. `weight` is [kernel size, channels]."""

    def selective_scan(
        self, x: Tensor, dt: Tensor, a: Array, b: Tensor, c: Tensor, d: Array, cache: LayerCache
    ) -> Tensor:
        """Mamba: S = exp(dt a) S + b (dt x), then y = c S + d x. `a` is [state, channels]."""

    def mamba2_scan(
        self, x: Tensor, dt: Tensor, a: Array, b: Tensor, c: Tensor, d: Array, cache: LayerCache
    ) -> Tensor:
        """The same with one dt, a and d for each head. Groups of heads share b and c."""

    def gated_delta_rule(
        self, q: Tensor, k: Tensor, v: Tensor, dt: Tensor, a: Array, beta: Tensor, cache: LayerCache
    ) -> Tensor:
        """S = exp(dt a) S, then S += k sigmoid(beta) (v - k S), then y = q S."""


ForwardPass: TypeAlias = Callable[[Backend], Tensor]


class DevicePool(Protocol):
    """A group's blocks in a GPU's memory. Positions count bytes. Any thread may call it."""

    shape: tuple[int, int]  # blocks, and bytes in a block
    address: int
    gpu: int | None  # None under the interpreter, where the address is the host's

    def buffer(self, size: int) -> Array:
        """Pinned bytes of host memory, which copy fastest."""

    def read(self, start: int, target: Array) -> None: ...

    def write(self, start: int, source: Array) -> None:
        """Returns once the copy is complete."""


class Device(Protocol):
    """A back end as the model runner sees it. The methods are in the order of their first use."""

    max_rows: int  # tokens in one forward pass
    max_logit_rows: int  # rows of logits from one forward pass
    default_batched_tokens: int  # tokens in one step, unless the user says otherwise

    def load(self, linears: Sequence[Linear], identity: str) -> None:
        """Load these layers, each in its format and shard. `identity` changes when a file does."""

    def allocate(self, blocks: Sequence[int]) -> Sequence[Array | DevicePool]: ...

    def capture(self, forward_pass: ForwardPass) -> None:
        """Fix what `forward` computes."""

    def copy(self, copy: BlockCopy) -> None: ...

    def forward(self, chunks: Sequence[SequenceChunk], logit_rows: Sequence[int]) -> Any:
        """Return the logits of these rows of the pass, valid until the next one."""

    def logprobs(self, logits: Any, wanted: Sequence[tuple[int, int, int]]) -> list[Logprob]:
        """One for each (row, target token, number of alternatives)."""

    def sample(
        self, logits: Any, wanted: Sequence[tuple[int, SamplingMetadata]]
    ) -> list[tuple[int, Logprob | None]]:
        """One token for each (row, metadata)."""

    def synchronize(self) -> None:
        """Wait until every write to the pools is done, so that connectors may read them."""
