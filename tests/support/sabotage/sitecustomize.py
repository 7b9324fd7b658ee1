"""Plants a bug in every process that has this folder on PYTHONPATH.

The file that SABOTAGE_FILE names says which bug is live, so one server can have each in turn.
"""

import asyncio
import os
from pathlib import Path

from msgspec.structs import replace

from ekiden.api.kv_transfer_params import CarriedTickets
from ekiden.api.streaming import StreamingBody
from ekiden.core.context import Context
from ekiden.core.handoff.held_leases import HeldLeases
from ekiden.core.handoff.kv_loader import KVLoader
from ekiden.kv_cache.block_pool import BlockPool
from ekiden.kv_cache.block_table import BlockTables
from ekiden.protocol.requests import Output


def plant(owner, method):
    def decorate(bug):
        right = getattr(owner, method)

        def either(*arguments, **keywords):
            live = Path(os.environ["SABOTAGE_FILE"]).read_text() == bug.__name__
            return bug(right, *arguments) if live else right(*arguments, **keywords)

        setattr(owner, method, either)
        return bug

    return decorate


@plant(KVLoader, "granted")
def pulls_a_wrong_block(right, loads, grant):
    blocks = tuple((*group[1:2], *group[1:]) if len(group) > 1 else group for group in grant.blocks)
    right(loads, replace(grant, blocks=blocks))


@plant(Context, "send")
def drifts_after_a_cache_hit(right, context, link, message):
    if isinstance(message, Output) and message.cached_tokens:
        logprobs = tuple(
            replace(logprob, value=logprob.value - 1e-4) for logprob in message.logprobs
        )
        message = replace(message, logprobs=logprobs)
    right(context, link, message)


@plant(HeldLeases, "_rejection")
def believes_any_ticket(right, *arguments):
    rejection = right(*arguments)
    return None if rejection == "other_tokens" else rejection


@plant(StreamingBody, "write")
def never_streams(right, *arguments):
    return asyncio.Event().wait()


@plant(CarriedTickets, "__init__")
def trips_on_a_forgery(right, tickets, llm, field):
    if "0" * 64 in str(field):
        raise ValueError("A planted bug.")
    right(tickets, llm, field)


@plant(BlockPool, "leak")  # or the engine would find the leak itself, and exit
@plant(BlockTables, "clear")
def keeps_blocks(right, *arguments):
    pass
