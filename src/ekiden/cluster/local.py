"""A deployment on this host: a front end's fleet, and the engine processes behind it."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from pathlib import Path

from ekiden.cluster.child import Child
from ekiden.cluster.resources import resolve, spread
from ekiden.cluster.supervisor import plan_members, supervise
from ekiden.config.options import Options
from ekiden.engine.launch import Launch
from ekiden.frontend.async_llm import AsyncLLM
from ekiden.frontend.tokenizer import Tokenizer
from ekiden.ipc.keys import cluster_key


@asynccontextmanager
async def deploy(options: Options, folder: Path, tokenizer: Tokenizer) -> AsyncIterator[AsyncLLM]:
    """Start the engines, yield once all are healthy, and leave none behind."""
    key = cluster_key()
    shared = resolve(options, folder, options.engines)
    children = {
        member: Child(Launch(member.name, str(folder), member.options, key, *gpu))
        for member, gpu in zip(plan_members(shared), spread(shared, options.engines), strict=True)
    }
    try:
        async with supervise(children, options, key) as engine_client:
            yield AsyncLLM(
                options.model.served_model_name or options.model.model, engine_client, tokenizer
            )
    finally:
        await asyncio.gather(*(child.stop() for child in children.values()))
