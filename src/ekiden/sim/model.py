"""A model whose cache cells are digests of what wrote them, read through real block tables.

A wrong, stale, missing or twice-applied cell changes every later token and log probability.
Only tuples of integers are hashed, whose hashes are the same in every process.
"""

from collections.abc import Iterator, Sequence

from ekiden.kv_cache.layout import Group, Kind, Layout
from ekiden.protocol.requests import Generate, Logprob, Request, Tokens
from ekiden.protocol.step import Copy, Slice, SliceResult, Step, Table

VOCAB_SIZE = 32
UNWRITTEN = -7


class DigestModel:
    def __init__(self, layout: Layout, pool_blocks: Sequence[int]) -> None:
        self._layout = layout
        self.pools = [[[UNWRITTEN] * layout.block_size for _ in range(n)] for n in pool_blocks]

    def run(self, step: Step) -> tuple[SliceResult, ...]:
        self._copy(step.before)
        results = tuple(map(self._run_slice, step.slices))
        self._copy(step.after)
        return results

    def written_by(self, step: Step) -> Iterator[tuple[int, int]]:
        """The (group, block) pairs that the step's slices write."""
        size = self._layout.block_size
        for piece in step.slices:
            indices = range(piece.start // size, (piece.start + len(piece.tokens) - 1) // size + 1)
            for number, (group, table) in enumerate(
                zip(self._layout.groups, piece.tables, strict=True)
            ):
                if group.kind is Kind.STATE:
                    yield number, table.blocks[0]
                else:
                    yield from ((number, table.blocks[i - table.first]) for i in indices)

    def _copy(self, copies: Sequence[Copy]) -> None:
        for copy in copies:
            self.pools[copy.group][copy.target] = self.pools[copy.group][copy.source].copy()

    def _run_slice(self, piece: Slice) -> SliceResult:
        tables = zip(self._layout.groups, self.pools, piece.tables, strict=True)
        rows = list(zip(*(self._forward(piece, *each) for each in tables), strict=True))
        scores: tuple[Logprob, ...] = ()
        if score := piece.score:
            scores = tuple(map(_logprob, rows[score.first_row :], score.targets))
        if (draw := piece.draw) is None:
            return SliceResult(scores=scores)
        drawn, banned = [], _ruled_out(draw.allowed) if draw.allowed else draw.banned
        for index in range(len(rows) - 1 - draw.drafts, len(rows)):
            token = _sample(rows[index], draw.sampling.seed, draw.choice, banned)
            drawn.append((token, _logprob(rows[index], token)))
            if piece.tokens[index + 1 : index + 2] != (token,):
                break
        return SliceResult(*drawn[0], scores, tuple(drawn[1:]))

    def _forward(
        self, piece: Slice, group: Group, pool: list[list[int]], table: Table
    ) -> list[int]:
        if group.kind is Kind.STATE:
            state = pool[table.blocks[0]]
            cells = [state[0] if piece.start else 0]
            _extend(cells, group, piece.tokens)
            state[0] = cells[-1]
            return cells[1:]
        size = self._layout.block_size
        base = table.first * size
        cells = [cell for block in table.blocks for cell in pool[block]][: piece.start - base]
        _extend(cells, group, piece.tokens)
        for index in range(piece.start - base, len(cells)):
            pool[table.blocks[index // size]][index % size] = cells[index]
        return cells[piece.start - base :]


def answer(layout: Layout, request: Request, choice: int) -> tuple[list[int], list[Logprob]]:
    """A choice's right tokens, and the scores of the prompt and of those tokens. Uses no cache."""
    goal = request.goal
    assert isinstance(goal, Generate)
    columns: list[list[int]] = [[0] if group.kind is Kind.STATE else [] for group in layout.groups]
    tokens, scores, prompt = list(request.prompt), [], len(request.prompt)
    for position in range(prompt + goal.max_tokens - 1):
        for group, cells in zip(layout.groups, columns, strict=True):
            _extend(cells, group, tokens[position : position + 1])
        row = tuple(cells[-1] for cells in columns)
        if position + 1 >= prompt:
            banned = goal.stop_tokens if len(tokens) - prompt < goal.min_tokens else ()
            if goal.grammar:
                banned = _ruled_out(mask(tuple(tokens[prompt:]), banned))
            tokens.append(_sample(row, goal.sampling.seed, choice, banned))
        scores.append(_logprob(row, tokens[position + 1]))
        if position + 1 >= prompt and tokens[-1] in goal.stop_tokens:
            break
    return tokens[prompt:], scores


def mask(output: Tokens, banned: Tokens) -> bytes:
    """The one grammar: each output allows other tokens, so a stale mask changes the answer."""
    bits = (hash(output) | 1 << VOCAB_SIZE - 1) & ~sum(1 << token for token in banned)
    return (bits % (1 << VOCAB_SIZE)).to_bytes(VOCAB_SIZE // 8, "little")


def _ruled_out(allowed: bytes) -> Tokens:
    return tuple(token for token in range(VOCAB_SIZE) if not allowed[token // 8] >> token % 8 & 1)


def _extend(cells: list[int], group: Group, tokens: Sequence[int]) -> None:
    for token in tokens:
        reach = {Kind.FULL: len(cells), Kind.WINDOW: group.window - 1, Kind.STATE: 1}[group.kind]
        cells.append(hash((token, *cells[max(len(cells) - reach, 0) :])))


def _sample(row: tuple[int, ...], seed: int, choice: int, banned: Sequence[int]) -> int:
    token = hash((row, seed, choice)) % VOCAB_SIZE
    if seed % 2 == 0 and token > 1:  # half of the answers repeat themselves, for speculation
        token = 2 if token % 4 else 3
    while token in banned:
        token = (token + 1) % VOCAB_SIZE
    return token


def _logprob(row: tuple[int, ...], token: int) -> Logprob:
    return Logprob(-float(hash((row, token)) % 2**32))
