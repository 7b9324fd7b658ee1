"""What a model may ask of a device (`Backend`), and what the runner may (`Device`)."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal, Protocol, TypeAlias

import numpy as np
from numpy.typing import NDArray

from ekiden.errors import EkidenError
from ekiden.kv_cache.layout import Layout
from ekiden.protocol.forward_batch import BlockCopy, SamplingMetadata, SequenceChunk
from ekiden.protocol.requests import Logprob

# Handles, which only the back end that made them looks inside.
Tensor: TypeAlias = Any  # float32 activations: one row for each token
Matrix: TypeAlias = Any
Parameter: TypeAlias = Any
Cache: TypeAlias = Any  # one layer's share of a block

Array: TypeAlias = NDArray[Any]
Activation = Literal["silu", "gelu_tanh"]

ITEM_BYTES = {"float32": 4, "float16": 2, "bfloat16": 2}


@dataclass(frozen=True)
class Weight:
    """A tensor that is still on disk, so that it can be read a piece at a time."""

    path: Path
    offset: int
    dtype: str
    shape: tuple[int, ...]

    def rows(self, start: int, stop: int) -> "Weight":
        skipped = start * math.prod(self.shape[1:]) * ITEM_BYTES[self.dtype]
        shape = (min(stop, self.shape[0]) - start, *self.shape[1:])
        return replace(self, offset=self.offset + skipped, shape=shape)

    def unstack(self) -> list["Weight"]:
        return [replace(self.rows(i, i + 1), shape=self.shape[1:]) for i in range(self.shape[0])]

    def bits(self) -> Array:
        """The values as unsigned integers, since NumPy has no bfloat16."""
        count = math.prod(self.shape)
        try:
            bits = np.fromfile(self.path, f"<u{ITEM_BYTES[self.dtype]}", count, offset=self.offset)
            return bits.reshape(self.shape)
        except (OSError, ValueError) as error:
            raise EkidenError(f"{self.path} changed or failed while being read: {error}.") from None

    def floats(self) -> Array:
        if self.dtype == "bfloat16":
            return (self.bits().astype(np.uint32) << 16).view(np.float32)
        return self.bits().view(self.dtype).astype(np.float32)


class Backend(Protocol):
    """The operations of a forward pass. None changes its input tensors.

    A back end may record the pass once and replay it, so a model must make the same calls each
    time. Which tokens, positions and cache blocks they apply to is the back end's business.
    """

    # While a model is built.

    def matrix(self, parts: Sequence[Weight], bias: Array | None = None) -> Matrix:
        """Stack [outputs, inputs] weights, so that one product computes them all."""

    def gated_matrix(
        self, gate: Weight, up: Weight, activation: Activation, bias: Array | None = None
    ) -> Matrix:
        """A matrix whose product is activation(gate x) * (up x). `bias` is [2, outputs]."""

    def experts(self, weights: Sequence[tuple[Weight, Weight, Weight]]) -> Matrix:
        """SiLU-gated networks of one shape, each given as (gate, up, down)."""

    def parameter(self, values: Array) -> Parameter: ...

    def attention_cache(self, heads: int, head_dim: int, window: int | None) -> Cache: ...

    def conv_cache(self, channels: int, kernel_size: int) -> Cache: ...

    def ssm_cache(self, heads: int, head_dim: int, state_size: int) -> Cache: ...

    # In the forward pass.

    def embed(self, table: Matrix, scale: float) -> Tensor: ...

    def select_logit_rows(self, x: Tensor) -> Tensor:
        """Keep only the rows whose logits are wanted."""

    def split(self, x: Tensor, *widths: int) -> Sequence[Tensor]: ...

    def linear(self, x: Tensor, matrix: Matrix) -> Tensor: ...

    def fused_moe(
        self, x: Tensor, router_logits: Tensor, experts: Matrix, top_k: int, renormalize: bool
    ) -> Tensor:
        """Sum each row's `top_k` experts, weighted by the softmax of `router_logits`."""

    def rms_norm(self, x: Tensor, weight: Parameter, eps: float, group: int) -> Tensor:
        """Normalise each run of `group` columns. `weight` is as wide as `x`."""

    def add(self, x: Tensor, y: Tensor, scale: float = 1.0) -> Tensor:
        """x + scale * y"""

    def gate(self, x: Tensor, by: Tensor, function: Literal["silu", "sigmoid"]) -> Tensor:
        """x * function(by)"""

    def scale(self, x: Tensor, factor: float) -> Tensor: ...

    def soft_cap(self, x: Tensor, limit: float) -> Tensor:
        """limit * tanh(x / limit)"""

    def softplus(self, x: Tensor, bias: Parameter, least: float, greatest: float) -> Tensor:
        """clip(log(1 + exp(x + bias)), least, greatest)"""

    def rope(self, x: Tensor, frequencies: Parameter, head_dim: int) -> Tensor:
        """Turn columns i and i + len(frequencies) of each head by position * frequencies[i]."""

    def paged_attention(
        self, q: Tensor, k: Tensor, v: Tensor, cache: Cache, scale: float
    ) -> Tensor:
        """Write keys and values to the cache, then attend causally to what it holds."""

    def causal_conv1d(self, x: Tensor, weight: Parameter, bias: Parameter, cache: Cache) -> Tensor:
        """SiLU of a causal convolution in each channel. `taps` is [taps, channels]."""

    def selective_scan(
        self, x: Tensor, dt: Tensor, a: Parameter, b: Tensor, c: Tensor, d: Parameter, cache: Cache
    ) -> Tensor:
        """Mamba: S = exp(dt a) S + b (dt x), then y = c S + d x. `a` is [state, channels]."""

    def mamba2_scan(
        self, x: Tensor, dt: Tensor, a: Parameter, b: Tensor, c: Tensor, d: Parameter, cache: Cache
    ) -> Tensor:
        """Mamba2: the same with one dt, a and d for each head. Groups of heads share b and c."""

    def gated_delta_rule(
        self, q: Tensor, k: Tensor, v: Tensor, dt: Tensor, a: Parameter, beta: Tensor, cache: Cache
    ) -> Tensor:
        """Gated delta rule: S = exp(dt a) S, then S += k sigmoid(beta) (v - k S), then y = q S."""


class DevicePool(Protocol):
    """A group's blocks in a GPU's memory. Positions count bytes. Any thread may call it."""

    shape: tuple[int, int]  # blocks, and bytes in a block
    address: int
    gpu: int | None  # None under the interpreter, where the address is the host's

    def buffer(self, size: int) -> Array:
        """Pinned bytes of host memory, which copy fastest."""

    def read(self, start: int, target: Array) -> None: ...

    def write(self, start: int, source: Array) -> None:
        """Returns once the bytes have landed."""


class Device(Backend, Protocol):
    """A back end as the runner sees it. The methods stand in the order of their first use."""

    max_rows: int  # tokens in one pass
    default_batched_tokens: int  # tokens in one step, unless the user says otherwise
    max_logit_rows: int  # rows of logits from one pass

    def layout(self) -> Layout: ...

    def load(self, identity: str, digest: Callable[[], str]) -> str:
        """Load the matrices. Return `digest()`, which may be remembered under `identity`."""

    def allocate(self, blocks: Sequence[int]) -> Sequence[Array | DevicePool]: ...

    def capture(self, model: Callable[[], Tensor]) -> None: ...

    def copy(self, copy: BlockCopy) -> None: ...

    def forward(self, chunks: Sequence[SequenceChunk], logit_rows: Sequence[int]) -> Any:
        """Return logits for these rows of the pass, valid until the next one."""

    def logprobs(self, logits: Any, wanted: Sequence[tuple[int, int, int]]) -> list[Logprob]:
        """One for each (row, target, how many alternatives)."""

    def sample(
        self, logits: Any, wanted: Sequence[tuple[int, SamplingMetadata]]
    ) -> list[tuple[int, Logprob | None]]:
        """One for each (row, draw)."""

    def synchronize(self) -> None:
        """Wait until every write to the pools is done, so that connectors may read them."""
