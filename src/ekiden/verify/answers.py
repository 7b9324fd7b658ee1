"""Promise 1: one request is sent by each route that a client can choose, and compared."""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass

from ekiden.errors import EkidenError
from ekiden.verify.probe import ANSWER_TOKENS, Answer, Probe, new_salt
from ekiden.verify.results import CheckResult

AT_ONCE = 3


def check_answers(probe: Probe, expected: Answer) -> Iterator[CheckResult]:
    routes = _Routes(probe, expected, new_salt())
    yield probe.check("by the server's own choice of route", routes.plain)
    yield probe.check("from the prefix cache", routes.cached)
    yield probe.check("handed off with a ticket", routes.handed_off)
    yield probe.check("streamed", routes.streamed)
    yield probe.check(f"{AT_ONCE} at once", routes.together)
    yield probe.check("resumed halfway, as after a failover", routes.resumed)
    yield probe.check("sampled with a seed", routes.sampled)
    yield CheckResult(
        "unchecked", "a real failover or preemption", "It would disturb other clients."
    )


@dataclass(frozen=True)
class _Routes:
    probe: Probe
    expected: Answer
    salt: str  # of the plain request, whose cache the next one finds

    def plain(self) -> str | None:
        answer = self.probe.ask(self.probe.prompt, cache_salt=self.salt)
        self.probe.compare(answer, self.expected)
        route = self._route(answer)
        return route and f"The route was: {route}."

    def cached(self) -> str:
        answer = self.probe.ask(self.probe.prompt, cache_salt=self.salt)
        self.probe.compare(answer, self.expected)
        if not answer.cached_tokens:
            raise EkidenError("The answer was the same, but none of the prompt was cached.")
        return f"{answer.cached_tokens} tokens were cached."

    def handed_off(self) -> None:
        probe, salt = self.probe, new_salt()
        answer = probe.ask(probe.prompt, cache_salt=salt, kv_transfer_params=probe.export(salt))
        probe.compare(answer, self.expected)
        if (route := self._route(answer)) != "handed off":
            raise EkidenError(f"The answer was the same, but the route was: {route or 'unknown'}.")

    def streamed(self) -> None:
        self.probe.compare(self.probe.ask_streamed(self.probe.prompt), self.expected)

    def together(self) -> None:
        with ThreadPoolExecutor(AT_ONCE) as pool:
            for answer in pool.map(self.probe.ask, [self.probe.prompt] * AT_ONCE):
                self.probe.compare(answer, self.expected)

    def resumed(self) -> None:
        half, tokens = ANSWER_TOKENS // 2, self.expected.tokens
        prompt = [*self.probe.prompt, *(token for token, _ in tokens[:half])]
        answer = self.probe.ask(prompt, max_tokens=ANSWER_TOKENS - half)
        self.probe.compare(answer, Answer("", tokens[half:]))

    def sampled(self) -> None:
        probe, sampling = self.probe, {"temperature": 1, "seed": 7}
        if probe.tolerance:
            raise EkidenError("With --tolerance, a sample may differ by chance.")
        expected = probe.ask(probe.prompt, echo=True, **sampling)
        probe.compare(probe.ask(probe.prompt, **sampling), expected)

    def _route(self, answer: Answer) -> str | None:
        with suppress(EkidenError):  # a proxy may not pass /activity on
            if (entry := self.probe.find_activity(answer.id)) and entry.route:
                return entry.route.replace("_", " ")
        return None
