"""The way from options to a running front end, wherever its workers are to run."""

from collections.abc import AsyncIterator
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from dataclasses import replace

from ekiden import extras
from ekiden.cluster import local
from ekiden.cluster.on_ray import engines
from ekiden.cluster.resources import choose_device
from ekiden.cluster.speech import leave_cores, plan_stage, run_speech
from ekiden.connectors import catalog
from ekiden.connectors.stores import urls
from ekiden.models.hub import fetch
from ekiden.options import Options
from ekiden.pipeline.messages import Setup
from ekiden.server.frontend import Frontend
from ekiden.server.text.tokenizer import Tokenizer


def prepare(options: Options) -> AbstractAsyncContextManager[Frontend]:
    """Do what blocks, such as a download. Entering the result starts the workers."""
    if options.ray_address is not None:
        extras.require("ray", "ray")
        for url in options.kv_store:  # the nodes check the rest, as this host may run no engine
            urls.check(url)
        return _with_speech(engines.deploy(options), plan_stage(options), options)
    catalog.check(options.connector, options.kv_store)
    options = choose_device(options)  # before a download that could be for nothing
    stage = plan_stage(options)
    folder = fetch(options.model)
    workers = local.deploy(leave_cores(options, stage), folder, Tokenizer(folder))
    return _with_speech(workers, stage, options)


@asynccontextmanager
async def _with_speech(
    workers: AbstractAsyncContextManager[Frontend], stage: Setup | None, options: Options
) -> AsyncIterator[Frontend]:
    """The stage runs beside the front end, wherever the engines are."""
    async with (
        workers as frontend,
        run_speech(stage, options, frontend.tokenizer, frontend.fleet) as speech,
    ):
        yield replace(frontend, speech=speech)
