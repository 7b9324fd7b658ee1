"""The frame of every family: embed, a stack of residual blocks, normalise, score."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from ekiden.backends.interface import Backend, Matrix, Tensor
from ekiden.models.loader.scope import Scope

Module = Callable[[Tensor], Tensor]


class RMSNorm:
    """An RMS norm with one gain for each of `width` columns, repeated for `heads` heads."""

    def __init__(
        self,
        scope: Scope,
        width: int,
        eps: float,
        *,
        heads: int = 1,
        groups: int = 1,
        zero_centred: bool = False,
    ) -> None:
        weight = scope.floats("weight", width) + np.float32(zero_centred)
        self.ops, self.eps, self.group = scope.ops, eps, width // groups
        self.weight = scope.ops.parameter(np.tile(weight, heads))

    def __call__(self, x: Tensor) -> Tensor:
        return self.ops.rms_norm(x, self.weight, self.eps, self.group)


@dataclass(frozen=True)
class DecoderLayer:
    """x += scale * mixer(x), then x += scale * feed_forward(x). Each is a chain of layers."""

    mixer: Sequence[Module]
    mlp: Sequence[Module] = ()
    scale: float = 1.0


@dataclass(frozen=True)
class Decoder:
    ops: Backend
    vocab_size: int
    max_positions: int | None
    embedding: Matrix
    blocks: Sequence[DecoderLayer]
    norm: Module
    head: Matrix
    embedding_scale: float = 1.0
    logit_scale: float = 1.0
    logit_soft_cap: float | None = None

    def __call__(self) -> Tensor:
        ops = self.ops
        x = ops.embed(self.embedding, self.embedding_scale)
        for block in self.blocks:
            x = self._add_branch(x, block.mixer, block.scale)
            if block is self.blocks[-1]:  # nothing after this writes to the cache
                x = ops.select_logit_rows(x)
            x = self._add_branch(x, block.mlp, block.scale)
        x = self.norm(x)
        logits = ops.linear(
            x if self.logit_scale == 1 else ops.scale(x, self.logit_scale), self.head
        )
        return logits if self.logit_soft_cap is None else ops.soft_cap(logits, self.logit_soft_cap)

    def _add_branch(self, x: Tensor, layers: Sequence[Module], scale: float) -> Tensor:
        y = x
        for layer in layers:
            y = layer(y)
        return self.ops.add(x, y, scale) if layers else x


def decoder(
    root: Scope,
    blocks: Sequence[DecoderLayer],
    norm: Module,
    table: str = "model.embed_tokens.weight",
    positional: bool = True,
) -> Decoder:
    """Put the embedding and the output layer around the blocks."""
    config, ops, output = root.config, root.ops, "lm_head.weight"
    shape = (config.size("vocab_size"), root.hidden)
    tied = config.flag("tie_word_embeddings")
    if tied and not root.has(table) and root.has(output):
        table = output
    embedding = head = ops.matrix([root.weight(table, *shape)])
    # Like transformers, trust a stored output layer that differs over a config that ties it.
    if not tied or (root.has(output) and not root.checkpoint.same(table, output)):
        head = ops.matrix([root.weight(output, *shape)])
    limit = config.max_positions() if positional else None
    return Decoder(ops, shape[0], limit, embedding, blocks, norm, head)
