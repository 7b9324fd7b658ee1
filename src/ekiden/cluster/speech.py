"""The speech stage of a deployment on this host."""

import logging
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from msgspec.structs import replace

from ekiden.cluster.resources import usable_cores
from ekiden.options import Options
from ekiden.pipeline.codes import check_vocabulary
from ekiden.pipeline.config import read_pipeline
from ekiden.pipeline.messages import Setup
from ekiden.pipeline.stage import Stage
from ekiden.pipeline.weights import find_weights
from ekiden.processes import FROZEN_TIMEOUTS
from ekiden.server.speech import Speech
from ekiden.server.text.tokenizer import Tokenizer
from ekiden.server.workers.fleet import Fleet

MAX_DEFAULT_THREADS = 4  # a window is small, so more would mostly wait for each other

log = logging.getLogger(__name__)


def plan_stage(options: Options) -> Setup | None:
    """Check the flags and fetch the weights, before anything is started."""
    if (pipeline := read_pipeline(options)) is None:
        return None
    share = usable_cores() // (options.engines + 1)
    threads = pipeline.threads or min(max(share, 1), MAX_DEFAULT_THREADS)
    return Setup(pipeline, find_weights(pipeline), threads)


def leave_cores(options: Options, setup: Setup | None) -> Options:
    """An engine's threads wait for each other, so none may share a core with the stage."""
    if setup is None or options.threads is not None:
        return options
    return replace(options, threads=max((usable_cores() - setup.threads) // options.engines, 1))


@asynccontextmanager
async def run_speech(
    setup: Setup | None, options: Options, tokenizer: Tokenizer, fleet: Fleet
) -> AsyncIterator[Speech | None]:
    """Start after the engines, so that the stage measures its cost on a quiet machine."""
    if setup is None:
        yield None
        return
    async with Stage(setup, FROZEN_TIMEOUTS * options.worker_timeout_seconds) as stage:
        for name, voice in stage.voices.items():
            if (codec := setup.pipeline.codec) is not None:
                check_vocabulary(codec, voice.codebook_size, fleet.vocab_size)
            if voice.cost > 1:
                log.warning("The voice %s is slower than real time here, so expect gaps.", name)
        yield Speech(stage, tokenizer)
