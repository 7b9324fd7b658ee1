"""Promise 2: a request with a bad ticket must be answered as if it had none.

Every real ticket is shown to the server in the end, which releases its lease. None has its
address changed, so that no worker is ever pointed at another host.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from ekiden.errors import EkidenError
from ekiden.http_client import StatusError
from ekiden.verify.probe import Answer, Probe, new_salt
from ekiden.verify.results import BrokenError, CheckResult, check

# A full queue, or a proxy's own rules: neither says anything about the ticket.
_UNRELATED_STATUSES = (401, 403, 408, 429)


def check_tickets(probe: Probe, expected: Answer) -> Iterator[CheckResult]:
    tickets = _Tickets(probe, expected)
    yield probe.check("a ticket for another prompt", tickets.for_another_prompt)
    yield probe.check("a spent ticket", tickets.spent)
    yield probe.check("a forged ticket", tickets.forged)
    yield probe.check("a misshapen ticket", tickets.misshapen)
    yield check("no engine was lost meanwhile", tickets.engines_survived)
    yield CheckResult("unchecked", "a transfer that is cut or late", "A client cannot cause one.")


@dataclass(frozen=True)
class _Tickets:
    probe: Probe
    expected: Answer

    def for_another_prompt(self) -> None:
        probe, salt = self.probe, new_salt()
        expected = probe.reference(probe.other_prompt)
        probe.compare(self._present(probe.other_prompt, salt, probe.export(salt)), expected)

    def spent(self) -> None:
        # Spent under another salt, so that the decode worker caches nothing under this one.
        probe, salt = self.probe, new_salt()
        parameters = probe.export(salt)
        self._present(probe.prompt, new_salt(), parameters, max_tokens=1)
        probe.compare(self._present(probe.prompt, salt, parameters), self.expected)

    def forged(self) -> None:
        probe, salt = self.probe, new_salt()
        parameters = probe.export(salt)
        forgery = parameters | {"tickets": [parameters["tickets"][0] | {"signature": "0" * 64}]}
        try:
            answer = self._present(probe.prompt, salt, forgery)
        finally:
            self._present(probe.prompt, salt, parameters, max_tokens=1)
        probe.compare(answer, self.expected)

    def misshapen(self) -> None:
        parameters = {"do_remote_prefill": True, "tickets": [{"version": "none"}]}
        self.probe.compare(self._present(self.probe.prompt, new_salt(), parameters), self.expected)

    def engines_survived(self) -> None:
        now = {worker.id: worker.pid for worker in self.probe.workers()}
        if lost := [w.id for w in self.probe.workers_before if w.pid and now.get(w.id) != w.pid]:
            raise EkidenError(f"{', '.join(lost)} stopped or restarted. The server's log says why.")

    def _present(
        self, prompt: Sequence[int], salt: str, parameters: dict[str, Any], **fields: object
    ) -> Answer:
        try:
            return self.probe.ask(prompt, cache_salt=salt, kv_transfer_params=parameters, **fields)
        except StatusError as error:
            if error.status in _UNRELATED_STATUSES:
                raise
            raise BrokenError(f"It cost the request. {error}") from None
