"""Assembles an engine: the model, its pools, the connectors and the core."""

import asyncio
import gc
import os
import secrets
import signal
from collections.abc import Callable
from functools import partial
from pathlib import Path

import uvloop

from ekiden.config.options import Options
from ekiden.core.context import Config
from ekiden.core.engine_core import Core
from ekiden.engine.event_loop import Driver
from ekiden.engine.launch import Launch, Launched
from ekiden.engine.model_runner import Runner
from ekiden.ipc import addresses
from ekiden.kv_cache.sizing import size_pools
from ekiden.kv_transfer.dispatcher import Switchboard
from ekiden.protocol.events import Event
from ekiden.protocol.messages import TEXT_FILES, ModelFiles
from ekiden.protocol.status import EngineInfo
from ekiden.structured_output.mask_worker import Masking

SPECULATION_ROWS = 12  # beyond about this many, a row costs as much as a right guess saves


def run(launch: Launch, answer: Callable[[Launched], None]) -> None:
    if launch.gpu is not None:  # so that it is device 0 in every thread, and no other is touched
        os.environ["CUDA_VISIBLE_DEVICES"] = launch.gpu
    runner = Runner(Path(launch.folder), launch.options)
    uvloop.run(_serve(launch, runner, answer))


async def _serve(launch: Launch, runner: Runner, answer: Callable[[Launched], None]) -> None:
    options, loop = launch.options, asyncio.get_running_loop()
    budget = options.kv_cache_memory_bytes or runner.spare_bytes(launch.gpu_bytes)
    pool_blocks = size_pools(runner.layout, budget, runner.max_model_len)
    pools = runner.allocate(pool_blocks)
    runner.warm_up()
    listener = addresses.listen(options.host, options.engine_port or 0)
    host, port = _advertised_host(options), listener.getsockname()[1]

    def report(event: Event) -> None:
        driver.post(event)

    switchboard = Switchboard(options, pools, host, launch.cluster_key, report)
    await switchboard.greet()
    config = Config(
        boot=secrets.token_hex(8),
        address=addresses.join(host, port),
        cluster_key=launch.cluster_key,
        endpoints=switchboard.endpoints,
        stores=switchboard.stores,
        fingerprint=runner.fingerprint,
        layout=runner.layout,
        pool_blocks=tuple(pool_blocks),
        vocab_size=runner.vocab_size,
        max_model_len=runner.max_model_len,
        max_num_seqs=options.max_num_seqs,
        max_num_batched_tokens=options.max_num_batched_tokens or runner.step_rows,
        max_waiting=4 * options.max_queued_requests,  # several routers may share one worker
        prefix_caching=options.enable_prefix_caching,
        speculation_rows=SPECULATION_ROWS if options.enable_speculation else 0,
        lease_seconds=options.lease_seconds,
        transfer_timeout_seconds=options.transfer_timeout_seconds,
    )
    core = Core(config)
    info = EngineInfo(
        boot=config.boot,
        pid=os.getpid(),
        fingerprint=config.fingerprint,
        vocab_size=config.vocab_size,
        max_model_len=config.max_model_len,
        cache_tokens=core.cache_tokens,
    )
    masking = Masking(Path(launch.folder), config.vocab_size, config.max_num_seqs, report)
    driver: Driver = Driver(
        core, runner.run, switchboard, info, partial(_describe, launch), launch.cluster_key, masking
    )
    await loop.create_server(driver.accept, sock=listener)
    loop.add_signal_handler(signal.SIGTERM, driver.drain, options.drain_seconds)
    loop.add_signal_handler(signal.SIGINT, driver.drain, 0)
    gc.freeze()  # or a full collection would walk everything imported, between two tokens
    answer(Launched(port=port))
    await driver.finished
    await switchboard.close()
    os._exit(0)  # the loop would wait for a thread that a store has hung


def _describe(launch: Launch) -> ModelFiles:
    paths = (Path(launch.folder, name) for name in TEXT_FILES)
    files = {path.name: path.read_bytes() for path in paths if path.is_file()}
    return ModelFiles(launch.options.served_model_name or launch.options.model, files)


def _advertised_host(options: Options) -> str:
    if options.advertise_host:
        return options.advertise_host
    if options.role == "both":
        return addresses.from_this_host(options.host)
    return addresses.from_other_hosts(options.host)
