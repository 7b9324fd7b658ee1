"""A process that compiles one grammar from standard input, and prints what is wrong with it.

Some grammars overflow the compiler's stack, or take minutes or gigabytes. None of that can be
caught or interrupted within a process, so no engine sees a grammar that has not survived this one.
"""

import resource
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

from llguidance import LLTokenizer, TokenizerWrapper

from ekiden.errors import InvalidRequestError
from ekiden.structured_output.matcher import compile_grammar, next_mask

_STACK_BYTES = 2**20  # at most half of what an engine's threads have


class _ByteTokenizer:
    """Stands in for the model's tokenizer, which takes far longer to load than most grammars."""

    eos_token_id = 256
    bos_token_id = None
    special_token_ids = (256,)

    def __init__(self, vocab_size: int) -> None:
        self.tokens = [bytes([byte]) for byte in range(256)] + [b"<end>"]
        self.tokens += [b""] * (vocab_size - len(self.tokens))

    def __call__(self, text: bytes) -> list[int]:
        return list(text)


def _problem(lark: str, vocab_size: int) -> str:
    try:
        next_mask(compile_grammar(LLTokenizer(TokenizerWrapper(_ByteTokenizer(vocab_size))), lark))
    except InvalidRequestError as error:
        return str(error)
    return ""


def main() -> None:
    vocab_size, seconds, memory_bytes = map(int, sys.argv[1:])
    limits = {
        resource.RLIMIT_CORE: 0,
        resource.RLIMIT_CPU: seconds,
        resource.RLIMIT_DATA: memory_bytes,
    }
    for kind, limit in limits.items():
        with suppress(ValueError):  # the inherited limit is lower still
            resource.setrlimit(kind, (limit, limit))
    threading.stack_size(_STACK_BYTES)
    with ThreadPoolExecutor(1) as thread:
        problem = thread.submit(_problem, sys.stdin.buffer.read().decode(), vocab_size).result()
    sys.stdout.buffer.write(problem.encode())


if __name__ == "__main__":
    main()
