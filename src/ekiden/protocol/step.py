"""One forward pass, described whole, so that the runner keeps nothing between steps."""

from msgspec import Struct

from ekiden.protocol.requests import Logprob, Sampling, Tokens


class Table(Struct, frozen=True):
    """Where one sequence's cache lies in one group's pool.

    In an attention group, position p is cell `p % block_size` of `blocks[p // block_size - first]`.
    The table covers every position that the slice reads or writes; `first` is above 0 only where
    blocks behind a window were freed. In a state group, `blocks[0]` is the live state.
    """

    first: int
    blocks: tuple[int, ...]


class Draw(Struct, frozen=True):
    """Sample the token at position `len(prompt) + len(output)`, from the slice's last row.

    The slice may end in `drafts` guessed tokens. Sampling then starts at the row before them, and
    goes on to the next row for as long as it draws the token that was guessed.
    """

    sampling: Sampling
    choice: int
    prompt: Tokens
    output: Tokens
    banned: Tokens = ()
    drafts: int = 0
    # A grammar's mask: token t may be drawn only if bit t % 8 of byte t // 8 is set, counting from
    # the lowest. It applies after bias and penalties. Empty allows all. Never comes with drafts.
    allowed: bytes = b""


class Score(Struct, frozen=True):
    """Report the log probability of `targets[i]` under the slice's row `first_row + i`."""

    first_row: int
    targets: Tokens
    top: int


class Slice(Struct, frozen=True):
    """One sequence's share of a step. At `start == 0`, its state blocks count as zeros."""

    tokens: Tokens
    start: int
    tables: tuple[Table, ...]  # one for each group
    draw: Draw | None = None
    score: Score | None = None


class Copy(Struct, frozen=True):
    group: int
    source: int
    target: int


class Step(Struct, frozen=True):
    """Whole-block copies in order, then the forward pass, then more copies. Any may be empty."""

    slices: tuple[Slice, ...]
    before: tuple[Copy, ...] = ()
    after: tuple[Copy, ...] = ()


class SliceResult(Struct, frozen=True):
    token: int | None = None  # if the slice had a draw
    logprob: Logprob | None = None  # if its sampling asked for them
    scores: tuple[Logprob, ...] = ()  # if it had a score
    further: tuple[tuple[int, Logprob | None], ...] = ()  # a draw after each draft that was right
