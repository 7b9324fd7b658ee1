"""A draft model that uses any part of its grants, and is right more often than not."""

import random
from collections import Counter
from collections.abc import Mapping

from ekiden.kv_cache.layout import Layout
from ekiden.protocol.drafting import DraftGrant
from ekiden.protocol.forward_batch import SequenceChunk
from ekiden.protocol.requests import Generate, Request, Tokens
from ekiden.sim.model import VOCAB_SIZE, answer


class VirtualDrafter:
    def __init__(self, layout: Layout, rng: random.Random, counts: Counter[str]) -> None:
        self._layout = layout
        self._random = rng
        self._counts = counts

    def propose(
        self, chunks: Mapping[int, SequenceChunk], grants: Mapping[int, DraftGrant]
    ) -> dict[int, Tokens]:
        return {name: self._draft(chunks[name], grant) for name, grant in grants.items()}

    def verified(self, sampled: Mapping[int, Tokens]) -> None:
        """It learns nothing."""

    def release(self, sequence: int, num_output_tokens: int) -> None:
        """It keeps nothing."""

    def _draft(self, chunk: SequenceChunk, grant: DraftGrant) -> Tokens:
        rng, metadata = self._random, chunk.sample
        assert metadata is not None
        count = rng.choice((0, rng.randint(1, grant.max_draft_tokens), grant.max_draft_tokens))
        self._counts["draft model's token"] += count
        self._counts["unused draft row"] += grant.max_draft_tokens - count
        if not count:
            return ()
        context = (*metadata.prompt, *metadata.output)
        request = Request("", context, Generate(metadata.sampling, count))
        right, _ = answer(self._layout, request, metadata.choice)
        return tuple(t if rng.random() < 0.7 else rng.randrange(VOCAB_SIZE) for t in right)
