"""Mamba2: Mamba's stack, with a state space that is shared within each head."""

from ekiden.models import mamba
from ekiden.models.layers.decoder import Decoder
from ekiden.models.layers.recurrent import Mamba2Mixer, Mamba2Shape
from ekiden.models.loader.scope import Scope


def build(root: Scope) -> Decoder:
    config = root.config
    shape = Mamba2Shape(
        heads=config.size("num_heads", 128),
        head_dim=config.size("head_dim", 64),
        state_size=config.size("state_size", 128),
        groups=config.size("n_groups", 8),
        kernel_size=config.size("conv_kernel", 4),
        bias=config.flag("use_bias"),
        conv_bias=config.flag("use_conv_bias", True),
        eps=config.number("layer_norm_epsilon", 1e-5),
    )
    return mamba.backbone(root, lambda scope: Mamba2Mixer(scope, shape))
