"""Guesses at a sequence's next tokens, taken from where its last few appeared before.

A guess is kept only if it is the very token that the model then draws, so it changes no answer.
"""

from array import array

# (tokens that must match, most tokens to guess). A longer match is likelier to go on.
_MATCHES = ((6, 11), (4, 3), (3, 2))
_MAX_MISSES = 4  # in a row. After that, only the longest match is trusted until one is right
_SEARCHED_TOKENS = 8192
_WIDTH = array("I").itemsize


class NgramProposer:
    def __init__(self, tokens: list[int]) -> None:
        self._tokens = tokens
        self._packed = bytearray()  # searched in C, which costs less than keeping an index
        self._misses = 0
        self._reach = 2  # grows while whole guesses come true

    def propose(self, limit: int) -> list[int]:
        packed, tokens = self._packed, self._tokens
        packed += array("I", tokens[len(packed) // _WIDTH :]).tobytes()
        start = max(len(tokens) - _SEARCHED_TOKENS, 0) * _WIDTH
        for length, most in _MATCHES[: 1 if self._misses >= _MAX_MISSES else None]:
            at = packed.rfind(packed[-length * _WIDTH :], start, -_WIDTH)
            if at >= 0 and at % _WIDTH == 0:
                after = at // _WIDTH + length
                sequel = tokens[after : after + most]
                count = min(most, limit, self._reach)
                return [sequel[i % len(sequel)] for i in range(count)]  # a short loop goes round
        return []

    def learn(self, guessed: int, right: int) -> None:
        self._misses = 0 if right else self._misses + 1
        self._reach = 2 * guessed + 1 if right == guessed else max(right, 2)
