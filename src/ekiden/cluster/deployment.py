"""The way from options to a running front end, wherever its workers are to run."""

from contextlib import AbstractAsyncContextManager

from ekiden import extras
from ekiden.cluster import local
from ekiden.cluster.on_ray import engines
from ekiden.models.hub import fetch
from ekiden.options import Options
from ekiden.server.frontend import Frontend
from ekiden.server.tokenizer import Tokenizer


def prepare(options: Options) -> AbstractAsyncContextManager[Frontend]:
    """Do what blocks, such as a download. Entering the result starts the workers."""
    if options.ray_address is not None:
        extras.require("ray", "ray")
        return engines.deploy(options)
    folder = fetch(options.model)
    return local.deploy(options, folder, Tokenizer(folder))
