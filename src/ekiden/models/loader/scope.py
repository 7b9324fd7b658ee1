"""What a layer is built from: the config, the back end, and the tensors under one prefix."""

from dataclasses import dataclass, replace

import numpy as np

from ekiden.backends.interface import Array, Backend, Matrix, Parameter, Weight
from ekiden.models.loader.checkpoint import Checkpoint
from ekiden.models.loader.config import HFConfig


@dataclass(frozen=True)
class Scope:
    checkpoint: Checkpoint
    ops: Backend
    prefix: str = ""

    def __truediv__(self, name: str | int) -> "Scope":
        return replace(self, prefix=f"{self.prefix}{name}.")

    @property
    def config(self) -> HFConfig:
        return self.checkpoint.config

    @property
    def hidden(self) -> int:
        return self.config.size("hidden_size")

    def has(self, name: str) -> bool:
        return self.checkpoint.has(self.prefix + name)

    def weight(self, name: str, *shape: int) -> Weight:
        return self.checkpoint.weight(self.prefix + name, *shape)

    def floats(self, name: str, *shape: int) -> Array:
        return self.weight(name, *shape).floats()

    def parameter(self, name: str, *shape: int) -> Parameter:
        return self.ops.parameter(self.floats(name, *shape))

    def linear(self, inputs: int, bias: bool = False, **outputs: int) -> Matrix:
        """Stack the named projections of one input, each given with its width."""
        parts = [self.weight(f"{name}.weight", width, inputs) for name, width in outputs.items()]
        if not bias:
            return self.ops.matrix(parts)
        biases = [self.floats(f"{name}.bias", width) for name, width in outputs.items()]
        return self.ops.matrix(parts, np.concatenate(biases))
